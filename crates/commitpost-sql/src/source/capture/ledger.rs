//! What a capturing pipeline keeps in its store: its plan, and the operator's requests.
//!
//! Only the lease's holder writes the plan, and only commands write requests. A request is a random
//! value under a fixed name, and is outstanding until the plan has the same value. So one write
//! takes a request and records the work that it asks for, and no crash can fall between the two.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use commitpost_core::{Fault, Report, Store, Version};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Outline, TableEncoder};
use crate::{
    db::Database,
    state::{SqlStore, stored},
};

const PLAN: &str = "capture.plan";
const REQUEST: &str = "capture.request/";
/// No table has this name, which has no dot.
const REBUILD: &str = "rebuild";

/// Generations count seconds from the start of 2020.
const EPOCH: i64 = 1_577_836_800;

/// By table name or [`REBUILD`].
pub(super) type Requests = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct LoadPlan {
    pub generations: Generations,
    pub served: Requests,
    /// A table that the config no longer names stays here, with None.
    #[serde(serialize_with = "write_outlines", deserialize_with = "read_outlines")]
    pub outlines: Arc<Outlines>,
    /// In the order in which they are carried out.
    pub loads: Vec<TableLoad>,
}

type Outlines = BTreeMap<String, Option<AnnouncedOutline>>;

fn write_outlines<S: Serializer>(outlines: &Arc<Outlines>, to: S) -> Result<S::Ok, S::Error> {
    Outlines::serialize(outlines, to)
}

fn read_outlines<'a, D: Deserializer<'a>>(from: D) -> Result<Arc<Outlines>, D::Error> {
    Outlines::deserialize(from).map(Arc::new)
}

/// The columns that consumers were last told of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct AnnouncedOutline {
    pub outline: Outline,
    pub since: Version,
}

/// A table whose rows are due.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct TableLoad {
    pub table: String,
    pub after: Option<KeyCursor>,
    pub rows: u64,
    pub estimate: u64,
    /// Whether it ends with a `rebuild` event.
    pub sweeps: bool,
    /// The version at which it began. Every row that exists has an event at or above this.
    pub floor: Option<(Version, Option<Timestamp>)>,
}

/// The key of the last row that was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyCursor {
    /// Whatever decides the order of rows. If that has changed, the table is read from its start.
    pub order: String,
    pub values: Vec<String>,
}

/// The highest part of a version. It lets versions rise where log positions start again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Generations {
    current: u32,
    /// Each with the position at which it ends, so that a change read again keeps its version.
    earlier: Vec<(u64, u32)>,
}

impl Generations {
    pub fn at(&self, commit: u64) -> u32 {
        let earlier = self.earlier.iter().find(|&&(end, _)| commit < end);
        earlier.map_or(self.current, |&(_, generation)| generation)
    }
}

/// The plan and the requests, as a term finds them.
pub struct Ledger {
    pub(super) plan: LoadPlan,
    pub(super) requests: Requests,
}

impl Ledger {
    pub async fn load(store: &dyn Store) -> Result<Self, Fault> {
        let plan = stored::load(store, PLAN, "Delete it and run `commitpost rebuild`").await?;
        Ok(Self {
            plan: plan.unwrap_or_default(),
            requests: requests(store).await?,
        })
    }

    /// Whether the pipeline has never captured anything.
    pub fn is_new(&self) -> bool {
        self.plan.outlines.is_empty()
    }

    pub fn wants_rebuild(&self) -> bool {
        self.plan.wants_rebuild(&self.requests)
    }

    /// Whether no rows are due and no request is outstanding.
    pub fn is_at_rest(&self) -> bool {
        !self.is_new() && self.plan.loads.is_empty() && self.outstanding().next().is_none()
    }

