//! Learns a user's rights and a queue's settings, which AMQP has no call for.
//!
//! Each probe is a request that changes nothing, and the way in which it is refused is the answer.
//! RabbitMQ checks rights first, by name alone, whether or not there is such a queue or exchange.

use std::collections::BTreeMap;

use commitpost_core::{Fault, Finding};
use futures_util::future::{join, join_all};
use lapin::{
    ErrorKind,
    options::QueueDeclareOptions,
    protocol::AMQPSoftError::{ACCESSREFUSED, PRECONDITIONFAILED},
    types::{AMQPValue, FieldTable},
};

use super::connection::{ChannelError, Connection, answer, ask, table};

#[derive(Clone, Copy)]
pub enum Permission {
    Configure,
    Write,
    Read,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueueType {
    Classic,
    Quorum,
    Stream,
    Unknown,
}

/// How a queue was declared. What a policy adds cannot be seen.
pub struct Declared {
    durable: bool,
    pub auto_delete: bool,
    arguments: BTreeMap<String, String>,
}

impl Declared {
    pub fn has(&self, argument: &str) -> bool {
        self.arguments.contains_key(argument)
    }

    /// A warning for each way in which the queue may lose a message that it has confirmed.
    pub fn risks(&self, queue: &str) -> Vec<Finding> {
        let overflow = self.arguments.get("x-overflow");
        let drops_head = (self.has("x-max-length") || self.has("x-max-length-bytes"))
            && overflow.is_none_or(|overflow| overflow == "drop-head");
        let risks = [
            (!self.durable, "is not durable, so a restart empties it"),
            (self.auto_delete, "is deleted when its last consumer leaves"),
            (self.has("x-expires"), "is deleted when unused (x-expires)"),
            (
                self.has("x-message-ttl"),
                "lets messages expire (x-message-ttl)",
            ),
            (drops_head, "drops its oldest messages when it is full"),
        ];
        let warn = |(_, risk)| {
            Finding::warn(format!(
                "the queue {queue} {risk}, and nothing will notice the loss. Use a plain durable \
                 or quorum queue"
            ))
        };
        risks.into_iter().filter(|risk| risk.0).map(warn).collect()
    }
}

impl Connection {
    /// Why the user lacks the right on a name, if it does.
    pub async fn lacks(&self, right: Permission, name: &str) -> Result<Option<Fault>, Fault> {
        let refusal = match right {
            Permission::Configure => {
                let invalid = table([("x-expires", AMQPValue::LongInt(-1))]);
                let options = QueueDeclareOptions::durable();
                let channel = self.channel().await?;
                let declare = channel.queue_declare(name.into(), options, invalid);
                answer(declare).await?.err()
            }
            Permission::Write => self.try_publishing(name, &[name]).await?,
            Permission::Read => self.try_consuming(name).await?,
        };
        // Other things are refused with the same code, such as a routing key.
        let is_lack = |refusal: &ChannelError| {
            let about = |kind| refusal.words.contains(&format!(" access to {kind} '"));
            refusal.kind == ACCESSREFUSED && (about("queue") || about("exchange"))
        };
        // RabbitMQ 3 does not say which right it misses.
        let access = match right {
            Permission::Configure => "no configure access",
            Permission::Write => "no write access",
            Permission::Read => "no read access",
        };
        let lack = refusal.filter(is_lack);
        Ok(lack.map(|refusal| refusal.fault().about(access)))
    }

