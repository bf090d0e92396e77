//! What a term may keep in the state database for sinks and keys that lag, and when that changes.
//!
//! The spool is used only under a lease. Relays that share a broker's partitions have none on their
//! keys, so one of them holds a lease on the whole spool. The others stand by while it is in use or
//! when they need it, and the broker then gives their partitions to that one.

use std::{sync::atomic::Ordering, time::Duration};

use commitpost_core::{BUCKETS, Fault, Lease, Sharing, engine::Isolation};
use commitpost_sql::state::{
    lease::BEAT,
    parking::{Features, Parking, spool},
};
use tokio::time::sleep;

use super::Run;
use crate::{operations::Relays, route::Route};

/// Spooling takes the other relays' partitions away, so it must not start for a passing burst.
const SHARED_PATIENCE: Duration = Duration::from_secs(5);

/// Time enough for the holder of the lease to get the partitions and start spooling.
const LEAST_YIELD: Duration = Duration::from_secs(30);

/// What decides whether a term may spool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Conditions {
    pub features: Features,
    /// A relay of the first release would refuse to take over buckets with spooled events.
    has_older_relay: bool,
    has_company: bool,
}

impl Conditions {
    /// What keeps every sink from spooling, with the remedy.
    pub fn hindrance(self) -> Option<&'static str> {
        if !self.features.writes_spool {
            Some(
                "it cannot spool. Run `commitpost init URL` on the state database, and grant the \
                 relay its rights on the tables `spool` and `spool_parts`",
            )
        } else if self.has_older_relay {
            Some("it will not spool until the relays of the first release have stopped")
        } else {
            None
        }
    }

    /// Whether a new term could do something that this one cannot.
    pub fn is_short_of(self, other: Self) -> bool {
        self.features != other.features || (self.has_older_relay && !other.has_older_relay)
    }
}

impl Run {
    pub(super) async fn conditions(&self) -> Result<Conditions, Fault> {
        let live = Relays::of(&self.pipeline).await?.live;
        Ok(Conditions {
            features: self.pipeline.features().await?,
            has_older_relay: live.iter().any(|(_, note)| note.outline.is_none()),
            has_company: live.len() > 1,
        })
    }

    pub(super) fn isolation(
        &self,
        route: &Route,
        conditions: Conditions,
        lease: Option<&Lease>,
    ) -> Isolation {
        let lease = lease.filter(|_| conditions.hindrance().is_none());
        let buckets = lease.map_or(0, |lease| lease.buckets.len() as u64);
        let is_shared = self.pipeline.source.sharing() == Sharing::Assigned;
        Isolation {
            stores_waits: conditions.features.stores_waits,
            max_spool: (route.isolation.max_spool.div_ceil(BUCKETS.into())) * buckets,
            source_passes_keys: self.pipeline.polls(),
            window: self.pipeline.source.window(),
            patience: SHARED_PATIENCE * u32::from(is_shared && conditions.has_company),
            retries_with_others: route.inbox().is_some_and(|inbox| inbox.has_trial()),
            ..route.isolation.clone()
        }
    }

    /// Whether this relay must leave the source to the one that holds the spool's lease.
    pub(super) async fn must_yield(&self, parking: &Parking) -> Result<bool, Fault> {
        Ok(parking.lease.is_none() && self.is_spool_in_use().await?)
    }

    /// Returns once there is no more reason to.
    pub(super) async fn keep_yielding(&self) -> Result<(), Fault> {
        if self.needs_spool.swap(false, Ordering::Relaxed) {
            sleep(LEAST_YIELD).await;
        }
        while self.is_spool_in_use().await? {
            sleep(BEAT).await;
        }
        Ok(())
    }

    pub(super) async fn is_spool_in_use(&self) -> Result<bool, Fault> {
        let scope = &self.pipeline.scope;
        let look = |mut conn| async move { spool::is_in_use(&mut conn, scope, None).await };
        self.pipeline.state.with(look).await
    }
}
