//! JetStream as operators set it up: with limits, permissions and renamed subjects.

use commitpost_testkit::{Nats, async_nats, oracle::judge};
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::{
    db::Db,
    support::{OUT, Project, pipeline, url},
};

async fn shop(events: usize) -> Db {
    let db = Db::sqlite().await;
    db.init().await;
    db.emit_many(events, 10).await;
    db
}

fn producer(db: &Db, address: &str, settings: &str) -> Project {
    let sink = url(address) + settings;
    Project::new(&pipeline("orders", "", &db.source(), &[&sink]))
}

fn consumer(address: &str, topic: &str, settings: &str) -> Project {
    let source = format!("{}topics = [{topic:?}]\n{settings}", url(address));
    Project::consumer(&source, &[&url(&format!("file://{OUT}"))])
}

async fn reads_all(consumer: &Project, db: &Db) {
    consumer.run(&["doctor"]).await.ok();
    consumer.drain().await;
    let verdict = judge(&db.committed().await, &consumer.events(OUT));
    verdict.assert_clean();
    assert_eq!(verdict.duplicates, 0);
}

async fn doctor_fails(project: &Project, words: &str) {
    let said = project.run(&["doctor"]).await;
    assert!(
        !said.status.success() && said.stdout.contains(words),
        "{words}: {said:?}"
    );
}

/// Makes or changes a stream, and checks that the server knew every setting.
async fn stream(nats: &Nats, verb: &str, config: Value) {
    let verb = format!("STREAM.{verb}.{}", config["name"].as_str().unwrap());
    let made = nats.api(&verb, config.clone()).await.expect("a stream");
    for name in config.as_object().unwrap().keys() {
        assert!(!made["config"][name].is_null(), "this NATS has no {name}");
    }
}

#[tokio::test]
async fn events_flow_within_the_limits_of_the_server_and_the_account() {
    let nats = Nats::with(
        "jetstream { limits { max_ack_pending: 50, max_request_batch: 7 } }
         accounts { A { users: [{ user: app, password: p }], jetstream { max_ack_pending: 20,
           max_bytes_required: true, max_file: 64MB, disk_max_stream_bytes: 4MB,
           max_streams: 2, max_consumers: 2 } } }
         no_auth_user: app",
    )
    .await;
    let (db, address) = (shop(200).await, nats.url());
    let producer = producer(&db, &address, "create = true");
    producer.run(&["doctor"]).await.ok();
    producer.drain().await;
    reads_all(&consumer(&address, "order.events", ""), &db).await;
    producer.run(&["audit"]).await.ok();

    consumer(&address, "second", "create = true").drain().await;
    doctor_fails(&consumer(&address, "third", "create = true"), "max_streams").await;
}

#[tokio::test]
async fn a_consumer_is_pulled_within_its_own_limits() {
    let (nats, db) = tokio::join!(Nats::new(), shop(50));
    let config = json!({"name": "S", "subjects": ["order.*"], "max_consumers": 1});
    stream(&nats, "CREATE", config).await;
    producer(&db, &nats.url(), "").drain().await;
    let narrow = json!({"stream_name": "S", "config": {
        "durable_name": "billing", "ack_policy": "explicit", "deliver_policy": "all",
        "max_batch": 3, "max_bytes": 100, "max_expires": 10_000_000,
    }});
    let made = nats.api("CONSUMER.DURABLE.CREATE.S.billing", narrow).await;
    made.unwrap();
    reads_all(&consumer(&nats.url(), "order.events", ""), &db).await;

    let source = url(&nats.url()) + "topics = ['order.events']";
    let state = "state = 'sqlite://state.db'";
    let second = Project::new(&pipeline("mail", state, &source, &[&url("stdout:")]));
    doctor_fails(&second, "max_consumers").await;
}

