//! Joins a table's existing rows to its stream, with no gap and in version order (G2, G3).
//!
//! A [`Snapshot`] shows the tables exactly where the log starts, so its rows simply go first. Any
//! other load, and the rest of an interrupted one, is read in chunks while the stream runs. A chunk
//! reflects every change yielded before it. A watermark is then committed, and the chunk is held
//! until that comes through the log, behind every change that the chunk can have seen. A row that
//! changes meanwhile is left to the stream. So each remaining row is exactly what the table held at
//! the watermark, and goes out with the watermark's version.
//!
//! The plan says which rows are still due and which columns consumers know of. It travels through
//! a [`Tracker`] behind the events that it speaks of, so it is stored only once they are settled.
//! A schema change is stored before the log's position may pass it, so it is announced once (G4).

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use commitpost_core::{
    Event, Fault, Position, Read, Reader, Record, Room, Store, Table, Term, Tracker,
};
use tokio::{
    sync::{self, Notify},
    time::sleep,
};

use super::{
    ChangeLog, ChangeStamp, Ledger, Outline, RowChunk, Snapshot,
    ledger::{self, AnnouncedOutline, LoadPlan, Requests},
    progress::LoadProgress,
    shape::{WATERMARK, table_event},
    window::Window,
};

/// How often progress is stored and requests are looked for.
const TICK: Duration = Duration::from_millis(250);

/// The rows of a [`Snapshot`] that are read at once. Few enough to stay in the processor's cache.
const PIECE: usize = 1024;

pub struct CaptureReader<L> {
    log: L,
    store: Arc<dyn Store>,
    drain: bool,
    /// Starts each of this term's tokens. The log also holds those of other terms and pipelines.
    term: String,
    reading: sync::Mutex<ReadState>,
    settling: Mutex<SettleState>,
    settled: Notify,
    plans: sync::Mutex<PlanVersions>,
    /// The requests as `tend` last saw them.
    requests: Mutex<Requests>,
    /// Whether a chunk had to be put off. A watermark wakes the reader to try again.
    put_off: AtomicBool,
}

struct ReadState {
    /// As it will be once all that is ready is settled.
    plan: Arc<LoadPlan>,
    ready: VecDeque<QueuedItem>,
    snapshot: Option<Box<dyn Snapshot>>,
    window: Option<Window>,
    /// The last of our watermarks to arrive, until a chunk is tried.
    low: Option<ChangeStamp>,
    /// Whether any has arrived, and so all that was committed before the term.
    caught_up: bool,
    watermarks: u64,
    /// For each table, the last description that was compared with the plan.
    compared: HashMap<String, Arc<Table>>,
    progress: LoadProgress,
}

enum QueuedItem {
    Event(Arc<Event>),
    /// The log's record is dealt with by the items before this.
    Passed(Position),
    Plan(Arc<LoadPlan>),
}

struct SettleState {
    tracker: Tracker<ResumePoint>,
    /// The log's records that have been passed and not settled, and how many came before them.
    passed: VecDeque<Position>,
    forwarded: u64,
    plan: Arc<LoadPlan>,
}

struct ResumePoint {
    passed: u64,
    plan: Arc<LoadPlan>,
}

struct PlanVersions {
    reached: Arc<LoadPlan>,
    stored: Arc<LoadPlan>,
}

impl<L: ChangeLog> CaptureReader<L> {
    /// `ledger` must have been saved. With a `snapshot`, no load may have begun.
    pub fn new(log: L, term: &Term, ledger: Ledger, snapshot: Option<Box<dyn Snapshot>>) -> Self {
        let plan = Arc::new(ledger.plan);
        Self {
            log,
            store: term.store.clone(),
            drain: term.drain,
            term: uuid::Uuid::new_v4().to_string(),
            reading: sync::Mutex::new(ReadState {
                plan: plan.clone(),
                ready: VecDeque::new(),
                snapshot,
                window: None,
                low: None,
                caught_up: false,
                watermarks: 0,
                compared: HashMap::new(),
                progress: LoadProgress::default(),
            }),
            settling: Mutex::new(SettleState {
                tracker: Tracker::default(),
                passed: VecDeque::new(),
                forwarded: 0,
                plan: plan.clone(),
            }),
            settled: Notify::new(),
            plans: sync::Mutex::new(PlanVersions {
                reached: plan.clone(),
                stored: plan,
            }),
            requests: Mutex::new(ledger.requests),
            put_off: AtomicBool::new(false),
        }
    }

