//! The RabbitMQ sink: persistent, mandatory messages, each confirmed.
//!
//! RabbitMQ confirms a message that reached no queue, after returning it. The client pins a
//! return on whichever confirmation comes next, which may be another message's. So a batch has a
//! channel to itself, returns are matched by routing key and message id, and no message counts as
//! stored until the batch's every confirmation has been looked at.

use std::{
    collections::{BTreeSet, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use commitpost_core::{
    Context, Endpoint, Event, Fault, Finding, Limits, Order, Outcome, Report, Settings, Sink,
};
use futures_util::future::join_all;
use lapin::{
    BasicProperties, Channel, Confirmation, ExchangeKind,
    options::{BasicPublishOptions, ExchangeDeclareOptions},
    protocol::AMQPSoftError,
    types::{AMQPValue, FieldTable, ShortString, is_sendable_short_string},
};

use super::{
    QUEUE, ROUTING_KEY,
    connection::{Connection, Server, ask, ask_unless, failed, no_queue, refusal},
};
use crate::{
    binding::Binding,
    format::{Encoder, Message},
    link::{Link, locked},
};

const PERSISTENT: u8 = 2;
/// Room in the header frame for all but our headers.
const FRAME_RESERVE: usize = 1024;

pub fn sink(url: &Endpoint, settings: &mut Settings, _: &Context) -> Result<Arc<dyn Sink>, Fault> {
    let exchange = short_string(&settings.text("exchange")?.unwrap_or_default());
    let exchange =
        exchange.ok_or_else(|| Fault::fatal("`exchange` is over 255 bytes or has a NUL"))?;
    let naming = if exchange.is_empty() {
        QUEUE
    } else {
        ROUTING_KEY
    };
    Ok(Arc::new(RabbitSink {
        server: Server::new(url, settings, 10)?,
        encoder: Encoder::new(settings, Binding::Amqp, naming)?,
        create: settings.flag("create")?.unwrap_or(false),
        link: Link::default(),
        exchange,
    }))
}

fn short_string(text: &str) -> Option<ShortString> {
    is_sendable_short_string(text).then(|| text.into())
}

struct RabbitSink {
    server: Server,
    exchange: ShortString,
    encoder: Encoder,
    create: bool,
    link: Link<Session>,
}

struct Session {
    connection: Connection,
    idle: Mutex<Vec<Channel>>,
    /// The server tells its limit only by closing the channel of a message above it.
    max_body: AtomicUsize,
}

/// A message with the number of its event in the batch.
struct Outgoing<'a> {
    index: usize,
    message: Message<'a>,
    properties: BasicProperties,
}

impl Session {
    async fn channel(&self) -> Result<Channel, Fault> {
        let idle = locked(&self.idle).pop();
        if let Some(channel) = idle.filter(|channel| channel.status().connected()) {
            return Ok(channel);
        }
        let channel = self.connection.channel().await?;
        ask(channel.confirm_select(Default::default())).await?;
        Ok(channel)
    }

    /// The error is the reason to reject the event.
    fn properties(&self, event: &Event, message: &Message) -> Result<BasicProperties, String> {
        let (size, most) = (message.bytes().len(), self.max_body.load(Relaxed));
        if size > most {
            return Err(format!(
                "it has {size} bytes, and RabbitMQ takes {most}. Raise max_message_size on the server"
            ));
        }
        let short = |what: &str, text: &str| {
            short_string(text).ok_or_else(|| format!("its {what} is over 255 bytes or has a NUL"))
        };
        let (mut headers, mut bytes) = (FieldTable::default(), FRAME_RESERVE);
        for (name, value) in message.present_headers() {
            bytes += name.len() + value.len() + 6;
            headers.insert(
                short("header name", name)?,
                AMQPValue::LongString(value.into()),
            );
        }
        let frame = self.connection.0.configuration().frame_max() as usize;
        if bytes > frame {
            return Err(format!(
                "its attributes do not fit in RabbitMQ's frame_max of {frame} bytes"
            ));
        }
        let id = &event.id[..event.id.floor_char_boundary(255)];
        let mut properties = BasicProperties::default()
            .with_delivery_mode(PERSISTENT)
            .with_message_id(id.replace('\0', " ").into())
            .with_headers(headers);
        if let Some(content_type) = message.content_type {
            properties = properties.with_content_type(short("content type", content_type)?);
        }
        Ok(properties)
    }

    /// Learns the limit from "message size 5000 is larger than configured max size 4096".
    fn learn_limit(&self, error: &lapin::Error) -> bool {
        let words = refusal(error, AMQPSoftError::PRECONDITIONFAILED).unwrap_or_default();
        let limit = words
            .split_once("max size ")
            .and_then(|(_, n)| n.trim().parse().ok());
        limit
            .inspect(|&limit| self.max_body.store(limit, Relaxed))
            .is_some()
    }
}

impl RabbitSink {
    async fn connect(&self) -> Result<Session, Fault> {
        let connection = self.server.connect().await?;
        if !self.exchange.is_empty() && !self.declare_exchange(&connection, true).await? {
            if !self.create {
                return Err(Fault::Outage(self.no_exchange()));
            }
            self.declare_exchange(&connection, false).await?;
        }
        Ok(Session {
            connection,
            idle: Mutex::default(),
            max_body: usize::MAX.into(),
        })
    }

    /// Whether the exchange exists afterwards.
    async fn declare_exchange(
        &self,
        connection: &Connection,
        passive: bool,
    ) -> Result<bool, Fault> {
        let channel = connection.channel().await?;
        let options = ExchangeDeclareOptions {
            passive,
            durable: true,
            ..Default::default()
        };
        let (name, kind) = (self.exchange.clone(), ExchangeKind::Topic);
        let declare = channel.exchange_declare(name, kind, options, FieldTable::default());
        Ok(ask_unless(AMQPSoftError::NOTFOUND, declare)
            .await?
            .is_some())
    }

    fn no_exchange(&self) -> String {
        let name = &self.exchange;
        format!("RabbitMQ has no exchange {name}. Declare a durable one, or set create = true")
    }

    fn unroutable(&self, key: &str) -> String {
        match self.exchange.as_str() {
            "" => no_queue(key),
            exchange => format!(
                "no queue is bound to the exchange {exchange} for {key}. Bind a durable one, or set \
                 create = true"
            ),
        }
    }

    async fn make_route(&self, connection: &Connection, key: &str) -> Result<(), Fault> {
        connection.ensure_queue(key).await?;
        if !self.exchange.is_empty() {
            let (channel, exchange) = (connection.channel().await?, self.exchange.clone());
            let bind = channel.queue_bind(
                key.into(),
                exchange,
                key.into(),
                Default::default(),
                Default::default(),
            );
            ask(bind).await?;
        }
        Ok(())
    }

    /// Each message's confirmation. After an error on the channel there are no more.
    async fn publish(
        &self,
        channel: &Channel,
        batch: &[Outgoing<'_>],
    ) -> Vec<lapin::Result<Confirmation>> {
        let options = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        let mut confirmations = Vec::new();
        for Outgoing {
            message,
            properties,
            ..
        } in batch
        {
            let (exchange, key) = (self.exchange.clone(), message.topic.as_str().into());
            let sent =
                channel.basic_publish(exchange, key, options, message.bytes(), properties.clone());
            confirmations.push(async { sent.await?.await });
        }
        // It starts them in order, which an event's several messages must keep.
        join_all(confirmations).await
    }

    /// Answers the events that are not tried yet. When `mend` is set, it may leave some for
    /// another round, having made their queues or learnt the size limit.
    async fn round(
        &self,
        session: &Session,
        events: &[Arc<Event>],
        outcomes: &mut [Outcome],
        mend: bool,
    ) -> Result<(), Fault> {
        let channel = session.channel().await?;
        let mut batch = Vec::new();
        for (index, event) in events.iter().enumerate() {
            if outcomes[index] != Outcome::NotTried {
                continue;
            }
            let outgoing = |message| {
                let properties = session.properties(event, &message)?;
                Ok(Outgoing {
                    index,
                    message,
                    properties,
                })
            };
            let messages = self.encoder.messages(event);
            match messages
                .and_then(|all| all.into_iter().map(outgoing).collect::<Result<Vec<_>, _>>())
            {
                Ok(messages) => {
                    batch.extend(messages);
                    outcomes[index] = Outcome::Durable;
                }
                Err(reason) => outcomes[index] = Outcome::Rejected(reason),
            }
        }
        let answers = self.publish(&channel, &batch).await;
        let returns = answers.iter().filter_map(|answer| match answer {
            Ok(Confirmation::Ack(back) | Confirmation::Nack(back)) => back.as_ref(),
            Ok(Confirmation::NotRequested) | Err(_) => None,
        });
        let returned: HashSet<_> = returns
            .map(|back| {
                (
                    back.routing_key.as_str(),
                    back.properties.message_id().clone(),
                )
            })
            .collect();
        // A return may be lost with the confirmation that it was to be pinned on.
        let errors = || answers.iter().filter_map(|answer| answer.as_ref().err());
        let broken =
            errors().next().map(
                |first| match mend && errors().any(|e| session.learn_limit(e)) {
                    true => Outcome::NotTried,
                    false => Outcome::unavailable(failed(first.clone())),
                },
            );
        let mut missing = BTreeSet::new();
        for (sent, answer) in batch.iter().zip(&answers) {
            let key = sent.message.topic.as_str();
            outcomes[sent.index] = if let Some(outcome) = &broken {
                outcome.clone()
            } else if returned.contains(&(key, sent.properties.message_id().clone())) {
                if mend && self.create {
                    missing.insert(key);
                    Outcome::NotTried
                } else {
                    Outcome::unavailable(self.unroutable(key))
                }
            } else if !answer.as_ref().is_ok_and(Confirmation::is_ack) {
                Outcome::unavailable(format!(
                    "a queue for {key} refused the message. It may be full, or lack a quorum"
                ))
            } else {
                continue;
            };
        }
        locked(&session.idle).push(channel);
        for key in missing {
            self.make_route(&session.connection, key).await?;
        }
        Ok(())
    }

    async fn deliver(&self, events: &[Arc<Event>], outcomes: &mut [Outcome]) -> Result<(), Fault> {
        let mut session = self.link.get(|| self.connect()).await?;
        if !session.connection.0.status().connected() {
            self.link.discard(&session);
            session = self.link.get(|| self.connect()).await?;
        }
        for mend in [true, true, false] {
            if outcomes.contains(&Outcome::NotTried) {
                let round = self.round(&session, events, outcomes, mend).await;
                round.inspect_err(|_| self.link.discard(&session))?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for RabbitSink {
    fn limits(&self) -> Limits {
        Limits {
            order: Order::OnePerKey,
            batch: 256,
            concurrency: 4,
            deadline: Some(Duration::from_secs(15)),
        }
    }

    async fn send(&self, events: &[Arc<Event>]) -> Vec<Outcome> {
        let mut outcomes = vec![Outcome::NotTried; events.len()];
        if let Err(fault) = self.deliver(events, &mut outcomes).await {
            let open = outcomes.iter_mut().filter(|o| **o == Outcome::NotTried);
            open.for_each(|outcome| *outcome = Outcome::unavailable(&fault));
        }
        outcomes
    }

    fn reset(&self) {
        self.link.reset();
    }

    async fn inspect(&self) -> Vec<Finding> {
        let look = async {
            let connection = self.server.connect().await?;
            let mut findings = vec![Finding::ok(
                "RabbitMQ confirms each persistent message. That means disk only in a durable or \
                 quorum queue: check with `rabbitmqctl list_queues name type durable`",
            )];
            if !self.exchange.is_empty() {
                let missing = !self.create && !self.declare_exchange(&connection, true).await?;
                findings.extend(missing.then(|| Finding::fail(self.no_exchange())));
            } else if let Some(name) = self.encoder.topic.fixed() {
                findings.push(connection.inspect_queue(name, self.create).await?);
            }
            Ok(findings)
        };
        look.await
            .unwrap_or_else(|fault: Fault| vec![Finding::fail(fault)])
    }

    async fn report(&self) -> Result<Report, Fault> {
        let connection = self.server.connect().await?;
        let mut report = Report::default();
        if let Some(name) = self
            .encoder
            .topic
            .fixed()
            .filter(|_| self.exchange.is_empty())
        {
            match connection.queue(name).await? {
                Some(queue) => report.fact("ready_messages", queue.message_count()),
                None => report
                    .problems
                    .extend((!self.create).then(|| no_queue(name))),
            }
        }
        Ok(report)
    }
}
