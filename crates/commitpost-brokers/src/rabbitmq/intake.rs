//! Takes deliveries from the queues as they come, and settles them.
//!
//! Taking runs beside reading and never waits for the engine, so that redelivered messages reach
//! the spool even while a sink is down. The prefetch count bounds what it holds.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use commitpost_core::{Event, Fault, Position, Record, Store};
use futures_util::{StreamExt, future::try_join_all};
use lapin::{
    Channel, Consumer,
    message::Delivery,
    options::{BasicAckOptions, BasicConsumeOptions},
    types::{AMQPValue, FieldTable},
};
use tokio::sync::{mpsc, watch};
use xxhash_rust::xxh3::xxh3_128;

use super::{
    connection::{Connection, ask, failed},
    spool,
};
use crate::{binding::Binding, feed::Batch, link::locked};

/// The most messages in one batch, and so in one stored value.
const CHUNK: usize = 64;
const SPOOL_BYTES: usize = 1 << 20;

enum Receipt {
    Tag(u64),
    /// The name of a stored group, shared by its unsettled events.
    Spooled(Arc<String>),
}

#[derive(Default)]
struct Receipts {
    issued: u64,
    groups: u64,
    open: HashMap<Position, Receipt>,
    tags: Tags,
}

/// The acknowledged delivery tags. It keeps the gaps, which the prefetch count bounds however long
/// one message is stuck.
#[derive(Default)]
struct Tags {
    highest: u64,
    gaps: BTreeSet<u64>,
}

impl Tags {
    /// Returns the tag up to which all are now acknowledged.
    fn add(&mut self, tags: &[u64]) -> u64 {
        for &tag in tags {
            if tag > self.highest {
                self.gaps.extend(self.highest + 1..tag);
                self.highest = tag;
            } else {
                self.gaps.remove(&tag);
            }
        }
        self.gaps.first().map_or(self.highest, |gap| gap - 1)
    }
}

pub struct Intake {
    pub connection: Connection,
    channel: Channel,
    store: Arc<dyn Store>,
    receipts: Mutex<Receipts>,
    acknowledging: tokio::sync::Mutex<()>,
    /// How many records are taken and not yet settled.
    pub unsettled: watch::Sender<usize>,
    consumers: Mutex<Vec<Consumer>>,
}

impl Intake {
    pub async fn new(
        connection: Connection,
        store: Arc<dyn Store>,
        prefetch: u16,
    ) -> Result<Self, Fault> {
        let channel = connection.channel().await?;
        ask(channel.basic_qos(prefetch, Default::default())).await?;
        Ok(Self {
            connection,
            channel,
            store,
            receipts: Mutex::default(),
            acknowledging: Default::default(),
            unsettled: watch::Sender::new(0),
            consumers: Mutex::default(),
        })
    }

    /// Yields the spool, and then each queue: in a drain, as many messages as it has been given.
    pub async fn run(
        &self,
        queues: &[(String, Option<u32>)],
        out: &mpsc::UnboundedSender<Batch>,
    ) -> Result<(), Fault> {
        for (name, events) in spool::list(&*self.store).await? {
            let _ = out.send(Ok(self.issue_spooled(name, events)));
        }
        let _ = self
            .unsettled
            .subscribe()
            .wait_for(|&count| count == 0)
            .await;
        let lanes = queues
            .iter()
            .map(|(queue, limit)| self.consume(queue, *limit, out));
        try_join_all(lanes).await.map(drop)
    }

