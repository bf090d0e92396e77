//! `format = "debezium"` on an outbox. `debezium_live` compares it with Debezium itself.

use commitpost_testkit::Kafka;
use serde_json::{Value, json};

use crate::{
    db::Db,
    support::{Project, pipeline, url},
};

const TABLE: &str = "CREATE TABLE events (id bigserial PRIMARY KEY, aggregatetype text NOT NULL, \
    aggregateid int NOT NULL, type text, payload json, price numeric(6,2), at timestamp(3), \
    tags text[], shard int, published_at timestamptz)";

fn project(db: &Db, table: &str, sinks: &[(&str, &str)]) -> Project {
    let sink = |(to, options): &(&str, &str)| {
        format!("{}format = 'debezium'\ndebezium = {{ {options} }}", url(to))
    };
    let sinks = Vec::from_iter(sinks.iter().map(sink));
    let sinks = Vec::from_iter(sinks.iter().map(String::as_str));
    Project::new(&pipeline(
        "p",
        "max_attempts = 1",
        &format!("{}{table}", db.source()),
        &sinks,
    ))
}

async fn outbox(rows: &str) -> Db {
    let db = Db::postgres().await;
    db.init().await;
    let columns = "aggregatetype, aggregateid, type, payload, price, at, tags, shard";
    db.exec(&format!(
        "{TABLE}; INSERT INTO events ({columns}) VALUES {rows}"
    ))
    .await;
    db
}

#[tokio::test]
async fn expansion_drops_no_member_and_changes_no_digit() {
    let payloads = [
        r#"{"z":null,"e":[],"n":0.10000000000000000001,"s":"a \" b"}"#,
        r#"[1,2.5]"#,
        r#"{"l":[{"a":1},{"b":true}]}"#,
        r#"{"mixed":[1,"x"]}"#,
    ];
    let row = |json: &&str| {
        format!(
            "('cart', 7, 'T', '{}', 1, now(), NULL, 0)",
            json.replace(',', ",\n ")
        )
    };
    let db = outbox(&Vec::from_iter(payloads.iter().map(row)).join(",")).await;
    let wrapped = "expand_json = true, value = 'json-with-schema'";
    let sinks = [
        ("file://bare", "expand_json = true"),
        ("file://wrapped", wrapped),
    ];
    let project = project(&db, "table = 'events'", &sinks);
    project.drain().await;
    let lines = std::fs::read_to_string(project.path("bare")).unwrap();
    let line = |(json, id)| {
        format!(r#"{{"topic":"outbox.event.cart","key":7,"headers":{{"id":{id}}},"value":{json}}}"#)
    };
    assert_eq!(
        Vec::from_iter(lines.lines()),
        Vec::from_iter(payloads.iter().zip(1..).map(line))
    );

    let values = project.events("wrapped");
    let schema = |index: usize| &values[index]["value"]["schema"];
    assert_eq!(schema(1)["items"]["type"], "double");
    assert_eq!(schema(2)["fields"][0]["items"]["fields"][1]["field"], "b");
    assert_eq!(
        schema(3)["type"],
        "string",
        "no schema fits, so it stays text"
    );
}

#[tokio::test]
async fn columns_are_placed_on_kafka_as_the_converters_would() {
    let rows = r#"('shelf', 1, 'Stocked', '{"a": 1}', -1.28, '1970-01-02', '{x,NULL,"y z"}', 2),
                  ('shelf', 2, NULL, NULL, NULL, '1970-01-03', NULL, 1),
                  ('shelf', 3, 'Astray', '{}', NULL, '1970-01-04', NULL, 9)"#;
    let (db, kafka) = tokio::join!(outbox(rows), Kafka::shared());
    kafka.create_topic("outbox.event.shelf", 3, &[]).await;
    let options = "prefix = 'acme', key = 'plain', tombstone_on_empty = true, placement = [\
        'type:header:eventType', 'price:envelope', 'at:envelope:when', 'tags:header', 'shard:partition']";
    let project = project(&db, "table = 'events'", &[(&kafka.url(), options)]);
    project.drain().await;
    let [tombstone, stocked] = &kafka.records("outbox.event.shelf").await[..] else {
        panic!("the event for a partition that does not exist must be parked");
    };
    assert_eq!((tombstone.partition, &tombstone.value), (1, &None));
    assert!(!tombstone.headers.contains_key("eventType"));
    assert_eq!(
        (stocked.partition, stocked.key.as_deref()),
        (2, Some(&b"1"[..]))
    );
    let value: Value = serde_json::from_slice(stocked.value.as_ref().unwrap()).unwrap();
    assert_eq!(
        value,
        json!({"payload": "{\"a\": 1}", "price": "gA==", "when": 86_400_000})
    );
    let mut headers = stocked.headers.clone();
    assert_eq!(headers["__debezium.context.connectorLogicalName"], "acme");
    headers.retain(|name, _| !name.starts_with("__debezium.context."));
    let expected = json!({"id": "1", "eventType": "Stocked", "tags": r#"["x",null,"y z"]"#});
    assert_eq!(json!(headers), expected);
}

#[tokio::test]
async fn our_own_outbox_can_feed_debeziums_consumers() {
    let db = Db::sqlite().await;
    db.init().await;
    db.emit("42", r#"{"n": 1}"#).await;
    let options = "placement = ['type:header:eventType', 'aggregate_version:header']";
    let project = project(&db, "", &[("file://out", options)]);
    project.drain().await;
    let id = &db.committed().await[0].id;
    let headers = json!({"id": id, "eventType": "OrderChanged", "aggregate_version": 1});
    let line = json!({"topic": "outbox.event.order", "key": "42", "headers": headers, "value": "{\"n\": 1}"});
    assert_eq!(project.events("out"), [line]);
}
