//! NATS JetStream: the conformance suite, and what is particular to it.

use std::{sync::Arc, time::Duration};

use commitpost_core::{Event, Fault, Level, MemoryStore, Outcome, Read, Sink, Store, Term};
use commitpost_testkit::{
    Certificates, Nats, PATIENCE, Proxy,
    async_nats::jetstream::{
        consumer::pull,
        stream::{Config, DiscardPolicy, RetentionPolicy, StorageType},
    },
    eventually,
};
use futures_util::StreamExt;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::sync::{Mutex, Notify};

use crate::{
    conformance::{Broker, Need, Networked, Readable, Stored},
    support::*,
};

struct Server(Nats, Proxy);

impl Broker for Server {
    async fn start(topic: &str, _: Need) -> Self {
        let nats = Nats::new().await;
        // A server that has no atomic batches passes over the setting.
        let stream = json!({"name": "S", "subjects": [topic], "allow_atomic": true});
        nats.api("STREAM.CREATE.S", stream).await.unwrap();
        let proxy = Proxy::new(nats.port()).await;
        Self(nats, proxy)
    }

    fn url(&self) -> String {
        self.0.url()
    }

    async fn stored(&self, _: &str) -> Vec<Stored> {
        let text = |value: &str| {
            percent_decode_str(value)
                .decode_utf8()
                .unwrap()
                .into_owned()
        };
        let messages = self.0.messages("S").await.into_iter();
        Vec::from_iter(messages.map(|message| Stored {
            id: text(&message.headers["ce-id"]),
            key: text(&message.headers["ce-partitionkey"]),
            payload: message.payload,
        }))
    }
}

impl Networked for Server {
    /// Under `max_payload` by itself, and over it with the headers.
    const TOO_LARGE: usize = (1 << 20) - 10;

    fn proxy(&self) -> &Proxy {
        &self.1
    }

    fn proxied_url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.1.port())
    }

    async fn restart(&mut self) {
        self.0.kill();
        self.0.start().await;
    }
}

impl Readable for Server {
    async fn publish_foreign(&self, topic: &str, body: &[u8]) {
        let jetstream = self.0.jetstream().await;
        let sent = jetstream.publish(topic.to_owned(), body.to_vec().into());
        sent.await.unwrap().await.unwrap();
    }
}

conformance!(Server: sink, networked_sink, source, leased_source, networked_source);

/// A server whose stream `S` stores `order.*` and `user.*`.
async fn with_stream(change: impl FnOnce(&mut Config)) -> Nats {
    let nats = Nats::new().await;
    let subjects = vec!["order.*".to_owned(), "user.*".to_owned()];
    let mut config = Config {
        name: "S".to_owned(),
        subjects,
        ..Config::default()
    };
    change(&mut config);
    nats.jetstream().await.create_stream(config).await.unwrap();
    nats
}

fn orders() -> Value {
    json!({"topics": ["order.events"]})
}

fn users(keys: std::ops::Range<usize>) -> Events {
    keys.map(|key| of_type("user", &format!("u{key}")))
        .collect()
}

async fn unacknowledged(nats: &Nats) -> (u64, usize) {
    let stream = nats.jetstream().await.get_stream("S").await.unwrap();
    let consumer = stream.consumer_info("billing").await.unwrap();
    (consumer.num_pending, consumer.num_ack_pending)
}

#[tokio::test]
async fn only_a_retry_of_the_same_message_is_deduplicated() {
    let nats = with_stream(|_| {}).await;
    let first = event("a", 1, "{}");
    let elsewhere = altered(&first, |event| event.source = "urn:other".to_owned());
    let reused_id = altered(&first, |event| event.data = b"[]".to_vec());
    let orders = sink(&nats.url(), json!({}));
    for event in [
        first.clone(),
        first.clone(),
        event("a", 2, "{}"),
        elsewhere,
        reused_id,
    ] {
        deliver(&*orders, &[event]).await;
    }
    deliver(
        &*sink(&nats.url(), json!({"topic": "order.copy"})),
        &[first],
    )
    .await;
    let messages = nats.messages("S").await;
    assert_eq!(messages.len(), 5);
    assert_eq!(messages[0].subject, "order.events");
    assert_eq!(
        messages[0].headers["ce-datacontenttype"],
        "application/json"
    );
}

