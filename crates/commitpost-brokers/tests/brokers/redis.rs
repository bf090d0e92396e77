//! Redis Streams: the conformance suite, and what is particular to it.

use commitpost_core::{Fault, Level, Order, Outcome};
use commitpost_testkit::{Certificates, Proxy, Redis, eventually, free_port, redis};
use serde_json::{Value, json};

use crate::{
    conformance::{Broker, Need, Networked, Readable, Stored},
    support::*,
};

struct Server(Redis, Proxy);

impl Broker for Server {
    async fn start(_: &str, _: Need) -> Self {
        let redis = Redis::with("proto-max-bulk-len 1mb").await;
        let proxy = Proxy::new(redis.port()).await;
        Self(redis, proxy)
    }

    fn url(&self) -> String {
        self.0.url()
    }

    async fn stored(&self, topic: &str) -> Vec<Stored> {
        Vec::from_iter(self.0.entries(topic).await.into_iter().map(|entry| Stored {
            id: entry.fields["ce_id"].clone(),
            key: entry.fields["ce_partitionkey"].clone(),
            payload: entry.data,
        }))
    }
}

impl Networked for Server {
    const TOO_LARGE: usize = (1 << 20) + 1;

    fn proxy(&self) -> &Proxy {
        &self.1
    }

    fn proxied_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.1.port())
    }

    async fn restart(&mut self) {
        self.0.kill();
        self.0.start().await;
    }
}

impl Readable for Server {
    async fn publish_foreign(&self, topic: &str, body: &[u8]) {
        let add = redis::cmd("XADD")
            .arg(topic)
            .arg("*")
            .arg("data")
            .arg(body)
            .clone();
        add.exec_async(&mut self.0.connection().await)
            .await
            .unwrap();
    }
}

conformance!(Server: sink, networked_sink, source, leased_source, networked_source);

fn orders() -> Value {
    json!({"topics": ["order.events"]})
}

#[tokio::test]
async fn a_write_is_durable_only_when_enough_replicas_have_it() {
    let mut primary = Redis::new().await;
    let link = Proxy::new(primary.port()).await;
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", link.port())).await;
    replica.until_replicating().await;
    let unwaiting = sink(&primary.url(), json!({})).inspect().await;
    assert_says(found(&unwaiting, Level::Warn), &["replicas = 1"]);
    assert_outage(
        &send_one(&*sink(&replica.url(), json!({}))).await,
        &["primary"],
    );

    let (waiting, events) = (
        sink(&primary.url(), json!({"replicas": 1})),
        history(100, 1..=2),
    );
    deliver(&*waiting, &events[..100]).await;
    link.refuse();
    let written = primary.entries("order.events").await.len();
    for _ in 0..2 {
        let outcomes = waiting.send(&events[100..]).await;
        outcomes
            .iter()
            .for_each(|outcome| assert_outage(outcome, &["0 of 1"]));
    }
    assert_eq!(
        primary.entries("order.events").await.len(),
        written + 100,
        "retries pile up"
    );
    assert_says(
        found(&waiting.inspect().await, Level::Fail),
        &["0 are connected"],
    );

    primary.kill();
    replica.run::<()>("REPLICAOF NO ONE").await;
    deliver(&*sink(&replica.url(), json!({})), &events[100..]).await;
    let entries = replica.entries("order.events").await;
    assert_in_order(
        &events,
        entries.iter().map(|entry| entry.fields["ce_id"].as_str()),
    );
}

#[tokio::test]
async fn an_fsync_is_confirmed_where_the_server_can_and_warned_of_where_it_cannot() {
    let redis = Redis::with("appendfsync everysec").await;
    let can = redis.run::<Vec<redis::Value>>("COMMAND INFO WAITAOF").await != [redis::Value::Nil];
    let sink = sink(&redis.url(), json!({}));
    deliver(&*sink, &history(1, 1..=1)).await;
    assert_eq!(sink.report().await.unwrap().facts["confirms_fsync"], can);
    let level = if can { Level::Ok } else { Level::Warn };
    assert_says(found(&sink.inspect().await, level), &["WAITAOF"]);
}

