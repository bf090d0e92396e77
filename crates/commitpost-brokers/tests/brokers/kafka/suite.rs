//! The conformance suite. Kafka's group, not a lease, deals with a frozen reader.

use std::sync::Arc;

use commitpost_testkit::{
    Kafka, PATIENCE, Proxy,
    rdkafka::producer::{BaseProducer, BaseRecord, Producer},
};
use serde_json::{Value, json};

use crate::conformance::{Broker, Need, Networked, Readable, Stored};

struct Server(Arc<Kafka>);

impl Broker for Server {
    async fn start(topic: &str, need: Need) -> Self {
        let kafka = match need {
            Need::Calm => Kafka::shared().await,
            Need::NetworkFaults | Need::Restart => Arc::new(Kafka::new().await),
        };
        kafka.create_topic(topic, 3, &[]).await;
        Self(kafka)
    }

    fn url(&self) -> String {
        self.0.url()
    }

    fn source_settings(topic: &str) -> Value {
        json!({"topics": [topic], "client": {"session.timeout.ms": 4000}})
    }

    async fn stored(&self, topic: &str) -> Vec<Stored> {
        stored(&self.0, topic).await
    }
}

pub async fn stored(kafka: &Kafka, topic: &str) -> Vec<Stored> {
    let records = kafka.records(topic).await.into_iter();
    Vec::from_iter(records.map(|record| Stored {
        id: record.headers["ce_id"].clone(),
        key: String::from_utf8(record.key.unwrap()).unwrap(),
        payload: record.value.unwrap_or_default(),
    }))
}

impl Networked for Server {
    const TOO_LARGE: usize = 1_100_000;

    fn proxy(&self) -> &Proxy {
        self.0.proxy()
    }

    fn proxied_url(&self) -> String {
        format!("kafka://127.0.0.1:{}", self.proxy().port())
    }

    async fn restart(&mut self) {
        let kafka = Arc::get_mut(&mut self.0).expect("it is not shared");
        kafka.kill();
        kafka.start().await;
    }
}

impl Readable for Server {
    async fn publish_foreign(&self, topic: &str, body: &[u8]) {
        let producer: BaseProducer = self.0.client().create().unwrap();
        producer
            .send(BaseRecord::<(), _>::to(topic).payload(body))
            .unwrap();
        producer.flush(PATIENCE).unwrap();
    }
}

conformance!(Server: sink, networked_sink, source);
conformance!(@tests Server, source,
    a_black_holed_reader_ends_its_term: NetworkFaults,
    a_reader_continues_after_the_broker_is_killed: Restart);