#[tokio::test]
async fn a_duplicate_of_a_message_that_is_not_stored_yet_is_not_durable() {
    let nats = Nats::new().await;
    let client = async_nats::connect(nats.url()).await.unwrap();
    let mut requests = client.subscribe("order.events").await.unwrap();
    // Its answer shows that the server has seen the subscription.
    client.request("$JS.API.INFO", "".into()).await.unwrap();
    let answer = async {
        let reply = requests.next().await.unwrap().reply.unwrap();
        let staged = r#"{"stream":"S","seq":0,"duplicate":true}"#;
        client.publish(reply, staged.into()).await.unwrap();
    };
    let sink = sink(&nats.url(), json!({}));
    let (outcome, ()) = tokio::join!(send_one(&*sink), answer);
    assert_outage(&outcome, &["not yet stored"]);
}

#[tokio::test]
async fn a_key_cannot_choose_another_subject() {
    let nats = with_stream(|_| {}).await;
    let by_key = sink(&nats.url(), json!({"topic": "order.{aggregate_id}"}));
    let long = "x".repeat(5000);
    let keys = ["a.b", "*", ">", "", "a b", "a\r\nPUB x 0\r\n", &long, "é"];
    let outcomes = by_key.send(&keys.map(|key| event(key, 1, "{}"))).await;
    outcomes[..7]
        .iter()
        .for_each(|outcome| assert_rejected(outcome, &["NATS subject"]));
    assert_eq!(outcomes[7], Outcome::Durable);
    let system = sink(&nats.url(), json!({}))
        .send(&[of_type("$JS", "a")])
        .await;
    assert_rejected(&system[0], &["$"]);
    assert_eq!(nats.messages("S").await.len(), 1);
}

fn row_change(key: &str, op: &str) -> Arc<Event> {
    altered(&of_type("public.orders", key), |event| {
        (event.event_type, event.previous) = (format!("commitpost.row.{op}"), None)
    })
}

#[tokio::test]
async fn dotted_event_types_share_a_stream_and_add_no_wildcard() {
    let nats = Nats::new().await;
    let typed = |(key, kind): (&str, &str)| {
        altered(&event(key, 1, "{}"), |event| event.event_type = kind.into())
    };
    let topic = json!({"topic": "{aggregate_type}.{event_type}", "create": true});
    let sink = sink(&nats.url(), topic);
    let good = [("a", "Placed"), ("b", "com.example.paid")].map(typed);
    deliver(&*sink, &good).await;
    let messages = nats.messages("order__").await;
    let subjects = Vec::from_iter(messages.iter().map(|message| message.subject.as_str()));
    assert_eq!(subjects, ["order.Placed", "order.com.example.paid"]);
    let bad = [("c", "a.>"), ("d", "a.*.b"), ("e", "a..b")].map(typed);
    for outcome in sink.send(&bad).await {
        assert_rejected(&outcome, &["NATS subject"]);
    }
    assert_rejected(&sink.send(&[of_type("_INBOX", "f")]).await[0], &["_INBOX"]);
}

#[tokio::test]
async fn a_tables_changes_share_a_stream_wherever_the_placeholders_stand() {
    let nats = Nats::new().await;
    let changes = [row_change("1", "insert"), row_change("2", "delete")];
    for topic in [
        "a.{aggregate_type}.{aggregate_id}.{event_type}",
        "b.{event_type}.{aggregate_type}.{aggregate_id}",
        "c.{aggregate_type}.{aggregate_id}",
    ] {
        let making = sink(&nats.url(), json!({"topic": topic, "create": true}));
        deliver(&*making, &changes).await;
        let plain = sink(&nats.url(), json!({"topic": topic}));
        assert_eq!(found(&plain.inspect().await, Level::Fail), "");
        let streams = &plain.report().await.unwrap().facts["streams"];
        assert_eq!(streams[0]["messages"], 2, "{topic}: {streams}");

        let (journal, mut stored) = (plain.journal().unwrap(), Vec::new());
        let subjects = journal.topic(Some(&changes[0])).unwrap();
        let mut visit = |one: commitpost_core::Stored| stored.push(Arc::new(one.event));
        journal.read(&subjects, None, &mut visit).await.unwrap();
        assert_eq!(stored, changes);
    }
}

