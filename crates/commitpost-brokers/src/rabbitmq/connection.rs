//! Connecting to RabbitMQ, and looking up or making its queues.

use commitpost_core::{Endpoint, Fault, Finding, Settings, describe};
use lapin::{
    Channel, ConnectionProperties, ErrorKind, Queue,
    options::QueueDeclareOptions,
    protocol::{AMQPErrorKind, AMQPSoftError},
    tcp::{OwnedIdentity, OwnedTLSConfig},
    types::{AMQPValue, FieldTable},
    uri::AMQPUri,
};

use crate::{
    link::{STEP, step},
    tls::Tls,
};

#[derive(Clone)]
pub struct Server {
    url: Endpoint,
    uri: AMQPUri,
    tls: Tls,
}

pub struct Connection(pub lapin::Connection);

impl Server {
    /// `heartbeat` is in seconds, and applies unless the URL has one.
    pub fn new(url: &Endpoint, settings: &mut Settings, heartbeat: u16) -> Result<Self, Fault> {
        let mut uri: AMQPUri = url.expose().parse().map_err(|_| {
            Fault::fatal(format!(
                "write the URL {url} as amqp://user:password@host:5672/vhost, with %2F for the \
                 vhost named /. Queues go in `topic` or `topics`"
            ))
        })?;
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        uri.query.heartbeat.get_or_insert(heartbeat);
        uri.query
            .connection_timeout
            .get_or_insert(STEP.as_millis() as u64);
        Ok(Self {
            url: url.clone(),
            tls: Tls::for_scheme(settings, url.scheme(), "amqps")?,
            uri,
        })
    }

    pub async fn connect(&self) -> Result<Connection, Fault> {
        let pem = self.tls.load()?;
        let tls = OwnedTLSConfig {
            identity: pem
                .identity
                .map(|(pem, key)| OwnedIdentity::PKCS8 { pem, key }),
            cert_chain: pem.ca.map(|ca| String::from_utf8_lossy(&ca).into_owned()),
        };
        let connecting = async {
            let properties =
                ConnectionProperties::default().with_connection_name("commitpost".into());
            let runtime = lapin::runtime::default_runtime()?;
            lapin::Connection::connect_uri_with_config(self.uri.clone(), properties, tls, runtime)
                .await
        };
        let advised = |error: lapin::Error| {
            let cause = describe(&error);
            let advice = if cause.contains("vhost") {
                "Check the vhost in the URL, and that the user has permissions on it"
            } else if refusal(&error, AMQPSoftError::ACCESSREFUSED).is_some() {
                "Check the user and password in the URL"
            } else if cause.contains("certificate") {
                "Check `ca_file` and the host"
            } else {
                "Check the URL and that RabbitMQ is running"
            };
            Fault::outage(format!("{cause}. {advice}"))
        };
        let connected = step(async { connecting.await.map(Connection).map_err(advised) }).await;
        connected.map_err(|fault| fault.about(format!("cannot connect to {}", self.url)))
    }
}

pub fn failed(error: lapin::Error) -> Fault {
    Fault::outage(format!("RabbitMQ: {}", describe(&error)))
}

/// One exchange with the server, under a deadline.
pub async fn ask<T>(request: impl Future<Output = lapin::Result<T>>) -> Result<T, Fault> {
    step(async { request.await.map_err(failed) }).await
}

/// [`ask`], where one kind of refusal is an answer. A refusal closes its channel.
pub async fn ask_unless<T>(
    kind: AMQPSoftError,
    request: impl Future<Output = lapin::Result<T>>,
) -> Result<Option<T>, Fault> {
    ask(async {
        match request.await {
            Err(error) if refusal(&error, kind).is_some() => Ok(None),
            answer => answer.map(Some),
        }
    })
    .await
}

/// The server's words, if the error is a refusal of this kind.
pub fn refusal(error: &lapin::Error, kind: AMQPSoftError) -> Option<&str> {
    let ErrorKind::ProtocolError(error) = error.kind() else {
        return None;
    };
    (*error.kind() == AMQPErrorKind::Soft(kind)).then(|| error.get_message().as_str())
}

pub fn no_queue(name: &str) -> String {
    format!("RabbitMQ has no queue {name}. Declare a durable one, or set create = true")
}

impl Connection {
    pub async fn channel(&self) -> Result<Channel, Fault> {
        ask(self.0.create_channel()).await
    }

    pub async fn queue(&self, name: &str) -> Result<Option<Queue>, Fault> {
        let channel = self.channel().await?;
        let options = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let lookup = channel.queue_declare(name.into(), options, FieldTable::default());
        ask_unless(AMQPSoftError::NOTFOUND, lookup).await
    }

    /// Makes a quorum queue, unless there is a queue of any kind by that name.
    pub async fn ensure_queue(&self, name: &str) -> Result<(), Fault> {
        if self.queue(name).await?.is_some() {
            return Ok(());
        }
        let mut arguments = FieldTable::default();
        arguments.insert(
            "x-queue-type".into(),
            AMQPValue::LongString("quorum".into()),
        );
        // RabbitMQ 4 would drop a message after 20 deliveries. RabbitMQ 3 has no -1 for "never".
        arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
        let options = QueueDeclareOptions {
            durable: true,
            ..Default::default()
        };
        let channel = self.channel().await?;
        ask(channel.queue_declare(name.into(), options, arguments))
            .await
            .map(drop)
    }

    /// AMQP has no way to read a queue's settings, and declaring it to find out could create it.
    pub async fn inspect_queue(&self, name: &str, create: bool) -> Result<Finding, Fault> {
        Ok(match self.queue(name).await? {
            Some(queue) => Finding::ok(format!(
                "the queue {name} has {} messages ready and {} consumer(s)",
                queue.message_count(),
                queue.consumer_count()
            )),
            None if create => {
                Finding::ok(format!("a quorum queue {name} will be made on first use"))
            }
            None => Finding::fail(no_queue(name)),
        })
    }
}
