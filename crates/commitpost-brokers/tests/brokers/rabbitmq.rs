//! RabbitMQ: the conformance suite on quorum queues, and what is particular to it.

use std::sync::Arc;

use commitpost_core::{Fault, Level, Outcome, Store};
use commitpost_testkit::{
    Proxy, RabbitMq, eventually,
    lapin::{
        BasicProperties, ExchangeKind,
        types::{AMQPValue, FieldTable},
    },
};
use serde_json::json;

use crate::{
    conformance::{Broker, Need, Networked, Readable, Stored},
    support::*,
};

struct Server(Arc<RabbitMq>, Proxy);

impl Broker for Server {
    async fn start(topic: &str, need: Need) -> Self {
        let rabbit = match need {
            Need::Calm | Need::NetworkFaults => RabbitMq::shared().await,
            Need::Restart => Arc::new(RabbitMq::new().await),
        };
        rabbit.declare(topic, "quorum", &[]).await;
        if need == Need::Restart {
            rabbit.until_registered(topic).await;
        }
        let proxy = Proxy::new(rabbit.port()).await;
        Self(rabbit, proxy)
    }

    fn url(&self) -> String {
        self.0.url()
    }

    async fn stored(&self, topic: &str) -> Vec<Stored> {
        Vec::from_iter(self.0.take(topic).await.into_iter().map(|message| Stored {
            id: message.headers["cloudEvents_id"].clone(),
            key: message.headers["cloudEvents_partitionkey"].clone(),
            payload: message.body,
        }))
    }
}

impl Networked for Server {
    const TOO_LARGE: usize = RabbitMq::MAX_MESSAGE + 1;

    fn proxy(&self) -> &Proxy {
        &self.1
    }

    fn proxied_url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}", self.1.port())
    }

    async fn restart(&mut self) {
        let rabbit = Arc::get_mut(&mut self.0).unwrap();
        rabbit.kill();
        rabbit.start().await;
    }
}

impl Readable for Server {
    async fn publish_foreign(&self, topic: &str, body: &[u8]) {
        self.0
            .publish(topic, BasicProperties::default(), body)
            .await;
    }
}

conformance!(Server: sink, networked_sink, source, leased_source, networked_source);

#[tokio::test]
async fn an_unroutable_event_stays_pending_until_a_queue_is_bound() {
    let rabbit = RabbitMq::shared().await;
    let sink = sink(&rabbit.url(), json!({"exchange": "unbound"}));
    assert_outage(&send_one(&*sink).await, &["no exchange unbound"]);
    let channel = rabbit.channel().await;
    let declare = channel.exchange_declare(
        "unbound".into(),
        ExchangeKind::Topic,
        Default::default(),
        Default::default(),
    );
    declare.await.unwrap();
    assert_outage(
        &send_one(&*sink).await,
        &["no queue is bound", "order.events"],
    );
    rabbit.declare("bound_later", "classic", &[]).await;
    let (queue, key) = ("bound_later".into(), "order.*".into());
    let bind = channel.queue_bind(
        queue,
        "unbound".into(),
        key,
        Default::default(),
        Default::default(),
    );
    bind.await.unwrap();
    assert_eq!(send_one(&*sink).await, Outcome::Durable);
    let messages = rabbit.take("bound_later").await;
    assert_eq!(messages.len(), 1);
    assert_eq!(*messages[0].properties.delivery_mode(), Some(2));
    assert_eq!(
        *messages[0].properties.content_type(),
        Some("application/json".into())
    );
}

#[tokio::test]
async fn a_return_is_pinned_on_its_own_event_in_a_mixed_batch() {
    let rabbit = RabbitMq::shared().await;
    rabbit.declare("mixed0.events", "quorum", &[]).await;
    rabbit.declare("mixed1.events", "classic", &[]).await;
    let events =
        Vec::from_iter((0..240).map(|n| of_type(&format!("mixed{}", n % 3), &n.to_string())));
    let sink = sink(&rabbit.url(), json!({}));
    for _ in 0..5 {
        for (n, outcome) in sink.send(&events).await.iter().enumerate() {
            match n % 3 {
                2 => assert_outage(outcome, &["no queue mixed2.events", "create = true"]),
                _ => assert_eq!(*outcome, Outcome::Durable),
            }
        }
    }
}