#[tokio::test]
async fn a_streams_limits_reject_a_large_event_and_make_the_others_wait() {
    let nats = with_stream(|config| {
        (config.max_message_size, config.max_messages) = (100_000, 1);
        config.discard = DiscardPolicy::New;
    })
    .await;
    let long_headers = altered(&event("b", 1, "{}"), |event| {
        event.event_type = "x".repeat(70_000)
    });
    let events = [
        event("a", 1, vec![0; 100_001]),
        long_headers,
        event("c", 1, ""),
        event("d", 1, ""),
    ];
    let outcomes = sink(&nats.url(), json!({})).send(&events).await;
    assert_rejected(&outcomes[0], &["size"]);
    assert_rejected(&outcomes[1], &["header"]);
    assert_eq!(outcomes[2], Outcome::Durable);
    assert_outage(&outcomes[3], &["maximum messages"]);
    // A refused message must not count as a duplicate the next time.
    let again = sink(&nats.url(), json!({})).send(&events[3..]).await;
    assert_outage(&again[0], &["maximum messages"]);
}

#[tokio::test]
async fn a_missing_stream_is_an_outage_for_its_events_alone_unless_it_may_be_made() {
    let nats = with_stream(|_| {}).await;
    let (plain, events) = (
        sink(&nats.url(), json!({})),
        [of_type("cart", "a"), of_type("user", "b")],
    );
    let outcomes = plain.send(&events).await;
    assert_outage(&outcomes[0], &["cart.events", "create = true"]);
    assert_eq!(outcomes[1], Outcome::Durable);
    let carts = Input::new(&nats.url(), json!({"topics": ["cart.events"]}));
    assert!(matches!(carts.try_open(false).await, Err(Fault::Outage(_))));
    assert_says(
        found(&carts.source.inspect().await, Level::Fail),
        &["cart.events"],
    );

    let making = sink(&nats.url(), json!({"create": true}));
    assert_eq!(making.send(&events[..1]).await, [Outcome::Durable]);
    assert_eq!(carts.drain().await, events[..1]);
    let notes = Input::new(&nats.url(), json!({"topics": ["note.>"], "create": true}));
    assert_eq!(notes.drain().await, []);
    assert_eq!(
        plain.send(&[of_type("note", "c")]).await,
        [Outcome::Durable]
    );
}

#[tokio::test]
async fn a_paused_server_acknowledges_nothing_and_a_resend_stores_each_event_once() {
    let mut nats = with_stream(|_| {}).await;
    let (sink, events) = (sink(&nats.url(), json!({})), history(50, 1..=2));
    deliver(&*sink, &events[..50]).await;
    nats.freeze();
    let late = tokio::time::timeout(Duration::from_millis(300), sink.send(&events[50..])).await;
    assert!(late.is_err());
    sink.reset();
    nats.thaw();
    deliver(&*sink, &events[50..]).await;
    assert_eq!(nats.messages("S").await.len(), 100);
}

#[tokio::test]
async fn topics_are_picked_out_of_several_streams() {
    let nats = with_stream(|_| {}).await;
    let input = Input::new(
        &nats.url(),
        json!({"topics": ["order.events", "user.other", "cart.*"]}),
    );
    let wanted = [history(2, 1..=3), vec![of_type("cart", "c")]].concat();
    let sink = sink(&nats.url(), json!({"create": true}));
    deliver(&*sink, &[users(0..3), wanted.clone(), users(3..6)].concat()).await;
    assert_in_order(&wanted, ids(&input.drain().await));
    eventually("all is acknowledged", async || {
        unacknowledged(&nats).await == (0, 0)
    })
    .await;
    assert_eq!(input.source.remove().await.unwrap().len(), 2);
}

/// A store whose writes wait for a gate.
#[derive(Default)]
struct Gated {
    values: MemoryStore,
    gate: Mutex<()>,
    waiting: Notify,
}

#[async_trait::async_trait]
impl Store for Gated {
    async fn get(&self, name: &str) -> Result<Option<String>, Fault> {
        self.values.get(name).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, String)>, Fault> {
        self.values.list(prefix).await
    }

