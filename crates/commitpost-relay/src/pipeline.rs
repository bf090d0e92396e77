//! A pipeline as its config describes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use commitpost_core::{Endpoint, Event, Lease, Sharing, Sink, Source, engine::Policy};
use commitpost_sql::{Database, SqlStore, inbox::InboxSink, parking::Parking};

use crate::{contracts::Contracts, vitals::Vitals};

/// The name in the store of the fault that last stopped the pipeline.
pub(crate) const STOPPED: &str = "stopped";

pub struct Pipeline {
    pub name: String,
    /// Its name in the state tables.
    pub scope: String,
    pub policy: Policy,
    pub max_event_size: u64,
    pub contracts: Contracts,
    /// An older pending event fails `status --check`.
    pub max_lag: Duration,
    pub source: Arc<dyn Source>,
    pub source_url: Endpoint,
    pub source_database: Option<Database>,
    /// Whether the source is our own outbox, whose rows stay as the archive.
    pub archived: bool,
    /// What a broker source reads.
    pub topics: Vec<String>,
    pub state: Database,
    /// Whether the config names the state database. The relay then sets it up by itself.
    pub separate_state: bool,
    pub routes: Vec<Route>,
    pub vitals: Vitals,
}

/// A sink and what the pipeline knows about it.
pub struct Route {
    pub name: String,
    /// For a sink that is named by its place in the config: a hash that tells it from the others.
    pub identity: Option<String>,
    pub url: Endpoint,
    pub database: Option<Database>,
    pub aggregate_types: Option<Vec<String>>,
    pub deadline: Option<Duration>,
    pub sink: Arc<dyn Sink>,
}

impl Pipeline {
    /// Polling leases stay in the source, where they fence the rows' marks.
    pub fn lease_database(&self) -> &Database {
        let polled = self
            .source_database
            .as_ref()
            .filter(|_| self.source.sharing() == Sharing::Buckets);
        polled.unwrap_or(&self.state)
    }

    /// Of the sinks' names and filters, in any order.
    pub(crate) fn sinks_hash(&self) -> u32 {
        let sinks = BTreeMap::from_iter(self.routes.iter().map(|route| {
            let types = route.aggregate_types.as_ref();
            (&route.name, types.map(BTreeSet::from_iter))
        }));
        xxhash_rust::xxh3::xxh3_64(serde_json::json!(sinks).to_string().as_bytes()) as u32
    }

    pub fn store(&self, lease: Option<Lease>) -> SqlStore {
        SqlStore {
            database: self.state.clone(),
            scope: self.scope.clone(),
            lease,
        }
    }

    pub fn parking(&self, lease: Option<Lease>) -> Parking {
        let sinks = self.routes.iter().map(|route| route.name.clone()).collect();
        Parking {
            database: self.state.clone(),
            scope: self.scope.clone(),
            sinks,
            lease,
        }
    }
}

impl Route {
    /// The sink, if it is a database's inbox.
    pub fn inbox(&self) -> Option<&InboxSink> {
        (&*self.sink as &dyn std::any::Any).downcast_ref()
    }

    pub fn mirror(&self) -> Option<&commitpost_sql::mirror::Mirror> {
        self.inbox()?.mirror()
    }

    /// A message that could not be read has no type, and every sink parks it.
    pub fn wants(&self, event: &Event) -> bool {
        self.aggregate_types.as_ref().is_none_or(|types| {
            event.defect.is_some()
                || event
                    .aggregate_type
                    .as_ref()
                    .is_some_and(|kind| types.contains(kind))
        })
    }
}