#[tokio::test]
async fn a_full_queue_is_an_outage_and_what_cannot_be_framed_is_rejected() {
    let rabbit = RabbitMq::shared().await;
    let limit = [("x-max-length", "1"), ("x-overflow", "reject-publish")];
    rabbit.declare("full.events", "classic", &limit).await;
    let good = of_type("full", "a");
    let events = [
        altered(&good, |event| event.event_type = "x".repeat(200_000)),
        altered(&good, |event| event.content_type = Some("x".repeat(256))),
        of_type(&"x".repeat(250), "b"),
        altered(&good, |event| event.id = "é".repeat(200)),
        of_type("full", "c"),
    ];
    let outcomes = sink(&rabbit.url(), json!({})).send(&events).await;
    assert_rejected(&outcomes[0], &["frame_max"]);
    assert_rejected(&outcomes[1], &["content type"]);
    assert_rejected(&outcomes[2], &["255 bytes"]);
    assert_eq!(outcomes[3], Outcome::Durable);
    assert_outage(&outcomes[4], &["may be full"]);
}

#[tokio::test]
async fn queues_exchanges_and_bindings_are_made_on_request() {
    let rabbit = RabbitMq::shared().await;
    let input = Input::new(&rabbit.url(), json!({"topics": ["made.events"]}));
    assert!(matches!(input.try_open(false).await, Err(Fault::Outage(_))));
    assert_says(
        found(&input.source.inspect().await, Level::Fail),
        &["no queue made.events"],
    );
    let events = [of_type("made", "a"), of_type("#", "b"), of_type("a.b", "c")];
    let outcomes = sink(&rabbit.url(), json!({"exchange": "made", "create": true}))
        .send(&events)
        .await;
    assert_eq!(outcomes[0], Outcome::Durable);
    outcomes[1..]
        .iter()
        .for_each(|outcome| assert_rejected(outcome, &["routing key"]));
    // Declaring it again succeeds only with the same kind and arguments.
    rabbit
        .declare(
            "made.events",
            "quorum",
            &[("x-delivery-limit", "2147483647")],
        )
        .await;
    let both = json!({"topics": ["made.events", "made.too"], "create": true});
    assert_eq!(Input::new(&rabbit.url(), both).drain().await, events[..1]);
}

#[tokio::test]
async fn a_delivery_limit_drops_nothing_however_often_a_term_ends() {
    let (rabbit, queue) = (RabbitMq::shared().await, "limited");
    rabbit
        .declare(queue, "quorum", &[("x-delivery-limit", "2")])
        .await;
    let events = history(3, 1..=50);
    deliver(&*sink(&rabbit.url(), json!({"topic": queue})), &events).await;
    let input = Input::new(&rabbit.url(), json!({"topics": [queue], "prefetch": 100}));
    let mut sizes = Vec::new();
    for term in 0..6 {
        let reader = input.open(false).await;
        // The sink is down: the engine reads a little and settles nothing.
        assert_eq!(events_of(&take(&*reader, 3).await), events[..3]);
        let taken = async || rabbit.counts(queue).await.0 == [50, 0, 50][term.min(2)];
        eventually("the reader has what it will take", taken).await;
        reader.close().await.unwrap();
        sizes.push(input.store.list("rabbitmq.").await.unwrap().len());
    }
    assert_eq!(sizes[1], sizes[5], "the stash grows with each term");
    assert_says(
        input.source.remove().await.unwrap_err(),
        &["100 events", "--drain"],
    );
    assert_in_order(&events, ids(&input.drain().await));
    assert_eq!(input.store.list("rabbitmq.").await.unwrap(), []);
    assert_eq!(input.drain().await, []);
}

