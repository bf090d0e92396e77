//! Who may read which keys.
//!
//! Each relay keeps one row alive on the database's clock, and owns buckets for as long as that row
//! lives. Time decides only when a bucket may be taken. Safety (G3) rests on the fence: every term
//! starts by writing a new number to its buckets, and whatever a term stores is written in a
//! transaction that first locks those rows and finds its number still there. So once [`Member::claim`]
//! returns, no earlier term can park an event or move a position, and the holds that the new term
//! loads are complete. A relay that wakes from a freeze can still publish what it had read, but only
//! in order from a point that it knew to be delivered, which makes late duplicates and nothing worse.

use std::time::Duration;

use commitpost::{
    params,
    sql::{Error, ErrorKind, Executor, Row, Statements},
};
use commitpost_core::{BUCKETS, Fault, Lease, Sharing};
use jiff::Timestamp;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::{Conn, Database};

const SQL: Statements = Statements(include_str!("lease.sql"));

/// How often a relay shows that it is alive, and looks for leases to take.
pub const BEAT: Duration = Duration::from_millis(750);

/// How long after its last beat a relay's leases may be taken.
const LIFETIME_MILLIS: i64 = 3000;

/// The bucket of an aggregate id, or of the id of an event without one. The outbox trigger and the
/// polling query compute the same in SQL.
pub fn bucket_of(key: &[u8]) -> u8 {
    Sha256::digest(key)[0] % BUCKETS
}

/// One relay among those that run a pipeline.
pub struct Member {
    database: Database,
    scope: String,
    owner: String,
    sharing: Sharing,
}

/// What a beat found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Unchanged,
    /// There are buckets to take or to hand over.
    Rebalance,
    /// Another relay has taken a bucket.
    Lost,
}

impl Member {
    /// `sinks` is a hash of who gets which events. It goes into the owner's name, behind the time.
    pub fn new(database: Database, scope: &str, sharing: Sharing, sinks: u32) -> Self {
        let (born, random) = (Timestamp::now().as_millisecond(), Uuid::new_v4().simple());
        Self {
            database,
            scope: scope.to_owned(),
            owner: format!("{born:012x}-{random}/{sinks:08x}"),
            sharing,
        }
    }

    /// Takes this relay's share, which may be nothing, under a new fence, and frees the rest.
    pub async fn claim(&self) -> Result<Lease, Fault> {
        let work = |mut conn: Conn| async move {
            self.show_life(&mut conn, "{}").await?;
            conn.begin().await?;
            let rows = lock(&mut conn, &self.scope).await?;
            let live = live(&mut conn, &self.scope).await?;
            // The clock keeps fences rising even if these tables are made anew.
            let mut fence = 0;
            for row in &rows {
                fence = fence.max(row.int(2)? + 1).max(row.int(3)?);
            }
            let lease = Lease {
                scope: self.scope.clone(),
                owner: self.owner.clone(),
                buckets: self.share(&rows, live)?,
                fence,
            };
            conn.run(SQL, "give_up", &params![&self.scope, &self.owner])
                .await?;
            take(&mut conn, &lease).await?;
            conn.run(SQL, "sweep", &params![&self.scope]).await?;
            conn.commit().await?;
            Ok(lease)
        };
        self.database.with(work).await
    }

    /// Renews the lease and compares it with what this relay should have now.
    pub async fn beat(&self, lease: &Lease, note: &str) -> Result<Standing, Fault> {
        let work = |mut conn: Conn| async move {
            conn.deadline = Duration::from_secs(10);
            self.show_life(&mut conn, note).await?;
            let rows = conn.rows(SQL, "read", &params![&self.scope]).await?;
            let live = live(&mut conn, &self.scope).await?;
            let mine = |row: &&Row| {
                row.opt_text(1).ok().flatten() == Some(&self.owner)
                    && row.int(2).ok() == Some(lease.fence)
            };
            Ok(if rows.iter().filter(mine).count() != lease.buckets.len() {
                Standing::Lost
            } else if self.share(&rows, live)? != lease.buckets {
                Standing::Rebalance
            } else {
                Standing::Unchanged
            })
        };
        self.database.with(work).await
    }

    /// Whether this relay takes nothing because the others have other sinks.
    pub async fn is_outranked(&self) -> Result<bool, Fault> {
        let work = |mut conn: Conn| async move {
            let rows = conn.rows(SQL, "read", &params![&self.scope]).await?;
            self.is_in_line(&rows, &live(&mut conn, &self.scope).await?)
        };
        Ok(!self.database.with(work).await?)
    }

    /// An event is settled for all of one relay's sinks. If keys went to and fro between relays with
    /// different sinks, as in a rolling restart, a sink that only some have would get gaps. So the
    /// sinks that count are those of the live relay that last took buckets, or else of the oldest.
    fn is_in_line(&self, rows: &[Row], live: &[String]) -> Result<bool, Error> {
        let mut latest = None;
        for row in rows {
            let holder = row.opt_text(1)?;
            if let Some(holder) = live.iter().find(|owner| Some(owner.as_str()) == holder) {
                latest = latest.max(Some((row.int(2)?, holder)));
            }
        }
        let leader = latest.map(|(_, holder)| holder).or(live.iter().min());
        Ok(leader.is_none_or(|leader| self.agrees_with(leader)))
    }

