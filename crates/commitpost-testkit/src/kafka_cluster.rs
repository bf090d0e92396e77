//! Three Kafka nodes, each a broker and a controller. Every topic has a replica on each.

use futures_util::future::join_all;
use rdkafka::consumer::{BaseConsumer, Consumer};
use tokio::task::spawn_blocking;

use crate::{Kafka, PATIENCE, eventually, free_port, kafka::SMALL_JVM};

pub struct KafkaCluster {
    pub nodes: Vec<Kafka>,
}

impl KafkaCluster {
    pub async fn new() -> Self {
        let ports = [(); 3].map(|()| free_port());
        let voters = [0, 1, 2].map(|id| format!("{id}@127.0.0.1:{}", ports[id]));
        let voters = &voters.join(",");
        let nodes = (0..3).map(|id| async move {
            let settings = format!(
                "node.id={id}\ncontroller.quorum.voters={voters}\nmin.insync.replicas=2\n\
                 default.replication.factor=3\noffsets.topic.replication.factor=3"
            );
            Kafka::launch(&settings, &[], SMALL_JVM, ports[id]).await
        });
        let nodes = join_all(nodes).await;
        Self { nodes }
    }

    pub fn url(&self) -> String {
        let addresses = Vec::from_iter(self.nodes.iter().map(Kafka::address));
        format!("kafka://{}", addresses.join(","))
    }

    /// Which node leads a topic's first partition, once every replica of the topic is in sync.
    pub async fn leader(&self, topic: &str) -> usize {
        let mut leader = None;
        eventually("every replica is in sync", async || {
            let (config, topic) = (self.nodes[0].client(), topic.to_owned());
            let found = spawn_blocking(move || {
                let client: BaseConsumer = config.create().unwrap();
                let metadata = client.fetch_metadata(Some(&topic), PATIENCE).ok()?;
                let partitions = metadata.topics().first()?.partitions();
                let first = partitions.iter().find(|one| one.id() == 0)?;
                let in_sync = partitions.iter().all(|one| one.isr().len() == 3);
                usize::try_from(first.leader()).ok().filter(|_| in_sync)
            });
            leader = found.await.unwrap();
            leader.is_some()
        })
        .await;
        leader.unwrap()
    }
}
