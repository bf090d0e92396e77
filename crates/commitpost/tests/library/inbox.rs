//! What the vectors cannot say: races, upcasting and exact payloads.

use commitpost::{
    Error, blocking,
    inbox::{self, Inbox, Policy},
};
use commitpost_testkit::eventually;

use crate::consumer::{Call, Config, Consumer, Database, Driver, event, parse};

#[tokio::test]
async fn a_slow_consumer_and_its_rival_apply_an_event_once() {
    let database = Database::postgres().await;
    let message = event("a", 1).to_string();
    for policy in [Policy::Dedupe, Policy::Ordered, Policy::Latest] {
        for (driver, commits) in [Driver::Sql, Driver::SqlxPostgres]
            .into_iter()
            .flat_map(|d| [(d, true), (d, false)])
        {
            let config = Config::new(format!("{policy}{driver:?}{commits}"), policy);
            let mut client = database.client().await;
            let mut slow = client.transaction().await.unwrap();
            let inbox = Inbox::new(&config.name, policy);
            assert_eq!(
                inbox
                    .accept(&mut slow, &parse(&message))
                    .await
                    .unwrap()
                    .len(),
                1
            );

            let mut rival = Consumer::connect(&database, driver).await;
            let finish = async {
                let waiting = "SELECT pid FROM pg_locks WHERE NOT granted";
                eventually("the rival waits", async || {
                    !database.texts(waiting).await.is_empty()
                })
                .await;
                if commits {
                    slow.commit().await.unwrap();
                } else {
                    slow.rollback().await.unwrap();
                }
            };
            let (applied, ()) =
                tokio::join!(rival.run(&config, Call::Accept(&message), true), finish);
            assert_eq!(
                applied.unwrap().len(),
                usize::from(!commits),
                "{}",
                config.name
            );
        }
    }
}

#[tokio::test]
async fn an_old_snapshot_neither_misses_a_parked_event_nor_a_pruned_tombstone() {
    let database = Database::postgres().await;
    let mut other = Consumer::connect(&database, Driver::Sql).await;
    let mut client = database.client().await;
    let stricter = "SET default_transaction_isolation = 'repeatable read'";
    client.batch_execute(stricter).await.unwrap();
    let mut accept =
        async |config: &Config, call: Call<'_>| other.run(config, call, true).await.unwrap();

    let ordered = Config::new("ordered", Policy::Ordered);
    accept(&ordered, Call::Accept(&event("a", 1).to_string())).await;
    let mut tx = client.transaction().await.unwrap();
    tx.batch_execute("SELECT 1").await.unwrap();
    accept(&ordered, Call::Accept(&event("a", 3).to_string())).await;
    let inbox = Inbox::new("ordered", Policy::Ordered);
    let result = inbox
        .accept(&mut tx, &parse(&event("a", 2).to_string()))
        .await;
    assert!(matches!(result, Err(Error::Contention(_))), "{result:?}");
    drop(tx);

    let latest = Config::new("latest", Policy::Latest);
    let mut delete = event("a", 3);
    delete["tombstone"] = true.into();
    accept(&latest, Call::Accept(&delete.to_string())).await;
    let mut tx = client.transaction().await.unwrap();
    tx.batch_execute("SELECT 1").await.unwrap();
    let pruned = async || {
        database
            .texts("SELECT commitpost.inbox_prune('latest', '0')")
            .await
            == ["1"]
    };
    eventually("the tombstone is pruned", pruned).await;
    let inbox = Inbox::new("latest", Policy::Latest);
    let result = inbox
        .accept(&mut tx, &parse(&event("a", 2).to_string()))
        .await;
    assert_eq!(result.unwrap(), []);
}

#[test]
fn a_parked_event_comes_back_byte_for_byte() {
    let database = Database::sqlite();
    let mut connection = database.rusqlite();
    let tx = connection.transaction().unwrap();
    let inbox = Inbox::new("c", Policy::Ordered);
    let payloads: [(&str, &[u8]); 4] = [
        ("application/json", b" {\r\n\"n\": 9007199254740993}\n"),
        ("application/json", b"not json"),
        ("application/protobuf", b"\0\xff\n"),
        ("text/plain", b""),
    ];
    let mut events = vec![parse(&event("a", 1).to_string())];
    for ((content_type, data), version) in payloads.into_iter().zip(2..) {
        let mut event = parse(&event("a", version).to_string());
        (event.content_type, event.data) = (Some(content_type.into()), data.into());
        event.extensions = vec![("traceparent".into(), "00-\"\n".into())];
        assert_eq!(blocking::accept(&inbox, &tx, &event).unwrap(), []);
        events.push(event);
    }
    assert_eq!(blocking::accept(&inbox, &tx, &events[0]).unwrap(), events);
}

