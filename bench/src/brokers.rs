//! An outbox's log into each broker, beside that broker's own client.
//!
//! The client publishes the very messages that commitpost stored, from memory, with the same
//! acknowledgements. With many in flight and no care for order, it marks the broker's ceiling. With
//! one in flight, it is the plain way to keep a key in order.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use commitpost_testkit::{Nats, NatsMessage, Proxy, RabbitMessage, RabbitMq, Redis};
use futures_util::{StreamExt, stream};
use lapin::{
    Connection,
    options::{BasicPublishOptions, QueueDeclareOptions},
};
use serde_json::json;

use crate::{
    progress::{Progress, Watch},
    relay::Relay,
    report::{Report, per_second},
    workload,
};

const OURS: &str = "order.events";
const THEIRS: &str = "other.events";

struct Load {
    events: usize,
    keys: usize,
    allowance: Duration,
    /// How far away the broker is, for commitpost and the client.
    millis_each_way: Option<u64>,
    /// How many messages the client publishes, and how many of them it leaves unacknowledged.
    published: usize,
    window: usize,
    peer: &'static str,
    target: Option<f64>,
}

impl Load {
    fn many_keys(report: &mut Report, usual: usize) -> Self {
        let events = report.size(usual, "events");
        Self {
            events,
            keys: 10_000,
            allowance: report.timed(60),
            millis_each_way: None,
            published: events,
            window: 1024,
            peer: "Bare client",
            target: Some(0.7),
        }
    }

    /// At the target's rate these events take two thirds of the allowance.
    fn hot_key(report: &mut Report) -> Self {
        Self {
            events: report.size(20_000, "events"),
            keys: 1,
            allowance: report.timed(15),
            millis_each_way: Some(10),
            published: report.scaled(100),
            window: 1,
            peer: "One in flight",
            target: Some(50.0),
        }
    }

    /// The port for commitpost and the client, and the link that must last while they use it.
    async fn reach(&self, port: u16) -> (u16, Option<Proxy>) {
        let Some(millis) = self.millis_each_way else {
            return (port, None);
        };
        let link = workload::link(port, millis).await;
        (link.port(), Some(link))
    }

    async fn relay_into(&self, url: &str, stored: impl AsyncFnMut() -> usize) -> Progress {
        let (postgres, client) = workload::postgres().await;
        let relay = Relay::new(&format!(
            "[pipelines.bench]\nsource = {{ url = {:?}, mode = 'log' }}\nsinks = [{{ url = {url:?} }}]",
            postgres.url()
        ));
        relay.drain().await;
        workload::fill_outbox(&client, self.events, self.keys).await;
        let watch = Watch::server(self.events, self.allowance);
        watch.run(&mut relay.command(&["run"]), stored).await
    }

    /// The client's rate.
    async fn publish<M>(&self, mut messages: Vec<M>, publish: impl AsyncFn(M)) -> f64 {
        messages.truncate(self.published);
        let (count, started) = (messages.len(), Instant::now());
        stream::iter(messages)
            .for_each_concurrent(self.window, |message| publish(message))
            .await;
        per_second(count, started.elapsed())
    }

    fn compare(&self, report: &mut Report, ours: &Progress, theirs: Option<f64>) {
        report.columns("commitpost", self.peer);
        report
            .rate("Events/s", ours.rate())
            .beside(theirs)
            .ratio_at_least(self.target);
        report.cost("CPU, s", ours.usage.cpu.as_secs_f64());
        report.memory(ours.usage);
        ours.require_all(report);
    }
}

/// A figure counts only if each key's events came once, in version order and with no gap.
fn assert_in_order<'a>(
    headers: impl ExactSizeIterator<Item = &'a BTreeMap<String, String>>,
    prefix: &str,
    ours: &Progress,
) {
    assert!(headers.len() >= ours.count(), "the number of events");
    let mut last = HashMap::new();
    for headers in headers {
        let get = |name| headers[&format!("{prefix}{name}")].as_str();
        let previous = last.insert(get("subject"), get("aggregateversion"));
        assert_eq!(get("previousversion"), previous.unwrap_or("0"));
    }
}

pub async fn nats(report: &mut Report) {
    let load = Load::many_keys(report, 100_000);
    into_nats(report, load).await;
}

pub async fn nats_hot_key(report: &mut Report) {
    let load = Load::hot_key(report);
    into_nats(report, load).await;
}

