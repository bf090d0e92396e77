//! A writer's `traceparent` on its way to the handler, and the spans that the relay adds.

use commitpost_testkit::{HttpReceiver, Nats, Reply};
use serde_json::{Value, json};

use crate::{
    db::Db,
    monitoring::FILE,
    support::{Project, pipeline, url},
};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const PARENT: &str = "b7ad6b7169203331";

async fn emit(db: &Db, key: &str, flags: &str) {
    let headers = json!({ "traceparent": format!("00-{TRACE}-{PARENT}-{flags}"), "tracestate": "shop=1,eu=a b" });
    db.exec(&format!(
        "INSERT INTO {} (aggregate_type, aggregate_id, event_type, payload, headers) \
         VALUES ('order', '{key}', 'OrderPlaced', '1', '{headers}')",
        db.table("outbox")
    ))
    .await;
}

on!(postgres, postgres_log, sqlite: traceparent_reaches_the_handler_and_each_hop_adds_a_span);
async fn traceparent_reaches_the_handler_and_each_hop_adds_a_span(db: Db) {
    db.init().await;
    db.exec("CREATE TABLE seen (subject text, parent text, state text)")
        .await;
    emit(&db, "sampled", "01").await;
    emit(&db, "unsampled", "00").await;
    db.emit("untraced", "1").await;
    let (nats, collector) = (Nats::new().await, HttpReceiver::new(|_| Reply::ok()).await);
    nats.create_stream("orders", &["order.events"]).await;
    let handler = "inbox = 'dedupe'\nhandler = 'INSERT INTO seen VALUES (:subject, :traceparent, :tracestate)'";
    let project = Project::new(&format!(
        "otlp = 'http://127.0.0.1:{}'\notlp_headers = {{ x-api-key = 'k' }}\n{}{}",
        collector.port(),
        pipeline("orders", "", &db.source(), &[&url(&nats.url())]),
        pipeline(
            "billing",
            "",
            &format!("{}topics = ['order.events']", url(&nats.url())),
            &[&(url(&db.url()) + handler)]
        ),
    ));
    for name in ["orders", "billing"] {
        project.run(&["run", "--drain", "-p", name]).await.ok();
    }
    let parent = |flags| format!("00-{TRACE}-{PARENT}-{flags}");
    assert_eq!(
        db.rows("SELECT * FROM seen ORDER BY subject").await,
        [
            ["sampled", &parent("01"), "shop=1,eu=a b"],
            ["unsampled", &parent("00"), "shop=1,eu=a b"],
            ["untraced", "NULL", "NULL"]
        ]
    );

    let mut names = Vec::new();
    for request in collector.requests() {
        assert_eq!(
            [
                &request.path,
                request.header("x-api-key"),
                request.header("content-type")
            ],
            ["/v1/traces", "k", "application/json"]
        );
        let body: Value = serde_json::from_slice(&request.body).unwrap();
        for span in body["resourceSpans"][0]["scopeSpans"][0]["spans"]
            .as_array()
            .unwrap()
        {
            assert_eq!([&span["traceId"], &span["parentSpanId"]], [TRACE, PARENT]);
            let nanos = |name: &str| span[name].as_str().unwrap().parse::<u64>().unwrap();
            assert!(nanos("startTimeUnixNano") < nanos("endTimeUnixNano"));
            let subject = json!({ "key": "cloudevents.event_subject", "value": { "stringValue": "sampled" } });
            assert!(span["attributes"].as_array().unwrap().contains(&subject));
            names.push(
                span["name"]
                    .as_str()
                    .unwrap()
                    .split('/')
                    .next()
                    .unwrap()
                    .to_owned(),
            );
        }
    }
    assert_eq!(names, ["send orders", "process billing"]);
}

#[tokio::test]
async fn a_collector_that_hangs_delays_no_event() {
    let db = Db::sqlite().await;
    db.init().await;
    let collector = HttpReceiver::new(|_| Reply::hang()).await;
    let orders = pipeline("orders", "", &db.source(), &[FILE]);
    let project = Project::new(&format!("otlp = {:?}\n{orders}", collector.url()));
    let mut relay = project.relay();
    emit(&db, "a", "01").await;
    relay
        .until("a span is on its way", async || {
            !collector.requests().is_empty()
        })
        .await;
    emit(&db, "a", "01").await;
    relay
        .until("both are delivered", async || {
            project.events(crate::support::OUT).len() == 2
        })
        .await;
    relay.terminate().await.ok();
}