    fn settling(&self) -> MutexGuard<'_, SettleState> {
        self.settling.lock().expect("no holder panics")
    }

    fn requests(&self) -> MutexGuard<'_, Requests> {
        self.requests.lock().expect("no holder panics")
    }

    fn is_drained(&self, reading: &ReadState) -> bool {
        self.drain && reading.caught_up && reading.plan.loads.is_empty()
    }

    /// Hands out what is ready, as far as there is room.
    fn issue(&self, ready: &mut VecDeque<QueuedItem>, room: Room) -> Vec<Record> {
        let settling = &mut *self.settling();
        let (mut records, mut bytes) = (Vec::with_capacity(ready.len().min(room.events)), 0);
        let fits = |records: &[Record], bytes| records.len() < room.events && bytes < room.bytes;
        while let Some(item) = ready
            .pop_front_if(|item| fits(&records, bytes) || !matches!(item, QueuedItem::Event(_)))
        {
            match item {
                QueuedItem::Event(event) => {
                    bytes += event.weight();
                    let position = settling.tracker.issue();
                    records.push(Record { event, position });
                    continue;
                }
                QueuedItem::Passed(position) => settling.passed.push_back(position),
                QueuedItem::Plan(plan) => settling.plan = plan,
            }
            settling.tracker.mark(ResumePoint {
                passed: settling.forwarded + settling.passed.len() as u64,
                plan: settling.plan.clone(),
            });
        }
        records
    }

    /// One step towards having something ready.
    async fn advance(&self, reading: &mut ReadState, room: Room) -> Result<(), Fault> {
        let plan = reading.plan.clone();
        match (&mut reading.snapshot, plan.loads.first()) {
            (Some(snapshot), Some(load)) => {
                let events = room.events.min(PIECE);
                let rows = snapshot.next(&load.table, Room { events, ..room }).await?;
                let stamp = snapshot.stamp();
                reading.take_rows(rows, stamp, stamp);
            }
            (Some(_), None) => reading.snapshot = None,
            (None, _) if reading.watermarks == 0 => drop(self.write_watermark(reading).await?),
            (None, Some(load))
                if reading.window.is_none()
                    && let Some(low) = reading.low.take() =>
            {
                match self.log.chunk(&load.table, load.after.as_ref()).await? {
                    Some(rows) => {
                        let token = self.write_watermark(reading).await?;
                        reading.window = Some(Window::new(token, low, rows));
                    }
                    None => self.put_off.store(true, Relaxed),
                }
            }
            (None, _) => {
                let Read::Records(records) = self.log.tail().read(room).await? else {
                    unreachable!("the log was opened without a drain");
                };
                for record in records {
                    if !self.is_drained(reading) {
                        self.take_record(reading, record);
                    }
                }
            }
        }
        Ok(())
    }

    async fn write_watermark(&self, reading: &mut ReadState) -> Result<String, Fault> {
        reading.watermarks += 1;
        let token = format!("{}/{}", self.term, reading.watermarks);
        self.log.watermark(&token).await.map(|()| token)
    }

    fn take_record(&self, reading: &mut ReadState, Record { event, position }: Record) {
        if event.event_type != WATERMARK {
            if let Some(origin) = &event.origin {
                let name = event.aggregate_type.as_deref().unwrap_or_default();
                reading.compare(&event.source, name, &origin.table, ChangeStamp::of(&event));
            }
            reading.window.take_if(|window| !window.survives(&event));
            reading.ready.push_back(QueuedItem::Event(event));
        } else if event.id.starts_with(&self.term) {
            let high = ChangeStamp::of(&event);
            (reading.low, reading.caught_up) = (Some(high), true);
            if let Some(window) = reading.window.take_if(|window| window.token == event.id) {
                let low = window.low;
                reading.take_rows(window.close(), low, high);
            }
            let mut plan = LoadPlan::clone(&reading.plan);
            if plan.adopt(&self.requests()) {
                reading.window = None;
                reading.replan(plan);
            }
        }
        reading.ready.push_back(QueuedItem::Passed(position));
    }

    /// Stores the plan as far as it is settled, and settles the log's records behind it.
    async fn forward(&self, store_progress: bool) -> Result<(), Fault> {
        let plans = &mut *self.plans.lock().await;
        let mut positions = Vec::new();
        {
            let settling = &mut *self.settling();
            if let Some(ResumePoint { passed, plan }) = settling.tracker.take_reached() {
                let count = passed - std::mem::replace(&mut settling.forwarded, passed);
                positions.extend(settling.passed.drain(..count as usize));
                plans.reached = plan;
            }
        }
        let PlanVersions { reached, stored } = plans;
        let is_urgent = !Arc::ptr_eq(&reached.outlines, &stored.outlines);
        if !Arc::ptr_eq(reached, stored) && (store_progress || is_urgent) {
            reached.save(&*self.store).await?;
            *stored = reached.clone();
        }
        self.log.tail().settle(positions).await
    }

    /// Returns when a rebuild is asked for, which takes a new term.
    async fn keep_plan(&self) -> Result<(), Fault> {
        loop {
            sleep(TICK).await;
            self.forward(true).await?;
            let requests = ledger::requests(&*self.store).await?;
            if self.plans.lock().await.stored.wants_rebuild(&requests) {
                return Ok(());
            }
            let is_news = std::mem::replace(&mut *self.requests(), requests.clone()) != requests;
            if self.put_off.swap(false, Relaxed) || is_news {
                self.log.watermark(&self.term).await?;
            }
        }
    }
}

