//! What is particular to Kafka. Tests on the shared broker name their topics after themselves.

mod cluster;
mod routing;
mod sink;
mod source;
mod suite;

use std::sync::Arc;

use commitpost_core::{
    Context, Endpoint, Event, Fault, MemoryStore, Outcome, Settings, Sink, Store, Version,
};
use commitpost_testkit::{KafkaRecord, eventually};
use serde_json::Value;

fn context(pipeline: &str, store: Arc<dyn Store>) -> Context {
    Context {
        pipeline: pipeline.to_owned(),
        name: "kafka".to_owned(),
        store,
        wants_columns: false,
        max_event_size: 16 << 20,
    }
}

fn settings(settings: Value) -> Settings {
    Settings::new(serde_json::from_value(settings).unwrap())
}

fn try_sink(url: &str, options: Value, store: Arc<dyn Store>) -> Result<Arc<dyn Sink>, Fault> {
    let (url, mut options) = (Endpoint::parse(url)?, settings(options));
    let sink = commitpost_brokers::sink(&url, &mut options, &context("test", store))?;
    options.finish().map(|()| sink)
}

fn sink(url: &str, options: Value) -> Arc<dyn Sink> {
    try_sink(url, options, Arc::new(MemoryStore::default())).unwrap()
}

fn event(key: &str, version: u128, data: impl Into<Vec<u8>>) -> Arc<Event> {
    let mut event = Event::new(format!("{key}/{version}"), "urn:test", "Changed");
    event.aggregate_type = Some("order".to_owned());
    event.subject = Some(key.to_owned());
    (event.version, event.previous) = (Some(Version(version)), Some(Version(version - 1)));
    event.data = data.into();
    Arc::new(event)
}

/// One version of each of `keys` keys.
fn round(keys: usize, version: u128) -> Vec<Arc<Event>> {
    Vec::from_iter((0..keys).map(|key| event(&key.to_string(), version, "{}")))
}

/// Sends until every event is durable, as the engine would.
async fn deliver(sink: &dyn Sink, mut events: Vec<Arc<Event>>) {
    eventually("Kafka has the events", async || {
        let mut outcomes = sink.send(&events).await.into_iter();
        events.retain(|_| match outcomes.next().unwrap() {
            Outcome::Durable => false,
            Outcome::Unavailable { .. } => true,
            other => panic!("{other:?}"),
        });
        events.is_empty()
    })
    .await;
}

#[track_caller]
fn outage(outcomes: &[Outcome]) -> &str {
    match outcomes {
        [Outcome::Unavailable { reason, .. }] => reason,
        other => panic!("not an outage: {other:?}"),
    }
}

fn id(record: &KafkaRecord) -> &str {
    &record.headers["ce_id"]
}
