//! CloudEvents that others wrote, and the ids by which receivers drop repeats.

use std::{collections::HashSet, time::Duration};

use commitpost_testkit::{
    HttpReceiver, Kafka, Nats, Reply,
    rdkafka::{
        message::{Header, OwnedHeaders},
        producer::{FutureProducer, FutureRecord},
    },
};
use serde_json::json;

use crate::{
    db::Db,
    support::{OUT, Project, each, pipeline, url},
};

/// Writes a binary-mode event with the further `headers`, as another producer would.
async fn produce(
    to: &FutureProducer,
    topic: &str,
    key: &[u8],
    headers: &[(&str, &str)],
    body: &str,
) {
    let required = [
        ("ce_specversion", "1.0"),
        ("ce_source", "s"),
        ("ce_type", "T"),
    ];
    let mut all = OwnedHeaders::new();
    for &(key, value) in required.iter().chain(headers) {
        let value = Some(value);
        all = all.insert(Header { key, value });
    }
    let record = FutureRecord::to(topic).key(key).payload(body).headers(all);
    to.send(record, Duration::ZERO).await.unwrap();
}

fn topic(kafka: &Kafka, name: &str) -> String {
    format!("{}topics = [{name:?}]", url(&kafka.url()))
}

#[tokio::test]
async fn a_record_key_or_partitionkey_orders_events_through_parking_copies_and_an_inbox() {
    let (kafka, nats, bank) = tokio::join!(Kafka::shared(), Nats::new(), Db::sqlite());
    kafka.create_topic("keyed", 1, &[]).await;
    kafka.create_topic("keyed-copy", 3, &[]).await;
    bank.init().await;
    bank.exec("CREATE TABLE seen (id text, subject text, key text)")
        .await;
    let producer: FutureProducer = kafka.client().create().unwrap();
    let number = 200_u64.to_be_bytes();
    // An id is a letter for its key, and its place among that key's events.
    let keys: [(&str, &[u8]); 4] = [("a", b"a"), ("b", b"b"), ("c", b"c"), ("d", &number)];
    for place in 0..5 {
        for (letter, key) in keys {
            let (id, line) = (format!("{letter}{place}"), format!("line-{place}"));
            let mut headers = vec![("ce_id", id.as_str())];
            headers.extend(
                ["b", "c"]
                    .contains(&letter)
                    .then_some(("ce_subject", &*line)),
            );
            headers.extend((letter == "b").then_some(("ce_partitionkey", "b")));
            produce(&producer, "keyed", key, &headers, "{}").await;
        }
    }
    let assert_ordered = |mut ids: Vec<String>| {
        ids.sort_by_key(|id| id.as_bytes()[0]);
        let all = keys
            .iter()
            .flat_map(|(key, _)| (0..5).map(move |n| format!("{key}{n}")));
        assert_eq!(ids, Vec::from_iter(all));
    };

    let refusing = |id: &str| Reply::status(if id.ends_with('1') { 422 } else { 200 });
    let hook = HttpReceiver::new(move |request| refusing(request.header("ce-id"))).await;
    let sinks = [
        url(&hook.url()),
        url(&kafka.url()) + "topic = 'keyed-copy'",
        url(&nats.url()) + "topic = 'copy'\ncreate = true",
    ];
    let settings = "state = 'sqlite://state.db'\nmax_attempts = 1";
    let sinks = sinks.each_ref().map(String::as_str);
    let project = Project::new(&pipeline(
        "keyed",
        settings,
        &topic(&kafka, "keyed"),
        &sinks,
    ));
    project.drain().await;
    let accepted = || Vec::from_iter(hook.accepted().iter().map(|r| r.header("ce-id").to_owned()));
    assert_eq!(accepted().len(), 4, "each key is held at its second event");
    hook.script(|_| Reply::ok());
    project.run(&["dead", "retry", "--all"]).await.ok();
    project.drain().await;
    assert_ordered(accepted());

    let copies = kafka.records("keyed-copy").await;
    assert_ordered(
        copies
            .iter()
            .map(|one| one.headers["ce_id"].clone())
            .collect(),
    );
    for copy in &copies {
        let key = keys
            .iter()
            .find(|key| copy.headers["ce_id"].starts_with(key.0));
        assert_eq!(copy.key.as_deref(), key.map(|key| key.1));
    }

    let inbox = url(&bank.url())
        + "inbox = 'dedupe'\nhandler = 'INSERT INTO seen VALUES (:id, :subject, :partitionkey)'";
    let source = url(&nats.url()) + "topics = ['copy']";
    Project::consumer(&source, &[&inbox]).drain().await;
    let seen = bank.rows("SELECT id FROM seen ORDER BY rowid").await;
    assert_ordered(seen.into_iter().flatten().collect());
    let last = "SELECT subject, key FROM seen WHERE id LIKE '_4' ORDER BY id";
    let hex = "0x00000000000000c8";
    let expected = [["a", "a"], ["line-4", "b"], ["line-4", "c"], [hex, hex]];
    assert_eq!(bank.rows(last).await, expected);
}

