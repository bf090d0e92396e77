//! Publishes persistent, mandatory messages, and waits for each to be confirmed.
//!
//! RabbitMQ confirms a message that reached no queue, after returning it. The client pins a
//! return on whichever confirmation comes next, which may be another message's. So a batch has a
//! channel to itself, returns are matched by routing key and message id, and no message counts as
//! stored until the batch's every confirmation has been looked at.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use commitpost_core::{Encoded, Event, Fault, Format, Message, Outcome, Settings};
use commitpost_formats::{Binding, Encoder};
use futures_util::future::{join_all, try_join_all};
use lapin::{
    BasicProperties, Channel, Confirmation, ExchangeKind,
    options::{BasicPublishOptions, ExchangeDeclareOptions},
    protocol::AMQPSoftError,
    types::{AMQPValue, FieldTable, ShortString, is_sendable_short_string},
};

use super::{
    QUEUE, ROUTING_KEY,
    alarm::Alarm,
    connection::{Connection, ask, ask_unless, failed, no_queue, refused},
};
use crate::link::locked;

const PERSISTENT: u8 = 2;
/// Room in the header frame for all but our headers.
const FRAME_RESERVE: usize = 1024;

/// What may come before an attribute's name. A source reads each of them.
const PREFIXES: [&str; 4] = ["cloudEvents_", "cloudEvents:", "ce-", "ce_"];

fn short_string(text: &str) -> Option<ShortString> {
    is_sendable_short_string(text).then(|| text.into())
}

pub struct Publisher {
    pub exchange: ShortString,
    pub encoder: Encoder,
    pub create: bool,
    header_prefix: Option<&'static str>,
}

pub struct PublishSession {
    connection: Connection,
    pub alarm: Alarm,
    idle: Mutex<Vec<Channel>>,
    /// The server tells its limit only by closing the channel of a message above it.
    max_body: AtomicUsize,
    /// A refused message closes its channel, and those before it are stored but not confirmed. So
    /// routing keys are tried out first: for the first batch, and always after a refusal.
    has_tried_keys: AtomicBool,
    was_refused: AtomicBool,
}

/// A message with the number of its event in the batch.
struct Outgoing<'a> {
    index: usize,
    message: &'a Message<'static>,
    properties: BasicProperties,
}

impl PublishSession {
    pub fn is_open(&self) -> bool {
        self.connection.0.status().connected()
    }

    async fn channel(&self) -> Result<Channel, Fault> {
        let idle = locked(&self.idle).pop();
        if let Some(channel) = idle.filter(|channel| channel.status().connected()) {
            return Ok(channel);
        }
        let channel = self.connection.channel().await?;
        ask(channel.confirm_select(Default::default())).await?;
        Ok(channel)
    }

    /// Builds a message's AMQP properties. The error is the reason to reject the event.
    fn properties(
        &self,
        event: &Event,
        message: &Message,
        prefix: Option<&str>,
    ) -> Result<BasicProperties, String> {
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
            let renamed = prefix.zip(name.strip_prefix(PREFIXES[0]));
            let renamed = renamed.map(|(prefix, attribute)| [prefix, attribute].concat());
            let name = renamed.as_deref().unwrap_or(name);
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
        if let Some(content_type) = &message.content_type {
            properties = properties.with_content_type(short("content type", content_type)?);
        }
        Ok(properties)
    }

    /// Learns the limit from "message size 5000 is larger than configured max size 4096".
    fn learn_limit(&self, error: &lapin::Error) -> bool {
        let words = refused(error)
            .map(|refusal| refusal.words)
            .unwrap_or_default();
        let limit = words
            .split_once("max size ")
            .and_then(|(_, n)| n.trim().parse().ok());
        limit
            .inspect(|&limit| self.max_body.store(limit, Relaxed))
            .is_some()
    }
}

impl Publisher {
    pub fn new(settings: &mut Settings) -> Result<Self, Fault> {
        let exchange = short_string(&settings.text("exchange")?.unwrap_or_default());
        let exchange =
            exchange.ok_or_else(|| Fault::fatal("`exchange` is over 255 bytes or has a NUL"))?;
        let naming = if exchange.is_empty() {
            QUEUE
        } else {
            ROUTING_KEY
        };
        let encoder = Encoder::new(settings, Binding::Amqp, naming)?;
        let header_prefix = settings.choice("header_prefix", &PREFIXES.map(|p| (p, p)))?;
        if header_prefix.is_some() && !encoder.is_reversible() {
            return Err(Fault::fatal(
                r#"`header_prefix` is for format = "cloudevents". Remove it"#,
            ));
        }
        Ok(Self {
            create: settings.flag("create")?.unwrap_or(false),
            exchange,
            encoder,
            header_prefix,
        })
    }

