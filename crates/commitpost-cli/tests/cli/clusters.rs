//! Three-node brokers that lose a leader while a relay writes to them and another reads.

use commitpost_testkit::{
    KafkaCluster, NatsCluster, PATIENCE, Process, eventually_within,
    oracle::{Delivery, judge},
};

use crate::{
    db::Db,
    support::{OUT, Project, pipeline, url},
};

const BURST: usize = 2000;

struct Chain {
    db: Db,
    projects: [Project; 2],
    relays: [Process; 2],
    written: usize,
}

impl Chain {
    async fn start(broker: &str) -> Self {
        let db = Db::sqlite().await;
        db.init().await;
        let source = url(broker) + "topics = ['order.events']";
        let projects = [
            Project::new(&pipeline("orders", "", &db.source(), &[&url(broker)])),
            Project::consumer(&source, &[&url(&format!("file://{OUT}"))]),
        ];
        let relays = projects.each_ref().map(Project::relay);
        let mut chain = Self {
            db,
            projects,
            relays,
            written: 0,
        };
        chain.load().await;
        chain
    }

    /// Writes a burst over few keys, so that it takes a while, and waits until it begins to arrive.
    async fn load(&mut self) {
        let size = || {
            self.projects[1]
                .path(OUT)
                .metadata()
                .map_or(0, |file| file.len())
        };
        let before = size();
        self.db.emit_many(BURST, 10).await;
        self.written += BURST;
        self.relays[1]
            .until("events flow", async || size() > before)
            .await;
    }

    async fn until_whole(&mut self) {
        let committed = self.db.committed().await;
        assert_eq!(committed.len(), self.written);
        let verdict = || judge(&committed, &self.projects[1].events(OUT));
        eventually_within(PATIENCE * 2, "every event has arrived", async || {
            assert!(self.relays.iter_mut().all(Process::is_running));
            verdict().lost.is_empty()
        })
        .await;
        verdict().assert_clean();
    }
}

#[tokio::test]
#[ignore = "slow: scripts/check-more runs it"]
async fn nats_loses_a_streams_leader_and_a_consumers_under_load() {
    let mut nats = NatsCluster::new().await;
    nats.create_stream("S", &["order.events"]).await;
    let mut chain = Chain::start(&nats.url()).await;
    for led in ["STREAM.INFO.S", "CONSUMER.INFO.S.billing"] {
        nats.leader("STREAM.INFO.S").await;
        let leader = nats.leader(led).await;
        chain.load().await;
        nats.nodes[leader].kill();
        chain.until_whole().await;
        nats.nodes[leader].start().await;
    }
    nats.leader("STREAM.INFO.S").await;
    let stored = nats.any().messages("S").await;
    judge(&chain.db.committed().await, &stored).assert_clean();
    for project in &chain.projects {
        project.run(&["doctor"]).await.ok();
    }
}

#[tokio::test]
#[ignore = "slow: scripts/check-more runs it"]
async fn kafka_loses_a_partitions_leader_and_a_groups_coordinator_under_load() {
    let mut kafka = KafkaCluster::new().await;
    kafka.nodes[0].create_topic("order.events", 3, &[]).await;
    let mut chain = Chain::start(&kafka.url()).await;
    for led in ["order.events", "__consumer_offsets"] {
        kafka.leader("order.events").await;
        let leader = kafka.leader(led).await;
        chain.load().await;
        kafka.nodes[leader].kill();
        chain.until_whole().await;
        kafka.nodes[leader].start().await;
    }
    kafka.leader("order.events").await;
    let records = kafka.nodes[0].records("order.events").await;
    let stored = records.iter().map(|record| {
        Delivery::from_headers(&record.headers, record.value.as_deref().unwrap_or_default())
    });
    judge(&chain.db.committed().await, stored).assert_clean();
    for project in &chain.projects {
        project.run(&["doctor"]).await.ok();
    }
}