#[tokio::test]
async fn the_listed_permissions_suffice_and_doctor_names_each_missing_one() {
    let looking = ["$JS.API.STREAM.NAMES", "$JS.API.STREAM.INFO.*"];
    let reading = [
        "$JS.API.STREAM.MSG.GET.order_events",
        "$JS.API.CONSUMER.INFO.order_events.billing",
        "$JS.API.CONSUMER.DURABLE.CREATE.order_events.billing",
        "$JS.API.CONSUMER.MSG.NEXT.order_events.billing",
        "$JS.ACK.order_events.billing.>",
    ];
    let making = ["order.events", "$JS.API.STREAM.CREATE.order_events"];
    let user = |name: &str, own: &[&str], inbox: &str| {
        let publish = [&looking, own].concat();
        format!(
            "{{ user: {name}, password: p, permissions: \
             {{ publish: {publish:?}, subscribe: {inbox:?} }} }}"
        )
    };
    let mut users = vec![
        "{ user: admin, password: p }".to_owned(),
        user("writer", &["order.events"], "_INBOX.>"),
        user("maker", &making, "_INBOX.>"),
        user("reader", &reading, "_INBOX.>"),
        user("deaf", &reading, "_INBOX.*.*"),
    ];
    for index in 0..reading.len() {
        let fewer = [&reading[..index], &reading[index + 1..]].concat();
        users.push(user(&format!("without{index}"), &fewer, "_INBOX.>"));
    }
    let users = users.join("\n");
    let config = format!("authorization {{ users: [\n{users}\n] }}\nno_auth_user: admin");
    let (nats, db) = tokio::join!(Nats::with(&config), shop(20));
    let of = |user: &str| format!("nats://{user}:p@127.0.0.1:{}", nats.port());
    let creating = "topic = 'order.events'\ncreate = true";
    doctor_fails(&producer(&db, &of("writer"), creating), "STREAM.CREATE").await;
    let maker = producer(&db, &of("maker"), creating);
    maker.run(&["doctor"]).await.ok();
    maker.drain().await;

    let watcher = async_nats::connect(nats.url()).await.unwrap();
    let mut overheard = watcher.subscribe("order.>").await.unwrap();
    watcher.request("$JS.API.INFO", "".into()).await.unwrap();
    doctor_fails(&producer(&db, &of("reader"), ""), "publish to order.events").await;
    for (index, subject) in reading.iter().enumerate() {
        let lacking = consumer(&of(&format!("without{index}")), "order.events", "");
        doctor_fails(&lacking, subject.trim_end_matches('>')).await;
    }
    doctor_fails(&consumer(&of("deaf"), "order.events", ""), "_INBOX.>").await;

    let writer = producer(&db, &of("writer"), "");
    writer.run(&["doctor"]).await.ok();
    db.emit("last", "1").await;
    writer.drain().await;
    assert_eq!(overheard.next().await.unwrap().payload, "1");
    assert_eq!(nats.messages("order_events").await.len(), 21);
    let reader = consumer(&of("reader"), "order.events", "");
    reads_all(&reader, &db).await;
    reads_all(&reader, &db).await;
    for project in [writer, reader] {
        project.run(&["status", "--check"]).await.ok();
    }
}

#[tokio::test]
async fn a_republished_event_is_delivered_unless_its_payload_was_left_out() {
    let (nats, db) = tokio::join!(Nats::new(), shop(10));
    let whole = json!({"src": "order.>", "dest": "whole.>"});
    let bare = json!({"src": "whole.>", "dest": "bare.>", "headers_only": true});
    for config in [
        json!({"name": "BARE", "subjects": ["bare.>"]}),
        json!({"name": "WHOLE", "subjects": ["whole.>"], "republish": bare}),
        json!({"name": "S", "subjects": ["order.>"], "republish": whole}),
    ] {
        stream(&nats, "CREATE", config).await;
    }
    producer(&db, &nats.url(), "").drain().await;
    let copied = async || nats.messages("BARE").await.len() == 10;
    commitpost_testkit::eventually("all are republished", copied).await;
    reads_all(&consumer(&nats.url(), "whole.events", ""), &db).await;
    let bare = consumer(&nats.url(), "bare.events", "");
    bare.drain().await;
    assert!(bare.events(OUT).is_empty());
    let letters = bare.run(&["dead", "list", "--json"]).await.ok().stdout;
    assert!(letters.contains("headers_only"), "{letters}");
}

