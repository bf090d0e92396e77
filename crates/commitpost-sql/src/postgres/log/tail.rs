//! Streams from a claimed slot, and moves the position (G2, G8).
//!
//! Each event gets a place in a [`Tracker`], and each commit is marked behind its events. So the
//! position reaches a commit only when every event up to it is settled, and a transaction is read
//! again from its start unless all of it was. A keepalive's position is marked the same way, and
//! only between transactions. The position is stored under the lease's fence, and only what has
//! been stored is confirmed to the server.
//!
//! Events are handed on as they arrive, never gathered by transaction. When the engine is full we
//! stop reading, the socket fills and the server waits, while `tend` keeps the connection alive.

use std::{
    sync::{Arc, Mutex, MutexGuard, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use commitpost_core::{Event, Fault, Position, Read, Reader, Record, Room, Store, Term, Tracker};
use tokio::{
    sync::{self, Notify, watch},
    time::{sleep, timeout},
};

use super::{
    Claim, Needs, Slot,
    checkpoint::Checkpoint,
    publication::{self, Stamp, Standing},
    slot::HEARTBEAT,
};
use crate::{
    Conn,
    postgres::replication::{
        Feedback, Inbound, Lsn, PATIENCE,
        pgoutput::{Message, Packet, Relation, Transaction},
        within,
    },
};

const STATUS_INTERVAL: Duration = Duration::from_secs(1);

/// The least time between two writes of the position, and so about how much a kill repeats.
const STORE_INTERVAL: Duration = Duration::from_millis(200);

/// Progress through log that holds nothing for us is stored once it comes to this many bytes. Any
/// less would not do, since storing is itself logged.
const IDLE_STRIDE: u64 = 16 << 20;

/// The server sends each message on its own. While we are this far behind, in microseconds, we
/// let them gather for a moment, which saves both sides a wake-up for every few.
const CATCHING_UP: i64 = 100_000;
const GATHER: Duration = Duration::from_millis(1);

/// An insert, update, delete, truncate or emitted message, or a type's name.
pub struct Change<'a> {
    pub message: Message<'a>,
    #[allow(dead_code, reason = "an outbox row carries its own identity")]
    pub at: Lsn,
    /// None only for a message that was emitted outside any transaction.
    pub transaction: Option<&'a Transaction>,
}

/// Turns changes into events.
#[async_trait]
pub trait Feed: Send {
    /// Called before the stream is read, while [`Claim::backlog`] says so. Adds rows from before
    /// the slot, and says how far that gets, or None with the last.
    async fn backlog(&mut self, room: Room, out: &mut Vec<Event>) -> Result<Option<String>, Fault>;

    /// A table's columns, for the changes that follow.
    async fn describe(&mut self, relation: Relation) -> Result<(), Fault>;

    fn translate(&mut self, change: Change<'_>, out: &mut Vec<Event>) -> Result<(), Fault>;
}

enum Place {
    Backlog(String),
    Log { lsn: Lsn, time: i64 },
}

pub struct Tail<F> {
    slot: Arc<Slot>,
    store: Arc<dyn Store>,
    needs: Needs,
    stamp: Stamp,
    drain_end: Option<Lsn>,
    reading: sync::Mutex<Reading<F>>,
    feedback: sync::Mutex<Feedback>,
    progress: Mutex<Progress>,
    settled: Notify,
    stored: watch::Sender<Checkpoint>,
}

struct Reading<F> {
    inbound: Inbound,
    feed: F,
    in_backlog: bool,
    transaction: Option<Transaction>,
    /// Whether that transaction has an event or a heartbeat.
    matters: bool,
    /// When the last transaction committed, in milliseconds.
    time: i64,
    catching_up: bool,
    buffer_was_full: bool,
}

struct Progress {
    tracker: Tracker<Place>,
    /// The stored checkpoint, moved on to what is settled.
    reached: Checkpoint,
    received: Lsn,
    /// The end of the last transaction that mattered.
    due: Lsn,
}

/// Why decoding stopped.
enum Pause {
    /// The batch is full, or the drain is over.
    Enough,
    Starved,
    Relation(Relation),
    Ping,
}

struct Batch {
    records: Vec<Record>,
    room: Room,
}

impl Batch {
    fn add(&mut self, events: &mut Vec<Event>, tracker: &mut Tracker<Place>) {
        for event in events.drain(..) {
            self.room.events = self.room.events.saturating_sub(1);
            self.room.bytes = self.room.bytes.saturating_sub(event.weight());
            self.records.push(Record::new(event, tracker.issue()));
        }
    }

    fn is_full(&self) -> bool {
        self.room.events == 0 || self.room.bytes == 0
    }
}

impl<F: Feed> Tail<F> {
    pub async fn start(slot: Arc<Slot>, claim: Claim, term: &Term, feed: F) -> Result<Self, Fault> {
        let checkpoint = claim.checkpoint;
        let from = checkpoint.lsn.expect("a claimed slot has a position");
        let streaming = claim.client.stream(&slot.name, &slot.publication, from);
        let (inbound, feedback) = streaming.await.map_err(|error| slot.outage(error))?;
        // Only now that we hold the slot can nobody else move it.
        if let Some(cause) = slot.breach(slot.state().await?.as_ref(), from) {
            return Err(Fault::Outage(cause));
        }
        let drain_end = match term.drain {
            true => Some(slot.beat().await?),
            false => None,
        };
        Ok(Self {
            slot,
            store: term.store.clone(),
            needs: claim.needs,
            stamp: checkpoint.stamp.clone(),
            drain_end,
            reading: sync::Mutex::new(Reading {
                inbound,
                feed,
                in_backlog: checkpoint.backlog.is_some(),
                transaction: None,
                matters: false,
                time: checkpoint.time,
                catching_up: false,
                buffer_was_full: false,
            }),
            feedback: sync::Mutex::new(feedback),
            progress: Mutex::new(Progress {
                tracker: Tracker::default(),
                reached: checkpoint.clone(),
                received: from,
                due: from,
            }),
            settled: Notify::new(),
            stored: watch::Sender::new(checkpoint),
        })
    }

    /// The feed, between two reads.
    pub async fn feed(&self) -> sync::MappedMutexGuard<'_, F> {
        sync::MutexGuard::map(self.reading.lock().await, |reading| &mut reading.feed)
    }

    /// Returns once all that was committed before the call is settled and stored.
    pub async fn catch_up(&self) -> Result<(), Fault> {
        let end = self.slot.beat().await?;
        let mut stored = self.stored.subscribe();
        let passed = stored.wait_for(|stored| stored.lsn >= Some(end)).await;
        passed.map(drop).map_err(Fault::outage)
    }

    /// Whether this is a drain, and all that was committed at its start is settled and stored.
    pub fn has_drained(&self) -> bool {
        self.drain_end.is_some() && self.stored.borrow().lsn >= self.drain_end
    }

    /// Ends the term if a table has been out of the publication.
    pub async fn check_publication(&self) -> Result<(), Fault> {
        let name = &self.slot.publication;
        let work = |mut conn: Conn| async move {
            publication::examine(&mut conn, name, &self.needs).await
        };
        match self.slot.database.with(work).await? {
            Standing::Ready(stamp) if stamp.continues(&self.stamp) => Ok(()),
            Standing::Ready(_) | Standing::Lacking { .. } => {
                Err(Fault::Outage(format!("the publication {name} has changed")))
            }
        }
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().expect("no holder panics")
    }

    fn is_drained(&self, progress: &Progress) -> bool {
        self.drain_end.is_some_and(|end| progress.received >= end)
    }

    async fn read_backlog(&self, reading: &mut Reading<F>, batch: &mut Batch) -> Result<(), Fault> {
        let mut events = Vec::new();
        let further = reading.feed.backlog(batch.room, &mut events).await?;
        reading.in_backlog = further.is_some();
        let mut progress = self.progress();
        batch.add(&mut events, &mut progress.tracker);
        let (lsn, time) = (progress.received, reading.time);
        let place = further.map_or(Place::Log { lsn, time }, Place::Backlog);
        progress.tracker.mark(place);
        Ok(())
    }

    /// Decodes what has arrived.
    fn decode(&self, reading: &mut Reading<F>, batch: &mut Batch) -> Result<Pause, Fault> {
        let progress = &mut *self.progress();
        let garbled = |flaw: &dyn std::fmt::Display| {
            let (slot, after) = (
                &self.slot.name,
                self.stored.borrow().lsn.unwrap_or_default(),
            );
            Fault::Fatal(format!(
                "slot {slot}, after {after}: {flaw}. Nothing was skipped. Restart to read it \
                 again; if that fails too, report it with the server's version"
            ))
        };
        let mut events = Vec::new();
        while !(batch.is_full() || progress.tracker.is_full() || self.is_drained(progress)) {
            let Some(bytes) = reading.inbound.packet().map_err(|e| self.slot.outage(e))? else {
                return Ok(Pause::Starved);
            };
            let (at, sent, message) = match Packet::decode(bytes).map_err(|flaw| garbled(&flaw))? {
                Packet::Data { at, sent, message } => (at, sent, message),
                Packet::Keepalive { end, wants_reply } => {
                    if reading.transaction.is_none() {
                        reading.catching_up = false;
                        progress.pass(end, reading.time);
                    }
                    if wants_reply {
                        return Ok(Pause::Ping);
                    }
                    continue;
                }
            };
            match (message, reading.transaction.as_ref()) {
                (Message::Begin(transaction), None) => {
                    reading.catching_up = sent.saturating_sub(transaction.time) > CATCHING_UP;
                    reading.transaction = Some(transaction);
                }
                (Message::Commit { end }, Some(transaction)) => {
                    reading.time = transaction.time / 1000;
                    reading.transaction = None;
                    progress.pass(end, reading.time);
                    if std::mem::take(&mut reading.matters) {
                        progress.due = end;
                        self.slot.silences.store(0, Relaxed);
                    }
                }
                (Message::Relation(relation), _) => return Ok(Pause::Relation(relation)),
                (Message::Origin { .. }, _) => {}
                (Message::Emitted { prefix, .. }, _) if prefix == HEARTBEAT.as_bytes() => {
                    reading.matters = true;
                }
                (
                    message @ (Message::Insert { .. }
                    | Message::Update { .. }
                    | Message::Delete { .. }
                    | Message::Truncate { .. }),
                    transaction @ Some(_),
                )
                | (message @ (Message::Type { .. } | Message::Emitted { .. }), transaction) => {
                    let change = Change {
                        message,
                        at,
                        transaction,
                    };
                    reading.feed.translate(change, &mut events)?;
                    reading.matters |= !events.is_empty();
                    batch.add(&mut events, &mut progress.tracker);
                }
                (Message::Begin(_), Some(_)) => {
                    return Err(garbled(&"the server sent Begin inside a transaction"));
                }
                (
                    Message::Commit { .. }
                    | Message::Insert { .. }
                    | Message::Update { .. }
                    | Message::Delete { .. }
                    | Message::Truncate { .. },
                    None,
                ) => return Err(garbled(&"the server sent a change or Commit without Begin")),
            }
        }
        Ok(Pause::Enough)
    }

    /// A server can be silent for long while it sifts a huge transaction, and starts that over for
    /// a new connection. So each silence doubles the next deadline.
    async fn receive(&self, reading: &mut Reading<F>) -> Result<(), Fault> {
        if reading.catching_up && !reading.buffer_was_full {
            sleep(GATHER).await;
        }
        let deadline = PATIENCE * (1 << self.slot.silences.load(Relaxed).min(8));
        let filled = within(deadline, async { Ok(reading.inbound.fill().await) }).await;
        if filled.is_err() {
            self.slot.silences.fetch_add(1, Relaxed);
        }
        reading.buffer_was_full = filled.flatten().map_err(|error| self.slot.outage(error))?;
        Ok(())
    }

    /// Stores the position if it has moved and that is worth a write, and then confirms it.
    async fn store_position(&self, regardless: bool) -> Result<(), Fault> {
        let reached = {
            let (mut progress, stored) = (self.progress(), self.stored.borrow());
            progress.gather();
            let [now, then] = [progress.reached.lsn, stored.lsn].map(Option::unwrap_or_default);
            let worth = regardless || then < progress.due || now.0 - then.0 >= IDLE_STRIDE;
            if progress.reached.backlog == stored.backlog && !(now > then && worth) {
                return Ok(());
            }
            progress.reached.clone()
        };
        reached.save(&*self.store).await?;
        self.stored.send_replace(reached);
        self.confirm().await
    }

    async fn confirm(&self) -> Result<(), Fault> {
        let mut feedback = self.feedback.lock().await;
        let received = self.progress().received;
        let stored = self.stored.borrow().lsn.unwrap_or_default();
        let sent = feedback.confirm(received, stored).await;
        sent.map_err(|error| self.slot.outage(error))
    }
}

impl Progress {
    /// Notes that every transaction before `lsn` has been read.
    fn pass(&mut self, lsn: Lsn, time: i64) {
        self.received = self.received.max(lsn);
        let lsn = self.received;
        self.tracker.mark(Place::Log { lsn, time });
    }

    fn gather(&mut self) {
        match self.tracker.take_reached() {
            None => {}
            Some(Place::Backlog(progress)) => self.reached.backlog = Some(progress),
            Some(Place::Log { lsn, time }) => {
                self.reached.backlog = None;
                self.reached.lsn = Some(lsn);
                self.reached.time = time;
            }
        }
    }
}

#[async_trait]
impl<F: Feed> Reader for Tail<F> {
    async fn read(&self, room: Room) -> Result<Read, Fault> {
        let reading = &mut *self.reading.lock().await;
        let records = Vec::new();
        let mut batch = Batch { records, room };
        while batch.records.is_empty() {
            if self.progress().tracker.is_full() {
                self.settled.notified().await;
            } else if reading.in_backlog {
                self.read_backlog(reading, &mut batch).await?;
            } else if self.is_drained(&self.progress()) {
                self.check_publication().await?;
                return Ok(Read::Drained);
            } else {
                match self.decode(reading, &mut batch)? {
                    Pause::Starved if batch.records.is_empty() => self.receive(reading).await?,
                    Pause::Starved | Pause::Enough => {}
                    // A table that comes back to the publication is described again first, so no
                    // row gets ahead of those that the log left out.
                    Pause::Relation(relation) => {
                        self.check_publication().await?;
                        reading.feed.describe(relation).await?;
                    }
                    Pause::Ping => {
                        let received = self.progress().received;
                        let sent = self.feedback.lock().await.reply(received).await;
                        sent.map_err(|error| self.slot.outage(error))?;
                    }
                }
            }
        }
        Ok(Read::Records(batch.records))
    }

    async fn settle(&self, positions: Vec<Position>) -> Result<(), Fault> {
        let tracker = &mut self.progress().tracker;
        for position in positions {
            tracker.settle(position);
        }
        self.settled.notify_one();
        Ok(())
    }

    async fn tend(&self) -> Result<(), Fault> {
        let heartbeat = || async {
            self.slot.beat().await?;
            self.check_publication().await
        };
        tokio::select! {
            fault = every(STATUS_INTERVAL, || self.confirm()) => Err(fault),
            fault = every(STORE_INTERVAL, || self.store_position(false)) => Err(fault),
            fault = every(self.slot.heartbeat, heartbeat) => Err(fault),
        }
    }

    async fn close(&self) -> Result<(), Fault> {
        self.store_position(true).await?;
        // The position is safe by now. This only lets the server read our confirmation first.
        let part = async {
            if self.feedback.lock().await.hang_up().await.is_ok() {
                self.reading.lock().await.inbound.until_closed().await;
            }
        };
        timeout(STATUS_INTERVAL, part).await.ok();
        Ok(())
    }
}

async fn every<W>(interval: Duration, work: impl Fn() -> W) -> Fault
where
    W: Future<Output = Result<(), Fault>>,
{
    loop {
        sleep(interval).await;
        if let Err(fault) = work().await {
            return fault;
        }
    }
}