async fn into_nats(report: &mut Report, load: Load) {
    let nats = Nats::new().await;
    for (name, subject) in [("ours", OURS), ("theirs", THEIRS)] {
        let config = json!({"name": name, "subjects": [subject], "allow_atomic": true});
        let made = nats.api(&format!("STREAM.CREATE.{name}"), config).await;
        assert!(
            made.is_some_and(|made| made["config"]["allow_atomic"] == true),
            "set COMMITPOST_TEST_NATS to NATS 2.14.6 or later, as scripts/bench does"
        );
    }
    let (port, _link) = load.reach(nats.port()).await;
    let url = format!("nats://127.0.0.1:{port}");
    let mut stream = nats.jetstream().await.get_stream("ours").await.unwrap();
    let stored = async || stream.info().await.unwrap().state.messages as usize;
    let ours = load.relay_into(&url, stored).await;
    let messages = nats.messages("ours").await;
    assert_in_order(messages.iter().map(|m| &m.headers), "ce-", &ours);

    let mut theirs = None;
    if report.wants_peers() {
        let jetstream = async_nats::jetstream::new(async_nats::connect(url).await.unwrap());
        let prepare = |message: NatsMessage| {
            // The server's other headers tie a message to its batch or its stream.
            let headers = message.headers.iter();
            let headers =
                headers.filter(|(name, _)| !name.starts_with("Nats-") || *name == "Nats-Msg-Id");
            let headers =
                headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            (async_nats::HeaderMap::from_iter(headers), message.payload)
        };
        let prepared = Vec::from_iter(messages.into_iter().map(prepare));
        let publish = async |(headers, payload): (_, Vec<u8>)| {
            let sent = jetstream.publish_with_headers(THEIRS, headers, payload.into());
            sent.await.unwrap().await.unwrap();
        };
        theirs = Some(load.publish(prepared, publish).await);
    }
    load.compare(report, &ours, theirs);
}

pub async fn rabbitmq(report: &mut Report) {
    let load = Load::many_keys(report, 50_000);
    into_rabbitmq(report, load).await;
}

pub async fn rabbitmq_hot_key(report: &mut Report) {
    let load = Load::hot_key(report);
    into_rabbitmq(report, load).await;
}

async fn into_rabbitmq(report: &mut Report, load: Load) {
    let rabbit = RabbitMq::new().await;
    for queue in [OURS, THEIRS] {
        rabbit.declare(queue, "quorum", &[]).await;
    }
    let (port, _link) = load.reach(rabbit.port()).await;
    let url = format!("amqp://guest:guest@127.0.0.1:{port}");
    let channel = rabbit.channel().await;
    let stored = async || {
        let passive = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let queue = channel.queue_declare(OURS.into(), passive, Default::default());
        queue.await.unwrap().message_count() as usize
    };
    let ours = load.relay_into(&url, stored).await;
    let messages = rabbit.take(OURS).await;
    assert_in_order(messages.iter().map(|m| &m.headers), "cloudEvents_", &ours);

    let mut theirs = None;
    if report.wants_peers() {
        let connection = Connection::connect(&url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        let options = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        let publish = async |message: RabbitMessage| {
            let (body, properties) = (message.body, message.properties);
            let sent = channel.basic_publish("".into(), THEIRS.into(), options, &body, properties);
            assert!(sent.await.unwrap().await.unwrap().is_ack());
        };
        theirs = Some(load.publish(messages, publish).await);
    }
    load.compare(report, &ours, theirs);
}

pub async fn redis(report: &mut Report) {
    let load = Load {
        target: None,
        ..Load::many_keys(report, 100_000)
    };
    let redis = Redis::with("auto-aof-rewrite-percentage 0").await;
    let mut connection = redis.connection().await;
    let stored = async || {
        let mut length = redis::cmd("XLEN");
        length.arg(OURS).query_async(&mut connection).await.unwrap()
    };
    let ours = load.relay_into(&redis.url(), stored).await;
    let entries = redis.entries(OURS).await;
    assert_in_order(entries.iter().map(|entry| &entry.fields), "ce_", &ours);

    let mut theirs = None;
    if report.wants_peers() {
        let started = Instant::now();
        for chunk in entries.chunks(load.window) {
            let mut pipeline = redis::pipe();
            for entry in chunk {
                pipeline.cmd("XADD").arg(THEIRS).arg("*");
                pipeline.arg(&entry.fields).arg("data").arg(&entry.data);
            }
            pipeline.exec_async(&mut connection).await.unwrap();
        }
        theirs = Some(per_second(entries.len(), started.elapsed()));
    }
    load.compare(report, &ours, theirs);
}