#[tokio::test]
#[ignore = "needs NATS 2.10 or later: scripts/check-more runs it"]
async fn a_stream_that_renames_subjects_is_read_or_refused() {
    let transform = |src: &str, dest: &str| json!({"src": src, "dest": dest});
    for (subjects, transform, readable) in [
        (
            &["order.events"][..],
            transform("order.events", "all"),
            true,
        ),
        (&["order.*", "user.*"], transform(">", "kept.>"), true),
        (
            &["order.*"],
            transform("order.*", "{{partition(3,1)}}.{{wildcard(1)}}"),
            true,
        ),
        (&["order.*"], transform("order.*", "all"), false),
    ] {
        let (nats, db) = tokio::join!(Nats::new(), shop(50));
        let config = json!({"name": "S", "subjects": subjects, "subject_transform": transform});
        stream(&nats, "CREATE", config).await;
        let producer = producer(&db, &nats.url(), "");
        producer.drain().await;
        let reader = consumer(&nats.url(), "order.events", "");
        if readable {
            if let Some(&"order.*") = subjects.first() {
                let jetstream = nats.jetstream().await;
                let other = jetstream.publish("order.other", "".into()).await.unwrap();
                other.await.unwrap();
            }
            reads_all(&reader, &db).await;
            reader.run(&["status", "--check"]).await.ok();
            producer.run(&["audit"]).await.ok();
        } else {
            doctor_fails(&reader, "subject_transform").await;
            let refused = reader.run(&["run", "--drain"]).await;
            refused.fails_with(&["subject_transform", "order.*"]);
            reads_all(&consumer(&nats.url(), "order.*", ""), &db).await;
            doctor_fails(
                &consumer(&nats.url(), "all", "create = true"),
                "published to",
            )
            .await;
        }
    }
}

#[tokio::test]
#[ignore = "needs NATS 2.10 or later: scripts/check-more runs it"]
async fn a_transform_that_is_added_under_a_reader_stops_it() {
    let (nats, db) = tokio::join!(Nats::new(), shop(10));
    let mut config = json!({"name": "S", "subjects": ["order.*"]});
    stream(&nats, "CREATE", config.clone()).await;
    let (producer, reader) = (
        producer(&db, &nats.url(), ""),
        consumer(&nats.url(), "order.events", ""),
    );
    let mut relay = reader.relay();
    producer.drain().await;
    reader.until_events(OUT, 10).await;
    config["subject_transform"] = json!({"src": "order.*", "dest": "kept.$1"});
    stream(&nats, "UPDATE", config).await;
    db.emit_many(10, 10).await;
    producer.drain().await;
    relay
        .wait()
        .await
        .fails_with(&["subject_transform", "commitpost drop billing"]);
    reader.run(&["drop", "billing"]).await.ok();
    reader.drain().await;
    judge(&db.committed().await, &reader.events(OUT)).assert_clean();
}

#[tokio::test]
#[ignore = "needs NATS 2.10 or later: scripts/check-more runs it"]
async fn a_consumer_that_its_stream_deletes_when_idle_goes_on_where_it_was() {
    let (nats, db) = tokio::join!(Nats::new(), shop(30));
    let limits = json!({"max_ack_pending": 5, "inactive_threshold": 2_000_000_000});
    let config = json!({"name": "S", "subjects": ["order.*"], "consumer_limits": limits});
    stream(&nats, "CREATE", config).await;
    let (producer, reader) = (
        producer(&db, &nats.url(), ""),
        consumer(&nats.url(), "order.events", ""),
    );
    producer.drain().await;
    reads_all(&reader, &db).await;
    let gone = async || {
        nats.api("CONSUMER.INFO.S.billing", Value::Null)
            .await
            .is_none()
    };
    commitpost_testkit::eventually("the consumer is deleted", gone).await;
    db.emit_many(30, 10).await;
    producer.drain().await;
    reads_all(&reader, &db).await;
    producer.run(&["audit"]).await.ok();
}

#[tokio::test]
async fn a_subject_that_only_a_mirror_holds_is_refused_and_gets_no_empty_stream() {
    let (nats, db) = tokio::join!(Nats::new(), shop(10));
    nats.create_stream("S", &["order.*"]).await;
    stream(
        &nats,
        "CREATE",
        json!({"name": "M", "mirror": {"name": "S"}}),
    )
    .await;
    producer(&db, &nats.url(), "").drain().await;
    let mirrored = async || nats.messages("M").await.len() == 10;
    commitpost_testkit::eventually("the mirror has them", mirrored).await;
    nats.jetstream().await.delete_stream("S").await.unwrap();
    doctor_fails(
        &consumer(&nats.url(), "order.events", "create = true"),
        "stream M",
    )
    .await;
}