    fn agrees_with(&self, other: &str) -> bool {
        other.rsplit('/').next() == self.owner.rsplit('/').next()
    }

    /// Frees this relay's buckets at once.
    pub async fn leave(&self) -> Result<(), Fault> {
        let work = |mut conn: Conn| async move {
            conn.run(SQL, "leave", &params![&self.scope, &self.owner])
                .await
                .map(drop)
        };
        self.database.with(work).await
    }

    async fn show_life(&self, conn: &mut Conn, note: &str) -> Result<u64, Error> {
        conn.run(
            SQL,
            "beat",
            &params![&self.scope, &self.owner, LIFETIME_MILLIS, note],
        )
        .await
    }

    /// The buckets that are this relay's by right and that no other live relay still holds.
    fn share(&self, rows: &[Row], live: Vec<String>) -> Result<Vec<u8>, Error> {
        if !self.is_in_line(rows, &live)? {
            return Ok(Vec::new());
        }
        let others: Vec<_> = live.iter().filter(|owner| **owner != self.owner).collect();
        let peers = Vec::from_iter(others.iter().filter(|owner| self.agrees_with(owner)));
        let rank = peers.iter().filter(|owner| ****owner < self.owner).count();
        let mut free = Vec::new();
        for row in rows {
            let holder = row.opt_text(1)?;
            if !others.iter().any(|other| Some(other.as_str()) == holder) {
                free.push(row.int(0)? as u8);
            }
        }
        match self.sharing {
            Sharing::Buckets => {
                free.retain(|&bucket| usize::from(bucket) % (peers.len() + 1) == rank)
            }
            Sharing::Single if free.len() == rows.len() => {}
            Sharing::Single | Sharing::Assigned => free.clear(),
        }
        Ok(free)
    }
}

/// Copies a lease to a state database that is not where the lease lives, to fence writes there too.
pub async fn copy_to(state: &Database, lease: &Lease) -> Result<(), Fault> {
    let work = |mut conn: Conn| async move {
        conn.begin().await?;
        lock(&mut conn, &lease.scope).await?;
        take(&mut conn, lease).await?;
        conn.commit().await
    };
    state.with(work).await
}

/// Starts a transaction during which the lease cannot be taken, or fails if it has been.
pub async fn begin_fenced(conn: &mut Conn, lease: Option<&Lease>) -> Result<(), Error> {
    conn.begin().await?;
    let Some(lease) = lease else { return Ok(()) };
    let held = conn
        .rows(
            SQL,
            "hold",
            &params![&lease.scope, &lease.owner, lease.fence],
        )
        .await?;
    if held.len() == lease.buckets.len() {
        Ok(())
    } else {
        Err(lost())
    }
}

pub(crate) fn lost() -> Error {
    Error::new(ErrorKind::Contention, "another relay has taken over")
}

/// The relays that are running a pipeline.
pub async fn live(conn: &mut Conn, scope: &str) -> Result<Vec<String>, Error> {
    let rows = conn.rows(SQL, "live", &params![scope]).await?;
    rows.iter().map(|row| Ok(row.text(0)?.to_owned())).collect()
}

/// Whether a relay runs the pipeline, or may only be resting for this long between two terms.
pub async fn is_attended(conn: &mut Conn, scope: &str, rest: Duration) -> Result<bool, Error> {
    let millis = i64::try_from(rest.as_millis()).unwrap_or(i64::MAX);
    let count = conn
        .row(SQL, "count_recent", &params![scope, millis])
        .await?;
    Ok(count.int(0)? > 0)
}

/// The note that each running relay left with its last beat.
pub async fn notes(conn: &mut Conn, scope: &str) -> Result<Vec<String>, Error> {
    let rows = conn.rows(SQL, "live", &params![scope]).await?;
    rows.iter().map(|row| Ok(row.text(1)?.to_owned())).collect()
}

async fn lock(conn: &mut Conn, scope: &str) -> Result<Vec<Row>, Error> {
    let dialect = conn.dialect();
    let seed = SQL
        .get(dialect, "seed")
        .replace("{rows}", &dialect.tuples(2, BUCKETS.into()));
    let rows: Vec<_> = (0..BUCKETS)
        .flat_map(|bucket| params![scope, bucket])
        .collect();
    conn.execute(&seed, &rows).await?;
    conn.rows(SQL, "lock", &params![scope]).await
}

async fn take(conn: &mut Conn, lease: &Lease) -> Result<u64, Error> {
    let buckets = conn.dialect().list(lease.buckets.clone());
    conn.run(
        SQL,
        "take",
        &params![&lease.scope, &lease.owner, lease.fence, buckets],
    )
    .await
}