    async fn put(&self, name: &str, value: &str) -> Result<(), Fault> {
        self.waiting.notify_waiters();
        let _passed = self.gate.lock().await;
        self.values.put(name, value).await
    }

    async fn swap(&self, name: &str, old: Option<&str>, new: Option<&str>) -> Result<bool, Fault> {
        self.values.swap(name, old, new).await
    }
}

#[tokio::test]
async fn a_stream_that_is_storing_its_place_when_the_engine_fills_does_not_block_settling() {
    let nats = with_stream(|_| {}).await;
    nats.create_stream("C", &["cart.*"]).await;
    let topics = json!({"topics": ["order.events", "cart.events"]});
    let (input, store) = (Input::new(&nats.url(), topics), Arc::new(Gated::default()));
    let term = Term {
        lease: None,
        store: store.clone(),
        drain: false,
    };
    let reader = input.source.open(term).await.unwrap();
    let (closed, storing) = (store.gate.lock().await, store.waiting.notified());
    let publish = async {
        let sink = sink(&nats.url(), json!({}));
        deliver(&*sink, &users(0..1)).await;
        storing.await;
        deliver(&*sink, &[of_type("cart", "c")]).await;
    };
    let (records, ()) = tokio::join!(take(&*reader, 1), publish);
    drop(closed);
    let settled = tokio::time::timeout(PATIENCE, settle(&*reader, &records)).await;
    settled.expect("settling waits for a read");
}

