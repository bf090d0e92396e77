//! Judges a batch of events and records the verdicts, in the transaction that applies them.
//!
//! Once in effect: under `dedupe` the id's primary key lets one transaction alone record an event.
//! Under `ordered` and `latest` every call first updates the aggregate's row, so consumers of one
//! aggregate take turns, and each reads what the one before it committed.
//!
//! No lost wake-up: an event is parked, and a version advanced, only under that lock, and whoever
//! advances a version marks the events that waited for it as ready in the same transaction.
//!
//! No resurrection: pruning raises the horizon in the transaction that deletes, and the horizon is
//! read after the ids and versions. So a caller sees either the old record or the horizon above it.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use super::{
    Inbox, Policy, floor,
    rule::{self, Decision, Memory, Refusal},
    tables::{Tables, Versions, aggregate, clipped, link, padded, parked, swallowed},
};
use crate::{
    Event, params,
    sql::{Dialect, Error, ErrorKind, Executor},
};

/// The result of admitting a batch.
#[derive(Debug, Default)]
pub struct Admitted {
    /// To be applied in this transaction, in this order.
    pub events: Vec<Arc<Event>>,
    /// Whether parked events became ready.
    pub woke: bool,
    /// The ids of the events that are dead letters, and why.
    pub refused: Vec<(String, String)>,
}

pub(super) struct Candidate {
    pub event: Arc<Event>,
    /// Its row, if it is parked already.
    pub row: Option<i64>,
}

impl Inbox {
    /// Takes newly delivered events. It releases no parked ones.
    #[doc(hidden)]
    pub async fn admit(
        &self,
        db: &mut impl Executor,
        events: &[Arc<Event>],
    ) -> Result<Admitted, Error> {
        let mut tables = self.tables(db);
        let (mut keys, mut candidates) = (Vec::new(), Vec::new());
        for event in events {
            let has_own =
                self.policy != Policy::Dedupe && !floor::is_about_table(self.policy, event);
            if has_own && rule::flaw(self.policy, event).is_none() {
                keys.push(aggregate(event));
            }
            let event = event.clone();
            candidates.push(Candidate { event, row: None });
        }
        let versions = tables.lock(keys).await?;
        self.settle(&mut tables, versions, &candidates).await
    }