    async fn consume(
        &self,
        queue: &str,
        mut left: Option<u32>,
        out: &mpsc::UnboundedSender<Batch>,
    ) -> Result<(), Fault> {
        if left == Some(0) {
            return Ok(());
        }
        let options = BasicConsumeOptions {
            exclusive: true,
            ..Default::default()
        };
        let consume =
            self.channel
                .basic_consume(queue.into(), "".into(), options, FieldTable::default());
        let consumer = ask(consume).await?;
        locked(&self.consumers).push(consumer.clone());
        let mut chunks = consumer.ready_chunks(CHUNK);
        // Returned messages come first. Storing a later one would let it overtake in the next term.
        let mut leading = true;
        while left != Some(0) {
            let Ok(chunk) = tokio::time::timeout(Duration::from_secs(1), chunks.next()).await
            else {
                // Messages that a drain counted may have expired since.
                if left.is_some() && self.is_idle(queue).await? {
                    break;
                }
                continue;
            };
            let cancelled = || Fault::outage(format!("the queue {queue} was deleted or moved"));
            let deliveries: Result<Vec<_>, _> = chunk.ok_or_else(cancelled)?.into_iter().collect();
            let mut deliveries = deliveries.map_err(failed)?;
            left = left.map(|left| left.saturating_sub(deliveries.len() as u32));
            let counted = deliveries
                .iter()
                .take_while(|d| leading && is_counted(d))
                .count();
            let fresh = deliveries.split_off(counted);
            leading &= fresh.is_empty();
            let mut records = self.spool(queue, deliveries).await?;
            let issue = |d: &Delivery| self.issue(decode(queue, d), Receipt::Tag(d.delivery_tag));
            records.extend(fresh.iter().map(issue));
            let _ = out.send(Ok(records));
        }
        Ok(())
    }

    /// Whether all that was taken is settled and the queue has no more.
    pub async fn is_idle(&self, queue: &str) -> Result<bool, Fault> {
        let issued = locked(&self.receipts).issued;
        if *self.unsettled.borrow() > 0 {
            return Ok(false);
        }
        // On the deliveries' own channel, so that the answer comes behind them.
        let options = lapin::options::QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let found = ask(self
            .channel
            .queue_declare(queue.into(), options, FieldTable::default()))
        .await?;
        Ok(found.message_count() == 0 && locked(&self.receipts).issued == issued)
    }

    async fn spool(&self, queue: &str, deliveries: Vec<Delivery>) -> Result<Vec<Record>, Fault> {
        let (mut records, mut events, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (index, delivery) in deliveries.iter().enumerate() {
            bytes += delivery.data.len();
            events.push(decode(queue, delivery));
            if bytes >= SPOOL_BYTES || index + 1 == deliveries.len() {
                let name = {
                    let mut receipts = locked(&self.receipts);
                    receipts.groups += 1;
                    spool::name(receipts.groups)
                };
                spool::put(&*self.store, &name, &events).await?;
                records.extend(self.issue_spooled(name, std::mem::take(&mut events)));
                bytes = 0;
            }
        }
        self.acknowledge(deliveries.iter().map(|d| d.delivery_tag).collect())
            .await?;
        Ok(records)
    }

    fn issue_spooled(&self, name: String, events: Vec<Event>) -> Vec<Record> {
        let name = Arc::new(name);
        let issue = |event| self.issue(event, Receipt::Spooled(name.clone()));
        events.into_iter().map(issue).collect()
    }

    fn issue(&self, event: Event, receipt: Receipt) -> Record {
        let mut receipts = locked(&self.receipts);
        receipts.issued += 1;
        let position = Position(receipts.issued);
        receipts.open.insert(position, receipt);
        self.unsettled.send_modify(|count| *count += 1);
        Record::new(event, position)
    }

    /// One acknowledgement covers the tags that continue the prefix. A quorum queue writes each
    /// to its log, and a channel that closes forgets those that still wait their turn.
    async fn acknowledge(&self, tags: Vec<u64>) -> Result<(), Fault> {
        // Taking turns keeps a single one from arriving after another that covers its tag.
        let _turn = self.acknowledging.lock().await;
        let prefix = locked(&self.receipts).tags.add(&tags);
        let (covered, single): (Vec<_>, Vec<_>) = tags.into_iter().partition(|&tag| tag <= prefix);
        let tags = covered.into_iter().max().into_iter().chain(single);
        let ack = |tag| {
            self.channel.basic_ack(
                tag,
                BasicAckOptions {
                    multiple: tag <= prefix,
                },
            )
        };
        ask(try_join_all(tags.map(ack))).await.map(drop)
    }

    pub async fn settle(&self, positions: Vec<Position>) -> Result<(), Fault> {
        let (mut tags, mut groups, mut settled) = (Vec::new(), Vec::new(), 0);
        for position in positions {
            match locked(&self.receipts).open.remove(&position) {
                Some(Receipt::Tag(tag)) => tags.push(tag),
                Some(Receipt::Spooled(name)) => groups.extend(Arc::into_inner(name)),
                None => continue,
            }
            settled += 1;
        }
        self.acknowledge(tags).await?;
        for name in groups {
            spool::remove(&*self.store, &name).await?;
        }
        self.unsettled.send_modify(|count| *count -= settled);
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.channel.status().connected()
    }

    /// AMQP does not confirm acknowledgements. The pause lets the last ones reach a quorum queue's
    /// log; any that do not come back as duplicates.
    pub async fn close(&self) -> Result<(), Fault> {
        tokio::time::sleep(Duration::from_millis(200)).await;
        ask(self.channel.close(200, "".into())).await?;
        ask(self.connection.0.close(200, "".into())).await
    }
}

/// A dropped consumer is cancelled, and a quorum queue puts what was on its way to a cancelled
/// consumer behind newer messages. Closing the channel first returns them in order.
impl Drop for Intake {
    fn drop(&mut self) {
        let (channel, consumers) = (
            self.channel.clone(),
            std::mem::take(&mut *locked(&self.consumers)),
        );
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                let _ = channel.close(200, "".into()).await;
                drop(consumers);
            });
        }
    }
}

