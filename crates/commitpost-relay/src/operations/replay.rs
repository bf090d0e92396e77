//! Asking for a replay. `run::replay` carries it out.

use commitpost_core::{Event, Fault, Store};
use commitpost_sql::{
    sink::inbox::recall,
    source::outbox::Entry,
    state::{Selector, lease},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{pipeline::Pipeline, route::Route};

/// What the names of waiting and of finished replays start with, in the store.
pub(crate) const WAITING: &str = "replay/";
pub(crate) const FINISHED: &str = "replayed/";

/// A request and its progress, in their stored form.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replay {
    /// Microseconds since 1970, at the request.
    pub id: u64,
    pub selector: Selector,
    /// None means all of them.
    pub sink: Option<String>,
    /// The archive rows that are left have ids above `after`, up to `last`.
    pub after: i64,
    pub last: i64,
    /// The events that it selected at the request, and those that it has got through.
    pub events: u64,
    pub done: u64,
}

impl Replay {
    /// Looks at the archive and records nothing. The texts are warnings.
    pub async fn plan(
        pipeline: &Pipeline,
        selector: Selector,
        sink: Option<String>,
        all: &[Pipeline],
    ) -> Result<(Self, Vec<String>), Fault> {
        let archive = pipeline.archive().await?;
        let live = |mut conn| async move { lease::live(&mut conn, &pipeline.scope).await };
        // A running relay may have delivered rows that are not on record yet.
        let last = match pipeline.lease_database().with(live).await?.is_empty() {
            true => archive.last_behind(false).await?,
            false => archive.last_row().await?,
        };
        let replay = Self {
            id: Timestamp::now().as_microsecond() as u64,
            events: archive.count(&selector, last).await?,
            selector,
            sink,
            after: 0,
            last,
            done: 0,
        };
        let (mut after, mut oldest) = (0, None);
        while oldest.is_none() && after < last {
            let page = archive.page(&replay.selector, &mut after, last).await?;
            oldest = page.iter().filter_map(|entry| entry.event.time).min();
        }
        let mut warnings = Vec::new();
        for route in pipeline.routes.iter().filter(|route| replay.is_for(route)) {
            let behind = all
                .iter()
                .filter(|other| other.reads(route))
                .flat_map(|other| &other.routes);
            for route in std::iter::once(route).chain(behind) {
                warnings.extend(beyond_horizon(route, oldest).await);
            }
        }
        Ok((replay, warnings))
    }

    pub async fn record(&self, pipeline: &Pipeline) -> Result<(), Fault> {
        pipeline
            .store(None)
            .put(&self.name(WAITING), &self.stored())
            .await
    }

    /// In the order of their requests.
    pub async fn waiting(pipeline: &Pipeline) -> Result<Vec<Self>, Fault> {
        Self::list(pipeline, WAITING).await
    }

    /// Returns the replays that it called off.
    pub async fn cancel(pipeline: &Pipeline) -> Result<Vec<Self>, Fault> {
        let (store, mut cancelled) = (pipeline.store(None), Vec::new());
        for replay in Self::waiting(pipeline).await? {
            let name = replay.name(WAITING);
            while let Some(old) = store.get(&name).await? {
                if store.swap(&name, Some(&old), None).await? {
                    cancelled.push(Self::read(&old)?);
                }
            }
        }
        Ok(cancelled)
    }

    pub(crate) async fn list(pipeline: &Pipeline, prefix: &str) -> Result<Vec<Self>, Fault> {
        let stored = pipeline.store(None).list(prefix).await?;
        stored.iter().map(|(_, text)| Self::read(text)).collect()
    }

    pub(crate) fn read(text: &str) -> Result<Self, Fault> {
        serde_json::from_str(text)
            .map_err(|error| Fault::fatal(format!("a recorded replay is damaged: {error}")))
    }

    pub(crate) fn name(&self, prefix: &str) -> String {
        format!("{prefix}{:020}", self.id)
    }

    pub(crate) fn stored(&self) -> String {
        serde_json::to_string(self).expect("a replay is plain data")
    }

    pub(crate) fn is_for(&self, route: &Route) -> bool {
        self.sink.as_ref().is_none_or(|sink| *sink == route.name)
    }

    pub(crate) fn covers(&self, route: &Route, Entry { row, event, .. }: &Entry) -> bool {
        self.is_for(route) && *row <= self.last && self.selector.selects(event)
    }

    /// The event marked with this replay's id, so that a broker does not drop it as a retry of its
    /// first delivery.
    pub(crate) fn copy(&self, event: &Event) -> Event {
        let mut event = event.clone();
        event.replay = self.id;
        event
    }
}

async fn beyond_horizon(route: &Route, oldest: Option<Timestamp>) -> Option<String> {
    let (consumer, oldest) = (route.inbox()?.consumer(), oldest?);
    let read = |mut conn| async move { recall::horizon(&mut conn, consumer).await };
    match route.database.as_ref()?.with(read).await {
        Ok(horizon) => horizon.filter(|&horizon| oldest <= horizon).map(|horizon| {
            format!(
                "the replay starts at {oldest:.0}, beyond the horizon of consumer {consumer:?}, which \
                 has forgotten what it applied until {horizon:.0}. Older events can become its dead \
                 letters. Narrow it with --since, or rebuild with `commitpost inbox reset`"
            )
        }),
        Err(fault) => Some(format!("cannot read the horizon of consumer {consumer:?}: {fault}")),
    }
}