#[tokio::test]
async fn a_restart_without_an_aof_is_warned_of_and_stops_the_reader() {
    let mut redis =
        Redis::with("appendonly no\nmaxmemory 100mb\nmaxmemory-policy allkeys-lru").await;
    let (sink, input) = (
        sink(&redis.url(), json!({})),
        Input::new(&redis.url(), orders()),
    );
    assert_says(
        found(&sink.inspect().await, Level::Warn),
        &["AOF off", "noeviction"],
    );
    assert_eq!(input.drain().await, []);
    deliver(&*sink, &history(1, 1..=2)).await;
    redis.kill();
    redis.start().await;
    deliver(&*sink, &history(1, 3..=3)).await;
    assert_says(input.fatal().await, &["gone", "commitpost drop billing"]);
    input.source.remove().await.unwrap();
    let input = input.elsewhere(&redis.url(), orders());
    assert_eq!(input.drain().await, history(1, 3..=3));
}

#[tokio::test]
async fn a_stream_that_refuses_takes_none_of_its_batch_and_stops_no_other() {
    let redis = Redis::new().await;
    redis.run::<()>("SET order.events text").await;
    let (plain, events) = (
        sink(&redis.url(), json!({})),
        [history(1, 1..=2), vec![of_type("user", "u")]].concat(),
    );
    let outcomes = plain.send(&events).await;
    outcomes[..2]
        .iter()
        .for_each(|outcome| assert_outage(outcome, &["order.events", "WRONGTYPE"]));
    assert_eq!(outcomes[2], Outcome::Durable);
    redis.run::<()>("DEL order.events").await;
    redis.run::<()>("CONFIG SET maxmemory 1").await;
    assert_outage(&send_one(&*plain).await, &["maxmemory"]);
    redis.run::<()>("CONFIG SET maxmemory 0").await;
    assert_eq!(send_one(&*plain).await, Outcome::Durable);
    // One key's events may then be in two transactions.
    let by_type = sink(&redis.url(), json!({"topic": "{event_type}"}));
    assert_eq!(by_type.limits().order, Order::OnePerKey);
}

#[tokio::test]
async fn a_rejected_event_holds_back_its_successors_in_the_batch() {
    let redis = Redis::with("proto-max-bulk-len 1mb").await;
    let events = [
        event("a", 1, "{}"),
        event("a", 2, vec![0; 2 << 20]),
        event("a", 3, "{}"),
    ];
    let outcomes = sink(&redis.url(), json!({})).send(&events).await;
    assert_rejected(&outcomes[1], &["proto-max-bulk-len"]);
    assert_eq!(
        [&outcomes[0], &outcomes[2]],
        [&Outcome::Durable, &Outcome::NotTried]
    );
    assert_eq!(redis.entries("order.events").await.len(), 1);
}

#[tokio::test]
async fn entries_pending_with_dead_consumers_are_reclaimed_in_order() {
    let (redis, events) = (Redis::new().await, history(1, 1..=9));
    deliver(&*sink(&redis.url(), json!({})), &events).await;
    redis
        .run::<()>("XGROUP CREATE order.events billing 0")
        .await;
    for consumer in ["done COUNT 2 NOACK", "z COUNT 2", "a COUNT 2"] {
        redis
            .run::<()>(&format!(
                "XREADGROUP GROUP billing {consumer} STREAMS order.events >"
            ))
            .await;
    }
    assert_eq!(
        Input::new(&redis.url(), orders()).drain().await,
        events[2..]
    );
    let pending: Vec<redis::Value> = redis.run("XPENDING order.events billing - + 10").await;
    assert_eq!(pending, []);
}