    /// Judges the candidates and records the result. `versions` holds their aggregates, locked.
    pub(super) async fn settle(
        &self,
        tables: &mut Tables<'_, impl Executor>,
        mut versions: Versions,
        candidates: &[Candidate],
    ) -> Result<Admitted, Error> {
        let events = candidates.iter().map(|candidate| &candidate.event);
        let shared = events.filter_map(|event| floor::shared(self.policy, event));
        versions.extend(tables.lock(shared.collect()).await?);
        let mut known = self.known_ids(tables, &versions, candidates).await?;
        let horizon = tables.number("horizon", &[]).await?;

        let mut admitted = Admitted::default();
        let (mut ids, mut moved) = (Vec::new(), BTreeMap::new());
        let (mut to_park, mut to_unpark, mut to_restate) = (Vec::new(), Vec::new(), Vec::new());
        for Candidate { event, row } in candidates {
            let key = floor::own(self.policy, event);
            let id = (event.id.as_str(), event.source.as_str());
            let shared = floor::shared(self.policy, event);
            let time = event.time.map(|time| time.as_millisecond());
            let before = versions.get(&key).copied().flatten();
            let mut version = before;
            let memory = Memory {
                version: &mut version,
                id_known: known.contains(&id),
                floor: shared.and_then(|shared| *versions.get(&shared)?),
                horizon,
            };
            let mut verdict = match rule::flaw(self.policy, event) {
                Some(flaw) => Decision::Refuse(Refusal::new(flaw)),
                None => rule::judge(self, event, memory),
            };
            if matches!(verdict, Decision::Apply) && !event.is_stub() {
                match self.upcasted(event) {
                    Ok(event) => admitted.events.push(event),
                    Err(cause) => verdict = Decision::Refuse(Refusal::new(cause)),
                }
            }
            if matches!(verdict, Decision::Apply) {
                if self.policy != Policy::Latest {
                    known.insert(id);
                    ids.push((id.0, id.1, time));
                }
                if self.policy != Policy::Dedupe {
                    version = event.version;
                }
            }
            if let Some(version) = version.filter(|_| version != before) {
                let prunable = self.policy == Policy::Latest && event.tombstone;
                moved.insert(key.clone(), (padded(version), time.filter(|_| prunable)));
                versions.insert(key, Some(version));
            }
            let refusal = match verdict {
                Decision::Apply | Decision::Drop => {
                    to_unpark.extend(*row);
                    continue;
                }
                Decision::Wait => None,
                Decision::Refuse(refusal) => {
                    admitted
                        .refused
                        .push((clipped(id.0, 100), refusal.cause.clone()));
                    Some(refusal)
                }
            };
            match row {
                Some(row) => to_restate.push((*row, refusal, link(self.policy, event))),
                None => to_park.push(parked(self.policy, event, refusal.as_ref())),
            }
        }

        ids.sort_unstable();
        let recorded = tables.change_each("remember", &ids).await?;
        if recorded != ids.len() as u64 {
            let asked = Vec::from_iter(ids.iter().map(|&(id, source, _)| (id, source)));
            if tables.read_each("known", &asked).await?.len() < asked.len() {
                return Err(swallowed("inbox_ids"));
            }
        }
        if self.policy == Policy::Dedupe && recorded != ids.len() as u64 {
            // Another consumer committed some of them since we looked.
            if recorded > 0 {
                let text = "another consumer took some of the same events; try again";
                return Err(Error::new(ErrorKind::Contention, text));
            }
            admitted.events.clear();
        }
        tables.park(&to_park).await?;
        let unparked = tables.change_each("unpark", &to_unpark).await?;
        tables.expect("inbox_parked", unparked, to_unpark.len())?;
        for (row, refusal, [version, previous]) in to_restate {
            let state = if refusal.is_some() { "dead" } else { "waiting" };
            let needs = refusal.as_ref().and_then(|refusal| refusal.needs);
            let cause = refusal.map(|refusal| clipped(&refusal.cause, 4096));
            let needs = needs.map_or(-1, |needs| i32::try_from(needs).unwrap_or(i32::MAX));
            let values = params![row, state, cause, needs, version, previous];
            let restated = tables.change("restate", &values).await?;
            tables.expect("inbox_parked", restated, 1)?;
        }
        let flat = |((kind, id), (version, time))| (kind, id, version, time);
        let moved: Vec<_> = moved.into_iter().map(flat).collect();
        tables.advance(&moved).await?;
        if self.policy == Policy::Ordered {
            admitted.woke = tables.change_each("wake", &moved).await? > 0;
        }
        Ok(admitted)
    }

    /// The ids that were applied before, among those for which that matters.
    async fn known_ids<'a>(
        &self,
        tables: &mut Tables<'_, impl Executor>,
        versions: &Versions,
        candidates: &'a [Candidate],
    ) -> Result<HashSet<(&'a str, &'a str)>, Error> {
        let mut asked = Vec::new();
        for Candidate { event, .. } in candidates {
            let matters = match self.policy {
                Policy::Dedupe => true,
                Policy::Ordered => Some(&event.version) <= versions.get(&aggregate(event)),
                Policy::Latest => false,
            };
            if matters && rule::flaw(self.policy, event).is_none() {
                asked.push((event.id.as_str(), event.source.as_str()));
            }
        }
        let mut known = HashSet::new();
        // Under `dedupe`, recording the ids catches any that this misses.
        let statement = match (self.policy, tables.db.dialect()) {
            (Policy::Dedupe, Dialect::Mysql) => "probably_known",
            _ => "known",
        };
        for row in tables.read_each(statement, &asked).await? {
            known.extend(asked.get(row.int(0)? as usize));
        }
        Ok(known)
    }

    fn upcasted(&self, event: &Arc<Event>) -> Result<Arc<Event>, String> {
        let mut event = event.clone();
        while let Some(steps) = self.upcasts.get(&event.event_type)
            && let from = event.schema_version.unwrap_or(1)
            && let Some(step) = steps.get(&from)
            && let Some(to) = from.checked_add(1)
        {
            let event = Arc::make_mut(&mut event);
            step(event)
                .map_err(|error| format!("upcasting from schema version {from}: {error}"))?;
            event.schema_version = Some(to);
        }
        Ok(event)
    }
}