impl ReadState {
    fn replan(&mut self, plan: LoadPlan) {
        self.plan = Arc::new(plan);
        self.ready.push_back(QueuedItem::Plan(self.plan.clone()));
    }

    /// Announces a schema change if the table, as of `stamp`, differs from what consumers know.
    fn compare(&mut self, source: &str, name: &str, table: &Arc<Table>, stamp: ChangeStamp) {
        if (self.compared.get(name)).is_some_and(|last| Arc::ptr_eq(last, table)) {
            return;
        }
        let Some(Some(known)) = self.plan.outlines.get(name) else {
            return;
        };
        // A change that is read again, from before the last schema change.
        if stamp.version < known.since {
            return;
        }
        self.compared.insert(name.to_owned(), table.clone());
        let (outline, since) = (Outline::of(table), stamp.version);
        if outline != known.outline {
            let event = table_event(source, table, "schema", stamp);
            self.window.take_if(|window| !window.survives(&event));
            self.ready.push_back(QueuedItem::Event(Arc::new(event)));
            let mut plan = LoadPlan::clone(&self.plan);
            Arc::make_mut(&mut plan.outlines)
                .insert(name.into(), Some(AnnouncedOutline { outline, since }));
            self.replan(plan);
        }
    }

    /// Rows of the load under way, which were read after `low` and are exact at `stamp`.
    fn take_rows(&mut self, rows: RowChunk, low: ChangeStamp, stamp: ChangeStamp) {
        let shape = &rows.shape;
        self.compare(shape.source(), &shape.name, &shape.table, stamp);
        let mut plan = LoadPlan::clone(&self.plan);
        let later = plan.loads.len() - 1;
        let load = &mut plan.loads[0];
        let (version, time) = *load.floor.get_or_insert((low.version, low.time));
        load.rows += rows.events.len() as u64;
        (load.estimate, load.after) = (rows.estimate, rows.next);
        self.progress.show(load, load.after.is_none(), later);
        self.ready.extend(rows.events.into_iter().map(|mut event| {
            stamp.apply(&mut event);
            QueuedItem::Event(Arc::new(event))
        }));
        if load.after.is_none() && plan.loads.remove(0).sweeps {
            let floor = ChangeStamp {
                version,
                time,
                ..stamp
            };
            let event = table_event(shape.source(), &shape.table, "rebuild", floor);
            self.ready.push_back(QueuedItem::Event(Arc::new(event)));
        }
        self.replan(plan);
    }
}

#[async_trait]
impl<L: ChangeLog> Reader for CaptureReader<L> {
    async fn read(&self, room: Room) -> Result<Read, Fault> {
        let reading = &mut *self.reading.lock().await;
        loop {
            while self.settling().tracker.is_full() {
                self.settled.notified().await;
            }
            let records = self.issue(&mut reading.ready, room);
            if !records.is_empty() {
                return Ok(Read::Records(records));
            }
            if self.is_drained(reading) {
                return self.log.verify().await.map(|()| Read::Drained);
            }
            self.advance(reading, room).await?;
        }
    }

    async fn settle(&self, positions: Vec<Position>) -> Result<(), Fault> {
        {
            let tracker = &mut self.settling().tracker;
            positions.into_iter().for_each(|at| tracker.settle(at));
        }
        self.settled.notify_one();
        self.forward(false).await
    }

    async fn tend(&self) -> Result<(), Fault> {
        tokio::select! {
            result = self.log.tail().tend() => result,
            result = self.log.tend() => result,
            result = self.keep_plan() => result,
        }
    }

    async fn close(&self) -> Result<(), Fault> {
        self.forward(true).await?;
        self.log.tail().close().await
    }
}