/// A real server cannot be made to leave out the status that ends a pull, so the test takes the
/// pulls. It keeps the first one busy, as steady traffic does.
#[tokio::test]
async fn a_pull_that_expires_without_a_word_is_renewed_while_messages_keep_coming() {
    let nats = Nats::with(r#"mappings { "$JS.API.CONSUMER.MSG.NEXT.S.billing": "pulls" }"#).await;
    nats.create_stream("S", &["order.*"]).await;
    let client = async_nats::connect(nats.url()).await.unwrap();
    let mut pulls = client.subscribe("pulls").await.unwrap();
    client.request("$JS.API.INFO", "".into()).await.unwrap();
    let everything = Input::new(&nats.url(), json!({"topics": [">"]}));
    let reader = everything.open(false).await;
    let serve = async {
        let inbox = pulls.next().await.unwrap().reply.unwrap();
        loop {
            let first_message = "test.ack.S.billing.1.1.1.0.0";
            let sent = client.publish_with_reply(inbox.clone(), first_message, "".into());
            sent.await.unwrap();
            let again = tokio::time::timeout(Duration::from_millis(200), pulls.next());
            if again.await.is_ok() {
                break;
            }
        }
    };
    tokio::select! {
        () = serve => {}
        _ = take(&*reader, 2) => panic!("a repeat was yielded"),
    }
}

#[tokio::test]
async fn a_wildcard_starts_a_new_term_for_a_new_stream() {
    let nats = Nats::new().await;
    let sink = sink(&nats.url(), json!({"create": true}));
    deliver(&*sink, &history(1, 1..=1)).await;
    let input = Input::new(&nats.url(), json!({"topics": ["*.events"]}));
    let reader = input.open(false).await;
    deliver(&*sink, &users(0..1)).await;
    reader.tend().await.unwrap();
    assert_eq!(input.drain().await.len(), 2);
}

#[tokio::test]
async fn what_a_dead_reader_held_is_acknowledged_under_every_retention() {
    for retention in [
        RetentionPolicy::Limits,
        RetentionPolicy::Interest,
        RetentionPolicy::WorkQueue,
    ] {
        let nats = with_stream(|config| config.retention = retention).await;
        let (input, events) = (Input::new(&nats.url(), orders()), history(2, 1..=50));
        let reader = input.open(false).await;
        let mixed = events
            .iter()
            .zip(users(0..100))
            .flat_map(|(a, b)| [a.clone(), b]);
        for pair in Vec::from_iter(mixed).chunks(4) {
            deliver(&*sink(&nats.url(), json!({})), pair).await;
        }
        let records = take(&*reader, 100).await;
        settle(&*reader, &records[..10]).await;
        drop(reader);
        assert_eq!(input.drain().await, events[10..]);
        eventually("all is acknowledged", async || {
            unacknowledged(&nats).await == (0, 0)
        })
        .await;
    }
}

#[tokio::test]
async fn redeliveries_during_a_sinks_outage_are_not_yielded_or_lost() {
    let nats = with_stream(|_| {}).await;
    let stream = nats.jetstream().await.get_stream("S").await.unwrap();
    let impatient = pull::Config {
        durable_name: Some("billing".to_owned()),
        ack_wait: Duration::from_millis(20),
        max_deliver: 3,
        ..pull::Config::default()
    };
    stream.create_consumer(impatient).await.unwrap();
    let (input, sink, events) = (
        Input::new(&nats.url(), orders()),
        sink(&nats.url(), json!({})),
        history(1, 1..=3),
    );
    deliver(&*sink, &events[..2]).await;
    let reader = input.open(false).await;
    take(&*reader, 2).await;
    let later = async {
        let deliveries = async || {
            stream
                .consumer_info("billing")
                .await
                .unwrap()
                .delivered
                .consumer_sequence
        };
        eventually("both are out of deliveries", async || {
            deliveries().await >= 6
        })
        .await;
        deliver(&*sink, &events[2..]).await;
    };
    let (next, ()) = tokio::join!(take(&*reader, 1), later);
    assert_eq!(events_of(&next), events[2..]);
    drop(reader);
    assert_eq!(input.drain().await, events);
}

#[tokio::test]
async fn messages_dropped_unread_stop_the_pipeline() {
    let nats = with_stream(|config| config.max_messages = 5).await;
    let (input, sink, events) = (
        Input::new(&nats.url(), orders()),
        sink(&nats.url(), json!({})),
        history(1, 1..=20),
    );
    // What was dropped before the first start is no hole.
    deliver(&*sink, &events[..7]).await;
    let reader = input.open(false).await;
    settle(&*reader, &take(&*reader, 5).await).await;
    drop(reader);
    let reader = input.open(false).await;
    deliver(&*sink, &events[7..]).await;
    let stopped = loop {
        match read(&*reader, ROOM).await {
            // A pull of the first reader may have been answered in time.
            Ok(Read::Records(_)) => {}
            other => break other,
        }
    };
    assert!(matches!(stopped, Err(Fault::Fatal(_))), "{stopped:?}");
    assert_says(input.fatal().await, &["8 to 15", "commitpost drop billing"]);
    assert_says(
        &input.source.report().await.unwrap().problems[0],
        &["unread"],
    );
    drop(reader);
    input.source.remove().await.unwrap();
    assert_eq!(
        input.elsewhere(&nats.url(), orders()).drain().await,
        events[15..]
    );
}

#[tokio::test]
async fn other_subjects_that_are_dropped_after_an_idle_reader_passed_them_are_no_hole() {
    let nats = with_stream(|config| config.max_messages = 5).await;
    let (input, sink) = (
        Input::new(&nats.url(), orders()),
        sink(&nats.url(), json!({})),
    );
    for round in 0..4 {
        deliver(&*sink, &users(round * 4..round * 4 + 4)).await;
        assert_eq!(input.elsewhere(&nats.url(), orders()).drain().await, []);
    }
    deliver(&*sink, &history(1, 1..=1)).await;
    assert_eq!(input.drain().await.len(), 1);
}

#[tokio::test]
async fn a_replaced_stream_stops_the_pipeline_even_when_it_is_longer() {
    let nats = with_stream(|_| {}).await;
    let (input, sink, events) = (
        Input::new(&nats.url(), orders()),
        sink(&nats.url(), json!({})),
        history(1, 1..=9),
    );
    deliver(&*sink, &events[..3]).await;
    input.drain().await;
    nats.jetstream().await.delete_stream("S").await.unwrap();
    nats.create_stream("S", &["order.*"]).await;
    assert_says(input.fatal().await, &["replaced"]);
    deliver(&*sink, &events[3..]).await;
    assert_says(input.fatal().await, &["replaced"]);
}

#[tokio::test]
async fn a_consumer_made_for_other_subjects_is_refused() {
    let nats = with_stream(|_| {}).await;
    let input = Input::new(&nats.url(), orders());
    input.drain().await;
    let changed = input.elsewhere(&nats.url(), json!({"topics": ["user.events"]}));
    assert_says(
        changed.fatal().await,
        &["other subjects", "commitpost drop billing"],
    );
}

#[tokio::test]
async fn inspection_names_each_way_to_lose_an_acknowledged_event() {
    let nats = with_stream(|config| config.max_messages = 10).await;
    let findings = sink(&nats.url(), json!({})).inspect().await;
    assert_says(
        found(&findings, Level::Warn),
        &["sync interval", "discard policy to new"],
    );
    assert_eq!(found(&findings, Level::Fail), "");
    let nats = with_stream(|config| {
        (config.storage, config.retention) = (StorageType::Memory, RetentionPolicy::Interest);
    })
    .await;
    let findings = sink(&nats.url(), json!({})).inspect().await;
    assert_says(found(&findings, Level::Warn), &["in memory", "no consumer"]);
}

#[tokio::test]
async fn tls_and_passwords_are_checked() {
    let certificates = Certificates::new().await;
    let Certificates {
        ca,
        certificate,
        key,
        ..
    } = &certificates;
    let nats = Nats::with(&format!(
        "tls {{ cert_file: {certificate:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true }}\n\
         authorization {{ users: [{{ user: app, password: \"hunter2@/\", \
         permissions: {{ publish: {{ deny: \"user.events\" }} }} }}] }}"
    ))
    .await;
    let url = |password| format!("tls://app:{password}@localhost:{}", nats.port());
    let trusting = with_certificates(json!({"create": true}), &certificates);
    assert_outage(
        &send_one(&*sink(&url("hunter2"), trusting.clone())).await,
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
    let sink = sink(&url, trusting);
    assert_eq!(send_one(&*sink).await, Outcome::Durable);
    let outcomes = sink
        .send(&[of_type("user", "u"), event("k0", 2, "{}")])
        .await;
    assert_outage(&outcomes[0], &["iolation", "user.events"]);
    deliver(&*sink, &history(1, 2..=2)).await;
    let input = Input::new(&url, with_certificates(orders(), &certificates));
    assert_eq!(input.drain().await, history(1, 1..=2));
}

#[tokio::test]
async fn a_token_and_a_list_of_hosts_are_read_from_the_url() {
    let nats = Nats::with("authorization { token: hunter2 }").await;
    let (closed, open) = (commitpost_testkit::free_port(), nats.port());
    let url = format!("nats://hunter2@127.0.0.1:{closed},127.0.0.1:{open}");
    assert_eq!(
        send_one(&*sink(&url, json!({"create": true}))).await,
        Outcome::Durable
    );
    assert_outage(
        &send_one(&*sink(&nats.url(), json!({}))).await,
        &["password"],
    );
    let with_path = try_sink(&format!("{url}/orders"), json!({}));
    assert_says(with_path.err().unwrap(), &["no path"]);
}

#[tokio::test]
#[ignore = "needs NATS 2.14: scripts/test-brokers runs it"]
async fn a_busy_key_goes_in_one_atomic_batch_where_the_stream_allows_it() {
    let nats = Nats::new().await;
    nats.create_stream("PLAIN", &["plain"]).await;
    let events = history(1, 1..=300);
    let durable = async |sink: &dyn Sink, events: &[Arc<Event>]| {
        let outcomes = sink.send(events).await.into_iter();
        outcomes.filter(|it| *it == Outcome::Durable).count()
    };
    let plain = sink(&nats.url(), json!({"topic": "plain"}));
    assert_eq!(durable(&*plain, &events).await, 1);

    let made = sink(&nats.url(), json!({"topic": "made", "create": true}));
    assert_eq!(durable(&*made, &events).await, 1);
    assert_eq!(durable(&*made, &events[1..200]).await, 199);
    // The stream refuses a batch with repeats, which are then dropped one by one.
    assert_eq!(durable(&*made, &events[190..]).await, 1);
    deliver(&*made, &events[191..]).await;
    let stored = nats.messages("made").await;
    let ids = stored.iter().map(|message| &message.headers["ce-id"]);
    assert!(ids.eq(events.iter().map(|event| &event.id)));
}
