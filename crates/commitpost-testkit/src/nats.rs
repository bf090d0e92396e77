//! A NATS server with JetStream.

use std::{collections::BTreeMap, fs};

use async_nats::jetstream::{self, consumer::pull::OrderedConfig, stream};
use futures_util::StreamExt;
use tempfile::TempDir;

use crate::{PATIENCE, Process, command, free_port, temp_dir};

pub struct Nats {
    process: Option<Process>,
    dir: TempDir,
    port: u16,
}

/// A message as a stream stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NatsMessage {
    pub subject: String,
    pub headers: BTreeMap<String, String>,
    pub payload: Vec<u8>,
}

impl Nats {
    pub async fn new() -> Self {
        Self::with("").await
    }

    /// With a config file, such as `"max_payload: 4096"`.
    pub async fn with(config: &str) -> Self {
        let mut server = Self {
            process: None,
            dir: temp_dir(),
            port: free_port(),
        };
        let config = format!("port: {}\n{config}\n", server.port);
        fs::write(server.dir.path().join("nats.conf"), config).unwrap();
        server.start().await;
        server
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// Starts it on the same port and data.
    pub async fn start(&mut self) {
        assert!(self.process.is_none(), "NATS is already up");
        let mut nats = command("nats-server");
        nats.args(["-a", "127.0.0.1", "-js", "-sd", ".", "-c", "nats.conf"]);
        let mut process = Process::spawn(nats.current_dir(&self.dir));
        process.until_logged("Server is ready").await;
        self.process = Some(process);
    }

    pub fn kill(&mut self) {
        self.process().kill();
        self.process = None;
    }

    pub fn freeze(&mut self) {
        self.process().freeze();
    }

    pub fn thaw(&mut self) {
        self.process().thaw();
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("NATS is down")
    }

    /// A new connection.
    pub async fn jetstream(&self) -> jetstream::Context {
        let mut context = jetstream::new(async_nats::connect(self.url()).await.unwrap());
        context.set_timeout(PATIENCE);
        context
    }

    /// A stream on disk with the server's default settings.
    pub async fn create_stream(&self, name: &str, subjects: &[&str]) {
        let config = stream::Config {
            name: name.to_owned(),
            subjects: subjects.iter().map(ToString::to_string).collect(),
            ..Default::default()
        };
        self.jetstream().await.create_stream(config).await.unwrap();
    }

    /// All that a stream holds now, in order.
    pub async fn messages(&self, stream: &str) -> Vec<NatsMessage> {
        let stream = self.jetstream().await.get_stream(stream).await.unwrap();
        let count = stream.cached_info().state.messages as usize;
        let consumer = stream.create_consumer(OrderedConfig::default()).await;
        let messages = consumer.unwrap().messages().await.unwrap();
        let read = messages.take(count).map(|message| {
            let message = message.unwrap();
            let headers = message.headers.iter().flat_map(|headers| headers.iter());
            NatsMessage {
                subject: message.subject.to_string(),
                headers: headers
                    .map(|(name, values)| (name.to_string(), values[0].to_string()))
                    .collect(),
                payload: message.payload.to_vec(),
            }
        });
        let all = tokio::time::timeout(PATIENCE, read.collect()).await;
        all.expect("the stream gave fewer messages than it counted")
    }
}