#[tokio::test]
async fn upcasts_chain_and_a_failing_one_makes_a_dead_letter() {
    let database = Database::sqlite();
    let inbox = Inbox::new("c", Policy::Dedupe)
        .upcast("T", 1, |event| {
            event.data = format!("[{}]", str::from_utf8(&event.data)?).into();
            Ok(())
        })
        .upcast("T", 2, |event| {
            event.data.push(b' ');
            Ok(())
        });
    let mut connection = database.rusqlite();
    let tx = connection.transaction().unwrap();
    let old = blocking::accept(&inbox, &tx, &parse(&event("a", 1).to_string())).unwrap();
    assert_eq!(
        (old[0].schema_version, &old[0].data[..]),
        (Some(3), &b"[{\"n\":1}] "[..])
    );
    let mut broken = parse(&event("a", 2).to_string());
    broken.data = vec![0xff];
    assert_eq!(blocking::accept(&inbox, &tx, &broken).unwrap(), []);
    tx.commit().unwrap();
    let causes = database
        .texts("SELECT error FROM commitpost.inbox_parked")
        .await;
    assert!(
        causes[0].starts_with("upcasting from schema version 1"),
        "{causes:?}"
    );
}

#[test]
fn headers_of_each_binding_are_read() {
    for (prefix, subject) in [
        ("Ce-", "50%25%20%C3%A9"),
        ("ce_", "50% é"),
        ("cloudEvents_", "50% é"),
    ] {
        let attributes = [
            ("specversion", "1.0"),
            ("id", "1"),
            ("source", "s"),
            ("type", "T"),
            ("subject", subject),
        ];
        let named = attributes.map(|(name, value)| (format!("{prefix}{name}"), value));
        let headers = named.iter().map(|(name, value)| (name.as_str(), *value));
        let event = inbox::from_headers(headers.chain([("Content-Type", "a/b")]), b"\xff");
        assert_eq!(event.subject.as_deref(), Some("50% é"));
        assert_eq!(
            (event.content_type.as_deref(), &event.data[..]),
            (Some("a/b"), &b"\xff"[..])
        );
    }
}

#[test]
fn the_content_type_decides_whether_a_message_is_structured() {
    let body = br#"{"specversion":"1.0","id":"inner","source":"s","type":"T","data":7}"#;
    let read = |media| {
        let headers = [
            ("ce_specversion", "1.0"),
            ("ce_id", "outer"),
            ("ce_source", "s"),
            ("ce_type", "T"),
            ("Content-Type", media),
        ];
        inbox::from_headers(headers, body)
    };
    let structured = read("Application/CloudEvents+json; charset=utf-8");
    assert_eq!((&*structured.id, &*structured.data), ("inner", &b"7"[..]));
    assert_eq!(read("application/json").data, body);
    assert_eq!(inbox::from_headers([("ce_id", "x")], body), structured);
}

#[tokio::test]
async fn the_sql_inbox_names_a_wrong_argument() {
    let database = Database::postgres().await;
    let client = database.client().await;
    for (call, words) in [
        ("inbox_accept('c', 'orderd', '{}')", "'ordered'"),
        ("inbox_accept('', 'dedupe', '{}')", "consumer"),
        ("inbox_accept('c', 'ordered', '{}', 0)", "max_release"),
        (
            "inbox_accept('c', 'ordered', '{}', start => 'now')",
            "'first-seen'",
        ),
        ("inbox_ready('c', NULL)", "'ordered'"),
    ] {
        let error = client
            .batch_execute(&format!("SELECT commitpost.{call}"))
            .await
            .unwrap_err();
        assert!(
            error.as_db_error().unwrap().message().contains(words),
            "{error:?}"
        );
    }
}