#[tokio::test]
async fn entries_trimmed_unread_stop_the_pipeline_and_others_do_not() {
    let (redis, events) = (Redis::new().await, history(1, 1..=12));
    let (sink, input) = (
        sink(&redis.url(), json!({})),
        Input::new(&redis.url(), orders()),
    );
    deliver(&*sink, &events[..4]).await;
    redis.run::<()>("XTRIM order.events MAXLEN 2").await;
    assert_eq!(input.drain().await, events[2..4]);
    deliver(&*sink, &events[4..7]).await;
    redis.run::<()>("XTRIM order.events MAXLEN 3").await;
    let reader = input.open(false).await;
    settle(&*reader, &take(&*reader, 3).await).await;
    deliver(&*sink, &events[7..]).await;
    redis.run::<()>("XTRIM order.events MAXLEN 4").await;
    assert!(matches!(read(&*reader, ROOM).await, Err(Fault::Fatal(_))));
    let input = input.elsewhere(&redis.url(), orders());
    assert_says(
        input.fatal().await,
        &["1 entries", "commitpost drop billing"],
    );
    assert_says(
        found(&input.source.inspect().await, Level::Fail),
        &["trimmed"],
    );
    assert_eq!(input.source.remove().await.unwrap().len(), 1);
    assert_eq!(input.drain().await, events[8..]);
}

#[tokio::test]
async fn a_stream_is_trimmed_only_on_request() {
    let (redis, events) = (Redis::new().await, history(500, 1..=1));
    deliver(&*sink(&redis.url(), json!({"topic": "all"})), &events).await;
    deliver(
        &*sink(&redis.url(), json!({"topic": "few", "max_len": 10})),
        &events,
    )
    .await;
    assert_eq!(redis.run::<usize>("XLEN all").await, 500);
    assert!(redis.run::<usize>("XLEN few").await < 200);
    let input = Input::new(&redis.url(), json!({"topics": ["all", "few"]}));
    let both = 500 + redis.run::<usize>("XLEN few").await;
    assert_eq!(input.drain().await.len(), both);
    assert_eq!(input.drain().await, []);
}

#[tokio::test]
async fn an_entry_without_data_is_kept_whole_when_it_is_parked() {
    let redis = Redis::new().await;
    redis.run::<()>("XADD order.events 5-1 colour red").await;
    let events = Input::new(&redis.url(), orders()).drain().await;
    assert_eq!(
        (&*events[0].id, &*events[0].data),
        ("order.events:5-1", &b"colour\nred"[..])
    );
}

#[tokio::test]
async fn tls_and_passwords_are_checked() {
    let (certificates, port) = (Certificates::new().await, free_port());
    let Certificates {
        ca,
        certificate,
        key,
        ..
    } = &certificates;
    let mut redis = Redis::with(&format!(
        "tls-port {port}\ntls-cert-file {certificate:?}\ntls-key-file {key:?}\n\
         tls-ca-cert-file {ca:?}\nrequirepass other\n\
         user app on >hunter2@/ ~order.* +@stream +@transaction +exists"
    ))
    .await;
    let url = |password| format!("rediss://app:{password}@localhost:{port}");
    let trusting = with_certificates(json!({}), &certificates);
    assert_outage(
        &send_one(&*sink(&url("hunter2"), trusting.clone())).await,
        &["password"],
    );
    assert_outage(
        &send_one(&*sink(&redis.url(), json!({}))).await,
        &["password"],
    );
    let url = url("hunter2%40%2F");
    assert_outage(
        &send_one(&*sink(&url, json!({}))).await,
        &["certificate", "ca_file"],
    );
    assert_outage(
        &send_one(&*sink(&url, json!({"ca_file": ca}))).await,
        &["cannot connect"],
    );
    assert_says(
        try_sink(&redis.url(), trusting.clone()).err().unwrap(),
        &["rediss://"],
    );
    let sink = sink(&url, trusting);
    let outcomes = sink
        .send(&[of_type("user", "u"), event("k0", 1, "{}")])
        .await;
    assert_outage(&outcomes[0], &["user.events"]);
    assert_eq!(outcomes[1], Outcome::Durable);
    let input = Input::new(&url, with_certificates(orders(), &certificates));
    assert_eq!(input.drain().await, history(1, 1..=1));
    redis.kill();
    let down = async || matches!(send_one(&*sink).await, Outcome::Unavailable { reason, .. } if reason.contains("is running"));
    eventually("the outage says what to check", down).await;
}