#[tokio::test]
async fn a_classic_queue_returns_unsettled_messages_in_order() {
    let (rabbit, queue) = (RabbitMq::shared().await, "classic");
    rabbit.declare(queue, "classic", &[]).await;
    let events = history(2, 1..=20);
    deliver(&*sink(&rabbit.url(), json!({"topic": queue})), &events).await;
    let input = Input::new(&rabbit.url(), json!({"topics": [queue], "prefetch": 10}));
    take(&*input.open(false).await, 10).await;
    assert_eq!(input.drain().await, events);
}

#[tokio::test]
async fn another_applications_consumer_is_not_competed_with() {
    let (rabbit, queue) = (RabbitMq::shared().await, "contested");
    rabbit.declare(queue, "quorum", &[]).await;
    let channel = rabbit.channel().await;
    let other = channel.basic_consume(
        queue.into(),
        "".into(),
        Default::default(),
        Default::default(),
    );
    let _other = other.await.unwrap();
    let input = Input::new(&rabbit.url(), json!({"topics": [queue]}));
    assert_says(
        input.try_open(false).await.err().unwrap(),
        &["another consumer"],
    );
}

#[tokio::test]
async fn typed_headers_of_other_producers_are_read() {
    let (rabbit, queue) = (RabbitMq::shared().await, "typed");
    rabbit.declare(queue, "classic", &[]).await;
    let mut headers = FieldTable::default();
    for (name, value) in [
        ("specversion", "1.0"),
        ("id", "1"),
        ("source", "s"),
        ("type", "T"),
    ] {
        headers.insert(
            format!("cloudEvents:{name}").into(),
            AMQPValue::LongString(value.into()),
        );
    }
    headers.insert("cloudEvents:time".into(), AMQPValue::Timestamp(86_400));
    headers.insert("cloudEvents:tombstone".into(), AMQPValue::Boolean(true));
    rabbit
        .publish(queue, BasicProperties::default().with_headers(headers), b"")
        .await;
    let events = Input::new(&rabbit.url(), json!({"topics": [queue]}))
        .drain()
        .await;
    assert_eq!(events[0].time.unwrap().to_string(), "1970-01-02T00:00:00Z");
    assert!(events[0].tombstone);
}

#[tokio::test]
async fn tls_passwords_and_vhosts_are_checked() {
    let rabbit = RabbitMq::shared().await;
    let url = |password, vhost| {
        format!(
            "amqps://guest:{password}@127.0.0.1:{}{vhost}",
            rabbit.tls_port()
        )
    };
    let trusting = with_certificates(
        json!({"topic": "secure", "create": true}),
        &rabbit.certificates,
    );
    for (url, settings, words) in [
        (url("hunter2", ""), trusting.clone(), "password"),
        (url("guest", "/absent"), trusting.clone(), "vhost"),
        (url("guest", ""), json!({}), "ca_file"),
        (
            url("guest", ""),
            json!({"ca_file": rabbit.certificates.ca}),
            "cannot connect",
        ),
    ] {
        assert_outage(&send_one(&*sink(&url, settings)).await, &[words]);
    }
    assert_eq!(
        send_one(&*sink(&url("guest", "/"), trusting)).await,
        Outcome::Durable
    );
    let settings = with_certificates(json!({"topics": ["secure"]}), &rabbit.certificates);
    assert_eq!(
        Input::new(&url("guest", "/%2F"), settings).drain().await,
        history(1, 1..=1)
    );
}

#[tokio::test]
async fn an_orderly_shutdown_during_publishing_loses_nothing() {
    let mut rabbit = RabbitMq::new().await;
    let (sink, events) = (
        sink(&rabbit.url(), json!({"create": true})),
        history(2, 1..=2000),
    );
    let (mut sent, stopping) = (2, std::cell::Cell::new(true));
    deliver(&*sink, &events[..sent]).await;
    let publish = async {
        while stopping.get() && sent < events.len() {
            deliver(&*sink, &events[sent..sent + 2]).await;
            sent += 2;
        }
    };
    let restart = async {
        rabbit.stop().await;
        stopping.set(false);
        rabbit.start().await;
    };
    tokio::join!(publish, restart);
    let messages = rabbit.take("order.events").await;
    assert_in_order(
        &events[..sent],
        messages
            .iter()
            .map(|m| m.headers["cloudEvents_id"].as_str()),
    );
}