/// Whether a quorum queue has had this message back before.
fn is_counted(delivery: &Delivery) -> bool {
    let headers = delivery.properties.headers().as_ref();
    delivery.redelivered && headers.is_some_and(|table| table.contains_key("x-delivery-count"))
}

fn decode(queue: &str, delivery: &Delivery) -> Event {
    let properties = &delivery.properties;
    let table = properties.headers().iter().flat_map(FieldTable::inner);
    let texts: Vec<_> = table
        .filter_map(|(name, value)| Some((name.as_str(), text(value)?)))
        .collect();
    let content_type = properties.content_type().iter();
    let content_type = content_type.map(|value| ("content-type", value.as_str().as_bytes()));
    let headers = texts
        .iter()
        .map(|(name, value)| (*name, &**value))
        .chain(content_type);
    // A queue gives its messages no lasting number.
    let place = || {
        let id = properties
            .message_id()
            .as_ref()
            .map_or("", |id| id.as_str());
        format!(
            "{queue}:{:032x}",
            xxh3_128(&[id.as_bytes(), b"\n", &delivery.data].concat())
        )
    };
    Binding::Amqp.decode(headers, &delivery.data, place)
}

/// A header as CloudEvents writes its type. Other producers may send typed values.
fn text(value: &AMQPValue) -> Option<Cow<'_, [u8]>> {
    let shown = |value: &dyn ToString| Some(value.to_string().into_bytes().into());
    match value {
        AMQPValue::LongString(text) => Some(text.as_bytes().into()),
        AMQPValue::ShortString(text) => Some(text.as_str().as_bytes().into()),
        AMQPValue::ByteArray(bytes) => Some(bytes.as_slice().into()),
        AMQPValue::Boolean(value) => shown(value),
        AMQPValue::ShortShortInt(value) => shown(value),
        AMQPValue::ShortShortUInt(value) => shown(value),
        AMQPValue::ShortInt(value) => shown(value),
        AMQPValue::ShortUInt(value) => shown(value),
        AMQPValue::LongInt(value) => shown(value),
        AMQPValue::LongUInt(value) => shown(value),
        AMQPValue::LongLongInt(value) => shown(value),
        AMQPValue::Timestamp(seconds) => {
            shown(&jiff::Timestamp::from_second((*seconds).try_into().ok()?).ok()?)
        }
        AMQPValue::Float(_)
        | AMQPValue::Double(_)
        | AMQPValue::DecimalValue(_)
        | AMQPValue::FieldArray(_)
        | AMQPValue::FieldTable(_)
        | AMQPValue::Void => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unacknowledged_tags_are_kept() {
        let mut tags = Tags::default();
        assert_eq!(tags.add(&[3, 1]), 1);
        assert_eq!(tags.add(&Vec::from_iter(4..=1000)), 1);
        assert_eq!(tags.gaps, BTreeSet::from([2]));
        assert_eq!(tags.add(&[1002, 2]), 1000);
    }
}
