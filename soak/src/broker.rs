//! What lies between the relays and the consumers.

use commitpost_testkit::{Kafka, Nats, Process, Proxy, RabbitMq, Redis};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum BrokerKind {
    File,
    Nats,
    Kafka,
    Rabbitmq,
    Redis,
}

pub enum Broker {
    File,
    Nats(Nats, Proxy),
    Kafka(Kafka),
    Rabbitmq(Box<RabbitMq>, Proxy),
    Redis(Redis, Proxy),
}

impl Broker {
    pub async fn new(kind: BrokerKind) -> Self {
        match kind {
            BrokerKind::File => Self::File,
            BrokerKind::Nats => {
                let nats = Nats::new().await;
                nats.create_stream("events", &["events"]).await;
                let proxy = Proxy::new(nats.port()).await;
                Self::Nats(nats, proxy)
            }
            BrokerKind::Kafka => {
                let kafka = Kafka::new().await;
                kafka.create_topic("events", 6, &[]).await;
                Self::Kafka(kafka)
            }
            BrokerKind::Rabbitmq => {
                let rabbit = RabbitMq::new().await;
                rabbit.declare("events", "quorum", &[]).await;
                rabbit.until_registered("events").await;
                let proxy = Proxy::new(rabbit.port()).await;
                Self::Rabbitmq(Box::new(rabbit), proxy)
            }
            BrokerKind::Redis => {
                let redis = Redis::new().await;
                let proxy = Proxy::new(redis.port()).await;
                Self::Redis(redis, proxy)
            }
        }
    }

    /// The config lines of a sink, and of a source.
    pub fn config(&self) -> (String, String) {
        let scheme = match self {
            Self::File => {
                return (
                    "url = 'file://queue.jsonl'".into(),
                    "url = 'file://queue.jsonl'".into(),
                );
            }
            Self::Nats(..) => "nats://",
            Self::Kafka(_) => "kafka://",
            Self::Rabbitmq(..) => "amqp://guest:guest@",
            Self::Redis(..) => "redis://",
        };
        let url = format!("url = '{scheme}127.0.0.1:{}'", self.proxy().unwrap().port());
        (
            format!("{url}\ntopic = 'events'"),
            format!("{url}\ntopics = ['events']"),
        )
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        match self {
            Self::File => None,
            Self::Kafka(kafka) => Some(kafka.proxy()),
            Self::Nats(_, proxy) | Self::Rabbitmq(_, proxy) | Self::Redis(_, proxy) => Some(proxy),
        }
    }

    pub fn process(&mut self) -> &mut Process {
        match self {
            Self::File => unreachable!("a file has no server"),
            Self::Nats(server, _) => server.process(),
            Self::Kafka(server) => server.process(),
            Self::Rabbitmq(server, _) => server.process(),
            Self::Redis(server, _) => server.process(),
        }
    }

    pub async fn kill_and_start(&mut self) {
        match self {
            Self::File => {}
            Self::Nats(server, _) => {
                server.kill();
                server.start().await;
            }
            Self::Kafka(server) => {
                server.kill();
                server.start().await;
            }
            Self::Rabbitmq(server, _) => {
                server.kill();
                server.start().await;
            }
            Self::Redis(server, _) => {
                server.kill();
                server.start().await;
            }
        }
    }
}