    /// Whether the stored plan has this table and [is at rest](Self::is_at_rest) within this time.
    pub async fn comes_to_rest(
        store: &dyn Store,
        table: &str,
        patience: Duration,
    ) -> Result<bool, Fault> {
        let started = Instant::now();
        let is_ready = |ledger: Self| ledger.is_at_rest() && ledger.key_of(table).is_some();
        while !is_ready(Self::load(store).await?) {
            if started.elapsed() >= patience {
                return Ok(false);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(true)
    }

    /// The key's columns when the table was last seen, unless it is new to the pipeline.
    pub fn key_of(&self, table: &str) -> Option<&[String]> {
        let known = self.plan.outlines.get(table)?.as_ref()?;
        Some(&known.outline.key)
    }

    /// The tables whose rows are due, in order.
    pub fn due(&self) -> impl Iterator<Item = &str> {
        self.plan.loads.iter().map(|load| load.table.as_str())
    }

    pub fn generations(&self) -> Generations {
        self.plan.generations.clone()
    }

    /// Fits the plan to the config's tables, serves a request to rebuild, and stores the plan.
    ///
    /// `load` says whether a new table's rows are due. `end` finds a log position that nothing
    /// delivered has reached, and is None if the log's positions have started again. `now` is the
    /// source's clock in seconds, which a restore does not set back.
    pub async fn start_term(
        &mut self,
        (source, store): (&Database, &dyn Store),
        (shapes, load): (&[Arc<TableEncoder>], bool),
        end: Option<impl Future<Output = Result<u64, Fault>>>,
        now: i64,
    ) -> Result<(), Fault> {
        let (is_new, rebuilds) = (self.is_new(), self.wants_rebuild());
        let has_grown = shapes
            .iter()
            .any(|shape| self.key_of(&shape.name).is_none());
        self.follow(shapes, load);
        // A table that is new to the pipeline may come from another server, or from a pipeline with
        // a later generation. A log that survives keeps its changes, and the generation starts behind them.
        if rebuilds || has_grown || end.is_none() {
            let from = match end.filter(|_| rebuilds || !is_new) {
                Some(end) => end.await?,
                None => 0,
            };
            self.start_generation(source, from, now).await?;
        }
        if rebuilds {
            let outlines = self.plan.outlines.clone();
            for (table, _) in outlines.iter().filter(|(_, known)| known.is_some()) {
                self.plan.start_load(table, true, &self.requests);
            }
            self.plan.serve(REBUILD, &self.requests);
        }
        self.plan.save(store).await
    }

    fn follow(&mut self, shapes: &[Arc<TableEncoder>], load: bool) {
        let plan = &mut self.plan;
        let is_wanted = |table: &str| shapes.iter().any(|shape| shape.name == table);
        plan.loads.retain(|load| is_wanted(&load.table));
        for (table, known) in Arc::make_mut(&mut plan.outlines) {
            known.take_if(|_| !is_wanted(table));
        }
        for shape in shapes {
            let was = plan.outlines.get(&shape.name).map(Option::is_some);
            if was == Some(true) {
                continue;
            }
            let (outline, since) = (Outline::of(&shape.table), Version(0));
            let outlines = Arc::make_mut(&mut plan.outlines);
            outlines.insert(
                shape.name.clone(),
                Some(AnnouncedOutline { outline, since }),
            );
            // A table that comes back may have lost rows meanwhile.
            if load {
                plan.start_load(&shape.name, was.is_some(), &self.requests);
            }
        }
    }

    /// Changes from the position `from` on get versions above all earlier ones.
    async fn start_generation(
        &mut self,
        source: &Database,
        from: u64,
        now: i64,
    ) -> Result<(), Fault> {
        let Generations { current, earlier } = &mut self.plan.generations;
        earlier.push((from, *current));
        for (end, _) in earlier.iter_mut() {
            *end = from.min(*end);
        }
        earlier.dedup_by_key(|&mut (end, _)| end);
        *current = generation_after(source, *current, now).await?;
        Ok(())
    }

    /// Adds the snapshots' part of `status`.
    pub fn report(&self, report: &mut Report) {
        if let Some(load) = self.plan.loads.first() {
            report.fact("snapshot_table", load.table.as_str());
            report.fact("snapshot_rows", load.rows);
            report.fact("snapshot_estimated_rows", load.estimate.max(load.rows));
            report.fact("snapshot_tables_left", self.plan.loads.len());
        }
        let outstanding = Vec::from_iter(self.outstanding());
        if !outstanding.is_empty() {
            report.fact("requested", outstanding.join(", "));
        }
    }

    fn outstanding(&self) -> impl Iterator<Item = &str> {
        let requests = self.requests.iter();
        let requests = requests.filter(|&(name, id)| self.plan.served.get(name) != Some(id));
        requests.map(|(name, _)| name.as_str())
    }
}

impl LoadPlan {
    pub async fn save(&self, store: &dyn Store) -> Result<(), Fault> {
        stored::save(store, PLAN, self).await
    }

    pub fn wants_rebuild(&self, requests: &Requests) -> bool {
        let asked = requests.get(REBUILD);
        asked.is_some() && asked != self.served.get(REBUILD)
    }

    /// Takes the outstanding requests for snapshots, and says whether there were any.
    pub fn adopt(&mut self, requests: &Requests) -> bool {
        let mut adopted = false;
        for (table, id) in requests {
            if table == REBUILD || self.served.get(table) == Some(id) {
                continue;
            }
            adopted = true;
            match self.outlines.get(table) {
                Some(Some(_)) => self.start_load(table, false, requests),
                Some(None) | None => self.serve(table, requests),
            }
        }
        adopted
    }

    /// From the table's first row, which also serves any request for it.
    fn start_load(&mut self, table: &str, sweeps: bool, requests: &Requests) {
        let mut earlier = self.loads.extract_if(.., |load| load.table == table);
        let sweeps = earlier.next().is_some_and(|load| load.sweeps) || sweeps;
        drop(earlier);
        self.loads.push(TableLoad {
            table: table.to_owned(),
            sweeps,
            ..TableLoad::default()
        });
        self.serve(table, requests);
    }

    fn serve(&mut self, name: &str, requests: &Requests) {
        if let Some(id) = requests.get(name) {
            self.served.insert(name.to_owned(), id.clone());
        }
    }
}

pub(super) async fn requests(store: &dyn Store) -> Result<Requests, Fault> {
    let all = store.list(REQUEST).await?.into_iter();
    let short = |(name, id): (String, String)| (name[REQUEST.len()..].to_owned(), id);
    Ok(all.map(short).collect())
}

/// Records a request for a snapshot of a table, or with no table for a rebuild.
pub async fn record(store: &dyn Store, table: Option<&str>) -> Result<(), Fault> {
    let name = [REQUEST, table.unwrap_or(REBUILD)].concat();
    store.put(&name, &uuid::Uuid::new_v4().to_string()).await
}

/// A generation above `last`, and above any that a pipeline has used on this source: one that is
/// dropped and made again would otherwise be old news to its consumers. On a source with no such
/// record, the clock does the same.
async fn generation_after(source: &Database, last: u32, now: i64) -> Result<u32, Fault> {
    let shared = SqlStore {
        database: source.clone(),
        scope: "commitpost.capture".to_owned(),
        lease: None,
    };
    let by_clock = u32::try_from(now - EPOCH).unwrap_or(0);
    loop {
        let text = shared.get("generation").await?;
        let highest = text.as_deref().and_then(|text| text.parse().ok());
        let next = by_clock.max(last.max(highest.unwrap_or(0)).saturating_add(1));
        let raised = next.to_string();
        if (shared.swap("generation", text.as_deref(), Some(&raised))).await? {
            return Ok(next);
        }
    }
}
