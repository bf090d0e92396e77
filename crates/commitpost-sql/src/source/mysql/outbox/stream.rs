//! One term on an outbox table: the binlog's stream, and the fences behind it.
//!
//! Our outbox is not marked row by row. A fence shows instead that every id up to some number is
//! settled, which is what pruning waits for, where a refill starts (G6), and what a switch to
//! polling skips. The highest id delivered would not do, since a lower one may commit later. But a
//! writer keeps its ticket locked until it ends. So we read the highest id, wait for the locks on
//! the tickets up to it, and note the server's position: once that is settled, so are those ids.
//!
//! The server draws a ticket's number before it locks the ticket, and a writer can stall between the
//! two for any time. So the locks count only once no id up to the highest can be in that state:
//! either each has its row, or there has been a moment when no statement had the tickets open.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Row},
};
use commitpost_core::{Fault, Reader, Store};
use tokio::time::{sleep, timeout};

use super::{SQL, rebuild, rows::Rows};
use crate::{
    db::{Conn, mysql::names},
    source::{
        log_outbox::OutboxStream,
        mysql::binlog::{BinlogTail, Gtids, Server},
        outbox::{Layout, mysql_ids as ids},
    },
};

/// The pause between one fence and the next.
const FENCE_INTERVAL: Duration = Duration::from_millis(500);

/// While no fence is due, the last one is checked once in so many of those pauses.
const CHECK_EVERY: u32 = 20;

/// The ids whose rows one statement counts.
const STRETCH: i64 = 50_000;

/// How long a drain waits for its fence. Without one it delivers the same, but prunes less.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct BinlogStream {
    pub server: Server,
    pub layout: Layout,
    pub pipeline: String,
    pub tail: BinlogTail<Rows>,
    pub store: Arc<dyn Store>,
    /// Whether a rebuild waits for the stream.
    pub rebuilds: bool,
    /// The fence on record when the term began. Below zero if even an empty outbox needs one.
    pub fenced: i64,
    pub drain_fence: Option<Fence>,
}

pub(super) struct Fence {
    id: i64,
    /// Has every transaction that wrote a row up to that id.
    writers: Gtids,
}

impl Fence {
    pub async fn for_drain(
        server: &Server,
        layout: &Layout,
        after: i64,
    ) -> Result<Option<Self>, Fault> {
        timeout(DRAIN_PATIENCE, Self::raise(server, layout, after))
            .await
            .unwrap_or(Ok(None))
    }

    /// At the highest id, if that is above `after` and its writers end in time. If some id has no
    /// row, it waits for a moment at which no insert is running.
    async fn raise(server: &Server, layout: &Layout, after: i64) -> Result<Option<Self>, Fault> {
        let work = |mut conn: Conn| async move {
            let id = conn.row(SQL, "last_id", &[]).await?.int(0)?;
            if id <= after || ids::lagging_counter(&mut conn).await?.is_some() {
                return Ok(None);
            }
            match outlast_writers(&mut conn, layout, after.max(0), id).await {
                Err(error) if error.kind == ErrorKind::Contention => Ok(None),
                other => other.map(|()| Some(id)),
            }
        };
        let Some(id) = server.database.with(work).await? else {
            return Ok(None);
        };
        // A transaction lets go of its locks a moment before it counts as executed.
        server.watermark("").await?;
        let writers = server.executed().await?;
        Ok(Some(Self { id, writers }))
    }
}

/// Returns when no row with an id above `after` and up to `last` can commit any more.
async fn outlast_writers(
    conn: &mut Conn,
    layout: &Layout,
    mut after: i64,
    last: i64,
) -> Result<(), Error> {
    // This first wait proves nothing, but without it any open writer would look like a gap.
    conn.rows(SQL, "outlast_tickets", &params![after, last])
        .await?;
    let mut has_gap = false;
    while after < last && !is_quiet(conn, layout).await? {
        if has_gap {
            sleep(FENCE_INTERVAL / 10).await;
            continue;
        }
        let end = last.min(after.saturating_add(STRETCH));
        let rows = conn.row(SQL, "count_rows", &params![after, end]).await?;
        has_gap = rows.int(0)? < end - after;
        if !has_gap {
            after = end;
        }
    }
    conn.rows(SQL, "outlast_tickets", &params![after, last])
        .await
        .map(drop)
}

/// Whether no statement has the tickets open. A table that is not listed proves nothing, since the
/// server also leaves out those that the user may not see.
async fn is_quiet(conn: &mut Conn, layout: &Layout) -> Result<bool, Error> {
    let database = names::table(&layout.table).0.unwrap_or_default();
    let show = SQL
        .get(Dialect::Mysql, "ticket_users")
        .replace("{database}", &Dialect::Mysql.quote(&database));
    let listed = conn.script_rows(&show).await?;
    let is_unused = |row: &Row| matches!(row.text(2), Ok("0"));
    Ok(!listed.is_empty() && listed.iter().all(is_unused))
}

impl BinlogStream {
    /// Forgets the last fence if its ids have been given again, and says so.
    async fn retract(&self) -> Result<bool, Fault> {
        let (table, pipeline) = (&self.layout.table, &self.pipeline);
        let work = |mut conn: Conn| async move {
            let reused = ids::are_reused(&mut conn, table, pipeline).await?;
            if reused {
                ids::forget_fence(&mut conn, table, pipeline).await?;
            }
            Ok(reused)
        };
        self.server.database.with(work).await
    }

    /// Puts a settled fence on record, and gives the id from which to raise the next. It proves
    /// nothing of rows that a swap has brought, nor if it was raised from a fence that is wrong.
    async fn record(&self, fence: &Fence) -> Result<i64, Fault> {
        if self.retract().await? {
            return Ok(0);
        }
        if !self.tail.has_swaps() {
            let work = |mut conn: Conn| async move {
                ids::record_fence(&mut conn, &self.layout.table, &self.pipeline, fence.id).await
            };
            self.server.database.with(work).await?;
        }
        Ok(fence.id)
    }
}

#[async_trait]
impl OutboxStream for BinlogStream {
    fn tail(&self) -> &dyn Reader {
        &self.tail
    }

    async fn keep_fencing(&self) -> Result<(), Fault> {
        let (mut fenced, mut round) = (self.fenced, 0);
        loop {
            sleep(FENCE_INTERVAL).await;
            round = (round + 1) % CHECK_EVERY;
            if let Some(fence) = Fence::raise(&self.server, &self.layout, fenced).await? {
                while !self.tail.has_settled(&fence.writers).await? {
                    sleep(FENCE_INTERVAL / 10).await;
                }
                fenced = self.record(&fence).await?;
            } else if round == 0 && self.retract().await? {
                fenced = 0;
            }
        }
    }

    async fn finish_drain(&self) -> Result<bool, Fault> {
        if let Some(fence) = &self.drain_fence
            && self.tail.has_settled(&fence.writers).await?
        {
            self.record(fence).await?;
        }
        Ok(self.tail.is_drain())
    }

    async fn until_rebuild(&self) -> Result<(), Fault> {
        rebuild::until_due(&*self.store, &self.tail, self.rebuilds).await
    }
}