#[tokio::test]
async fn the_content_type_decides_whether_a_message_is_structured() {
    let (kafka, shop) = tokio::join!(Kafka::shared(), Db::sqlite());
    kafka.create_topic("modes", 1, &[]).await;
    let envelope =
        json!({"specversion": "1.0", "id": "inner", "source": "s", "type": "T", "data": 7});
    let (producer, body) = (kafka.client().create().unwrap(), envelope.to_string());
    let structured = "application/cloudevents+json; charset=UTF-8";
    for media in [structured, "application/json"] {
        let headers = [("ce_id", "outer"), ("content-type", media)];
        produce(&producer, "modes", b"k", &headers, &body).await;
    }
    // An event of ours whose payload is an event stays the event that it was.
    shop.init().await;
    shop.exec(&format!(
        "INSERT INTO commitpost_outbox (aggregate_type, aggregate_id, event_type, payload, \
         content_type) VALUES ('order', 'z', 'Wrapped', '{body}', '{structured}')"
    ))
    .await;
    let sink = url(&kafka.url()) + "topic = 'modes'";
    Project::new(&pipeline("orders", "", &shop.source(), &[&sink]))
        .drain()
        .await;

    let (state, file) = ("state = 'sqlite://state.db'", url(&format!("file://{OUT}")));
    let project = Project::new(&pipeline("modes", state, &topic(&kafka, "modes"), &[&file]));
    project.drain().await;
    let events = project.events(OUT);
    assert_eq!(each(&events, "data"), ["7", &body, &body]);
    assert_eq!(each(&events[..2], "id"), ["inner", "outer"]);
    assert_eq!(each(&events, "partitionkey"), ["k", "k", "z"]);
}

#[tokio::test]
async fn webhook_ids_differ_between_tables_and_last_through_a_retry() {
    let db = Db::sqlite().await;
    db.init().await;
    db.emit("k", "1").await;
    let mut seen = HashSet::new();
    let hook = HttpReceiver::new(move |request| {
        let event = [request.header("ce-source"), request.header("ce-id")].concat();
        Reply::status(if seen.insert(event) { 503 } else { 200 })
    })
    .await;
    let sink = url(&hook.url()) + "secret = 'whsec_c2VjcmV0'";
    let mut config = pipeline("own", "", &db.source(), &[&sink]);
    for table in ["one", "other"] {
        db.exec(&format!(
            "CREATE TABLE {table} (id INTEGER PRIMARY KEY AUTOINCREMENT, aggregate_type text, \
             aggregate text, payload text, published boolean);
             INSERT INTO {table} VALUES (1, 'order', 'k', '1', false)"
        ))
        .await;
        config += &pipeline(
            table,
            "",
            &format!("{}table = '{table}'", db.source()),
            &[&sink],
        );
    }
    Project::new(&config).drain().await;
    let requests = hook.requests();
    let ids = HashSet::<_>::from_iter(requests.iter().map(|r| r.header("webhook-id")));
    assert_eq!((requests.len(), ids.len()), (6, 3), "{ids:?}");
    assert!(ids.contains(&*db.committed().await[0].id));
}
