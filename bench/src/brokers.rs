//! Draining an outbox into each broker, beside that broker's own client.
//!
//! The client publishes the very messages that commitpost stored, from memory, with the same
//! acknowledgements and no care for order. It reads no database, so it marks the broker's ceiling.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use commitpost_testkit::{Nats, RabbitMq, Redis};
use futures_util::{StreamExt, stream};
use lapin::options::BasicPublishOptions;

use crate::{
    relay::{Drained, Relay},
    report::{Report, megabytes, per_second},
    workload,
};

const KEYS: usize = 10_000;
/// How many messages the client leaves unacknowledged.
const WINDOW: usize = 1024;

async fn drain_into(report: &mut Report, url: &str, events: usize) -> Drained {
    let (postgres, client) = workload::postgres().await;
    workload::fill_outbox(&client, events, KEYS).await;
    let source = postgres.url();
    let config = format!(
        "[pipelines.bench.source]\nurl = {source:?}\n[[pipelines.bench.sinks]]\nurl = {url:?}\n"
    );
    let drained = Relay::new(&config).drain().await;
    report.sample_run(
        per_second(events, drained.time),
        drained.usage.cpu.as_secs_f64(),
    );
    drained
}

/// A figure counts only if every event came once, each key's in version order.
fn assert_in_order<'a>(
    headers: impl ExactSizeIterator<Item = &'a BTreeMap<String, String>>,
    prefix: &str,
    events: usize,
) {
    assert_eq!(headers.len(), events, "the number of events");
    let mut last = HashMap::new();
    for headers in headers {
        let get = |name| headers[&format!("{prefix}{name}")].as_str();
        let previous = last.insert(get("subject"), get("aggregateversion"));
        assert_eq!(get("previousversion"), previous.unwrap_or("0"));
    }
}

fn compare(report: &Report, events: usize, ours: &Drained, theirs: Duration) {
    let (rate, ceiling) = (per_second(events, ours.time), per_second(events, theirs));
    report.figure("the broker's client, events/s", format!("{ceiling:.0}"));
    report.figure("commitpost, events/s", format!("{rate:.0}"));
    report.figure("commitpost / client", format!("{:.2}", rate / ceiling));
    report.figure(
        "relay CPU, s",
        format!("{:.2}", ours.usage.cpu.as_secs_f64()),
    );
    report.figure(
        "peak memory, MB",
        format!("{:.0}", megabytes(ours.usage.peak_rss)),
    );
}

pub async fn nats(report: &mut Report) {
    let (events, nats) = (report.scaled(100_000), Nats::new().await);
    nats.create_stream("ours", &["order.events"]).await;
    nats.create_stream("theirs", &["other.events"]).await;
    let ours = drain_into(report, &nats.url(), events).await;
    let messages = nats.messages("ours").await;
    assert_in_order(messages.iter().map(|m| &m.headers), "ce-", events);
    if !report.wants_peers() {
        return;
    }

    let jetstream = &nats.jetstream().await;
    let prepare = |message: commitpost_testkit::NatsMessage| {
        let headers = message.headers.iter();
        let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        (async_nats::HeaderMap::from_iter(headers), message.payload)
    };
    let prepared = Vec::from_iter(messages.into_iter().map(prepare));
    let started = Instant::now();
    let publish = async |(headers, payload): (_, Vec<u8>)| {
        let sent = jetstream.publish_with_headers("other.events", headers, payload.into());
        sent.await.unwrap().await.unwrap();
    };
    stream::iter(prepared)
        .for_each_concurrent(WINDOW, publish)
        .await;
    compare(report, events, &ours, started.elapsed());
}

pub async fn rabbitmq(report: &mut Report) {
    let (events, rabbit) = (report.scaled(50_000), RabbitMq::new().await);
    for queue in ["order.events", "other.events"] {
        rabbit.declare(queue, "quorum", &[]).await;
    }
    let ours = drain_into(report, &rabbit.url(), events).await;
    let messages = rabbit.take("order.events").await;
    assert_in_order(messages.iter().map(|m| &m.headers), "cloudEvents_", events);
    if !report.wants_peers() {
        return;
    }

    let channel = &rabbit.channel().await;
    let options = BasicPublishOptions {
        mandatory: true,
        immediate: false,
    };
    let started = Instant::now();
    let publish = async |message: commitpost_testkit::RabbitMessage| {
        let queue = "other.events".into();
        let sent =
            channel.basic_publish("".into(), queue, options, &message.body, message.properties);
        assert!(sent.await.unwrap().await.unwrap().is_ack());
    };
    stream::iter(messages)
        .for_each_concurrent(WINDOW, publish)
        .await;
    compare(report, events, &ours, started.elapsed());
}

pub async fn redis(report: &mut Report) {
    let (events, redis) = (
        report.scaled(100_000),
        Redis::with("auto-aof-rewrite-percentage 0").await,
    );
    let ours = drain_into(report, &redis.url(), events).await;
    let entries = redis.entries("order.events").await;
    assert_in_order(entries.iter().map(|entry| &entry.fields), "ce_", events);
    if !report.wants_peers() {
        return;
    }

    let mut connection = redis.connection().await;
    let started = Instant::now();
    for chunk in entries.chunks(WINDOW) {
        let mut pipeline = redis::pipe();
        for entry in chunk {
            pipeline.cmd("XADD").arg("other.events").arg("*");
            pipeline.arg(&entry.fields).arg("data").arg(&entry.data);
        }
        pipeline.exec_async(&mut connection).await.unwrap();
    }
    compare(report, events, &ours, started.elapsed());
}