    pub async fn start(&self, connection: Connection) -> Result<PublishSession, Fault> {
        if !self.exchange.is_empty() && !self.declare_exchange(&connection, true).await? {
            if !self.create {
                return Err(Fault::Outage(self.no_exchange()));
            }
            self.declare_exchange(&connection, false).await?;
        }
        Ok(PublishSession {
            alarm: Alarm::new(&connection),
            has_tried_keys: false.into(),
            was_refused: false.into(),
            connection,
            idle: Mutex::default(),
            max_body: usize::MAX.into(),
        })
    }

    /// Looks up or declares the exchange, and returns whether it exists afterwards.
    pub async fn declare_exchange(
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

    pub fn no_exchange(&self) -> String {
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

    /// Takes the events that the user may not publish out of the batch, and answers them.
    async fn withhold_refused(
        &self,
        session: &PublishSession,
        batch: &mut Vec<Outgoing<'_>>,
        outcomes: &mut [Outcome],
    ) -> Result<(), Fault> {
        if session.has_tried_keys.load(Relaxed) && !session.was_refused.load(Relaxed) {
            return Ok(());
        }
        let (connection, exchange) = (&session.connection, self.exchange.as_str());
        let keys = BTreeSet::from_iter(batch.iter().map(|sent| sent.message.topic.as_str()));
        let keys = Vec::from_iter(keys);
        let Some(refusal) = connection.try_publishing(exchange, &keys).await? else {
            session.has_tried_keys.store(true, Relaxed);
            return Ok(());
        };
        session.was_refused.store(true, Relaxed);
        let mut refusals = HashMap::new();
        if refusal.words.contains("access to topic") {
            for keys in keys.chunks(16) {
                let tries = keys
                    .chunks(1)
                    .map(|key| connection.try_publishing(exchange, key));
                for (&key, refusal) in keys.iter().zip(try_join_all(tries).await?) {
                    refusals.extend(refusal.map(|refusal| (key, refusal.fault())));
                }
            }
        } else {
            let fault = refusal.fault();
            refusals.extend(keys.iter().map(|&key| (key, fault.clone())));
        }
        for sent in &*batch {
            if let Some(fault) = refusals.get(sent.message.topic.as_str()) {
                outcomes[sent.index] = Outcome::unavailable(fault);
            }
        }
        batch.retain(|sent| outcomes[sent.index] == Outcome::NotTried);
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
        // `join_all` starts the futures in order, which keeps an event's several messages in order.
        join_all(confirmations).await
    }

    /// Answers the events that are not tried yet. When `mend` is set, it may leave some for
    /// another round, having made their queues or learnt the size limit.
    async fn round(
        &self,
        session: &PublishSession,
        events: &[Encoded<'static>],
        outcomes: &mut [Outcome],
        mend: bool,
    ) -> Result<(), Fault> {
        let channel = session.channel().await?;
        let mut batch = Vec::new();
        for (index, Encoded { event, messages }) in events.iter().enumerate() {
            if outcomes[index] != Outcome::NotTried {
                continue;
            }
            let outgoing = |message| {
                let properties = session.properties(event, message, self.header_prefix)?;
                Ok(Outgoing {
                    index,
                    message,
                    properties,
                })
            };
            match messages
                .iter()
                .map(outgoing)
                .collect::<Result<Vec<_>, String>>()
            {
                Ok(messages) if messages.is_empty() => outcomes[index] = Outcome::Durable,
                Ok(messages) => batch.extend(messages),
                Err(reason) => outcomes[index] = Outcome::Rejected(reason),
            }
        }
        self.withhold_refused(session, &mut batch, outcomes).await?;
        let answers = self.publish(&channel, &batch).await;
        for sent in &batch {
            outcomes[sent.index] = Outcome::Durable;
        }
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
        // When a confirmation is lost, the notice that a message was returned as unroutable may be
        // lost with it.
        let errors = || answers.iter().filter_map(|answer| answer.as_ref().err());
        if errors()
            .filter_map(refused)
            .any(|r| r.kind == AMQPSoftError::ACCESSREFUSED)
        {
            session.was_refused.store(true, Relaxed);
        }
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
        // On RabbitMQ 3.10, a channel that first used a quorum queue while its leader was down goes
        // on refusing messages for it.
        if !answers
            .iter()
            .any(|a| matches!(a, Ok(Confirmation::Nack(_))))
        {
            locked(&session.idle).push(channel);
        }
        for key in missing {
            // One route that cannot be made must not keep the others from being made.
            if let Err(fault) = self.make_route(&session.connection, key).await {
                for sent in batch.iter().filter(|sent| sent.message.topic == key) {
                    outcomes[sent.index] = Outcome::unavailable(&fault);
                }
            }
        }
        Ok(())
    }

    /// Answers each event that is not tried yet. After an error, the session is of no more use.
    pub async fn deliver(
        &self,
        session: &PublishSession,
        events: &[Encoded<'static>],
        outcomes: &mut [Outcome],
    ) -> Result<(), Fault> {
        for mend in [true, true, false] {
            if outcomes.contains(&Outcome::NotTried) {
                self.round(session, events, outcomes, mend).await?;
            }
        }
        Ok(())
    }
}
