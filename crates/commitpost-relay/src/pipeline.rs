//! A pipeline as its config describes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use commitpost_core::{Endpoint, Event, Lease, Sharing, Sink, Source, engine::Policy};
use commitpost_sql::{Database, SqlStore, inbox::InboxSink, lease::Setup, parking::Parking};
use serde_json::{Value, json};

use crate::{contracts::Contracts, vitals::Vitals};

/// The name in the store of the fault that last stopped the pipeline.
pub(crate) const STOPPED: &str = "stopped";

/// The name in the store of the time at which a relay last said goodbye.
pub(crate) const LEFT: &str = "left";

pub struct Pipeline {
    pub name: String,
    /// Its name in the state tables.
    pub scope: String,
    pub policy: Policy,
    pub max_event_size: u64,
    pub contracts: Contracts,
    /// An older pending event fails `status --check`.
    pub max_lag: Duration,
    /// With no relay running, an older pending event fails `status --check`.
    pub max_unattended: Duration,
    /// The longest that the source may take to notice an event, or to record its position.
    pub source_rhythm: Duration,
    /// Those of the source's settings that choose its events.
    pub source_place: Value,
    /// The config's pipelines that read a database's log, this one included if it does.
    pub tailing: Vec<String>,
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
    /// Those of its settings that say where events go, and in what form. It can hold a secret.
    pub place: Value,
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

    /// The order of the sinks does not count.
    pub(crate) fn setup(&self) -> Setup {
        let hash = |value: Value| xxhash_rust::xxh3::xxh3_64(value.to_string().as_bytes()) as u32;
        let filters = BTreeMap::from_iter(self.routes.iter().map(|route| {
            let types = route.aggregate_types.as_ref();
            (&route.name, types.map(BTreeSet::from_iter))
        }));
        let places =
            BTreeMap::from_iter(self.routes.iter().map(|route| (&route.name, &route.place)));
        // Relays that find each other's leases in the source have the same one, by any address.
        let holds_leases =
            (self.source_database.as_ref()).is_some_and(|source| source.is(self.lease_database()));
        let address = (!holds_leases).then(|| address(&self.source_url));
        Setup {
            places: hash(json!([address, self.polls(), self.source_place, places])),
            sinks: hash(json!(filters)),
        }
    }

    /// What it reads and where it delivers, for people.
    pub(crate) fn outline(&self) -> String {
        let sinks = Vec::from_iter(self.routes.iter().map(|route| route.url.to_string()));
        let table = self.source_place["table"].as_str();
        let table = table.map(|name| format!("{name} in ")).unwrap_or_default();
        format!("from {table}{} to {}", self.source_url, sinks.join(", "))
    }

    /// The longest that a relay which keeps failing goes without being heard from.
    pub(crate) fn longest_rest(&self) -> Duration {
        self.policy.backoff_max + Duration::from_secs(15)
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
            retrying: Default::default(),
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

/// The same for two URLs that differ only in credentials, or in the order of their hosts.
pub(crate) fn address(url: &Endpoint) -> Value {
    match (url.scheme(), url.url()) {
        ("file" | "sqlite", _) => {
            let path = url
                .path()
                .ok()
                .and_then(|path| std::path::absolute(path).ok());
            json!(path.map(|path| path.to_string_lossy().into_owned()))
        }
        ("http" | "https", Ok(whole)) => json!([url.to_string(), whole.path(), whole.query()]),
        _ => {
            let shown = url.to_string();
            let place = shown.split_once("://").map_or(&*shown, |(_, place)| place);
            let (hosts, path) = place.split_once('/').unwrap_or((place, ""));
            json!([BTreeSet::from_iter(hosts.split(',')), path])
        }
    }
}