    /// Publishes with each routing key in a transaction, which it rolls back. During an alarm it
    /// blocks the connection, as any message would.
    pub async fn try_publishing(
        &self,
        exchange: &str,
        keys: &[&str],
    ) -> Result<Option<ChannelError>, Fault> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let channel = self.channel().await?;
            ask(channel.tx_select()).await?;
            let publish = |&key: &&str| {
                let (options, properties) = Default::default();
                channel.basic_publish(exchange.into(), key.into(), options, b"-", properties)
            };
            let sent = join(join_all(keys.iter().map(publish)), channel.tx_rollback());
            let answered = answer(async {
                match sent.await.1 {
                    // The channel closed before the rollback was sent, and the cause is lost.
                    Err(error)
                        if attempts < 5
                            && matches!(error.kind(), ErrorKind::InvalidChannelState(..)) =>
                    {
                        Ok(false)
                    }
                    rolled_back => rolled_back.map(|()| true),
                }
            });
            match answered.await? {
                Ok(false) => {}
                answered => return Ok(answered.err()),
            }
        }
    }

    /// Subscribes from an offset, which only a stream takes, without the limit that a stream needs.
    async fn try_consuming(&self, queue: &str) -> Result<Option<ChannelError>, Fault> {
        let channel = self.channel().await?;
        ask(channel.basic_qos(0, Default::default())).await?;
        let offset = table([("x-stream-offset", AMQPValue::LongString("next".into()))]);
        let consume = channel.basic_consume(queue.into(), "".into(), Default::default(), offset);
        Ok(answer(consume).await?.err())
    }

    /// Finds the queue's type. Fails if the user may not read the queue.
    pub async fn kind(&self, queue: &str) -> Result<QueueType, Fault> {
        Ok(match self.try_consuming(queue).await? {
            Some(refusal) if refusal.kind != PRECONDITIONFAILED => return Err(refusal.fault()),
            Some(ChannelError { words, .. }) if words.ends_with("rabbit_classic_queue") => {
                QueueType::Classic
            }
            Some(ChannelError { words, .. }) if words.ends_with("rabbit_quorum_queue") => {
                QueueType::Quorum
            }
            Some(ChannelError { words, .. }) if words.contains("prefetch count is not set") => {
                QueueType::Stream
            }
            Some(_) | None => QueueType::Unknown,
        })
    }

    /// Declares a queue that exists again, with one more of its settings after each refusal, until
    /// they all match. Nothing if the user may not configure it.
    pub async fn declared(&self, queue: &str) -> Result<Option<Declared>, Fault> {
        let (mut options, mut table) = (QueueDeclareOptions::durable(), FieldTable::default());
        let mut arguments = BTreeMap::new();
        for _ in 0..32 {
            let channel = self.channel().await?;
            let declare = channel.queue_declare(queue.into(), options, table.clone());
            let Err(refusal) = answer(declare).await? else {
                return Ok(Some(Declared {
                    durable: options.durable,
                    auto_delete: options.auto_delete,
                    arguments,
                }));
            };
            match difference(&refusal.words) {
                Some(("durable", value, _)) => options.durable = value == "true",
                Some(("auto_delete", value, _)) => options.auto_delete = value == "true",
                Some((name, value, typed)) if !arguments.contains_key(name) => {
                    arguments.insert(name.to_owned(), value.to_owned());
                    table.insert(name.into(), typed);
                }
                Some(_) | None => break,
            }
        }
        Ok(None)
    }
}

/// The setting and its value in "inequivalent arg 'NAME' for ... but current is 'VALUE'", where the
/// end may also be "the value 'VALUE' of type 'TYPE'".
fn difference(words: &str) -> Option<(&str, &str, AMQPValue)> {
    let name = words
        .split_once("inequivalent arg '")?
        .1
        .split_once('\'')?
        .0;
    let current = words
        .rsplit_once(" but current is ")?
        .1
        .strip_suffix('\'')?;
    let current = current.split_once('\'')?.1;
    let (value, kind) = current.rsplit_once("' of type '").unwrap_or((current, ""));
    let typed = match (kind, value.parse()) {
        ("bool", _) => AMQPValue::Boolean(value == "true"),
        ("longstr", _) | (_, Err(_)) => AMQPValue::LongString(value.into()),
        (_, Ok(number)) => AMQPValue::LongLongInt(number),
    };
    Some((name, value, typed))
}
