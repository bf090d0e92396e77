//! One term on an outbox table: the stream, and what is done to the table behind it.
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
    sql::{Dialect, Error, ErrorKind, Executor, Row},
};
use commitpost_core::{Fault, Position, Read, Reader, Room, Store};
use tokio::time::sleep;

use super::{
    SQL, rebuild,
    rows::{Rows, Unsettled},
};
use crate::{
    db::{Conn, mysql::names},
    source::{
        mysql::binlog::{BinlogTail, Gtids, Server},
        outbox::{Layout, Role, marker, mysql_ids as ids, readers},
    },
};

/// The pause between one fence and the next.
const FENCE_INTERVAL: Duration = Duration::from_millis(500);

/// While no fence is due, the last one is checked once in so many of those pauses.
const CHECK_EVERY: u32 = 20;

/// The ids whose rows one statement counts.
const STRETCH: i64 = 50_000;

pub(super) struct TableReader {
    pub server: Server,
    pub layout: Layout,
    pub tail: BinlogTail<Rows>,
    pub upkeep: Upkeep,
    pub store: Arc<dyn Store>,
    /// Whether a rebuild waits for the stream, so that a drain needs another term.
    pub rebuilds: bool,
}

pub(super) enum Upkeep {
    Nothing,
    Archive(Archive),
    /// The statement that marks or deletes a user's rows.
    AfterAck(String, Unsettled),
}

/// Our own outbox.
pub(super) struct Archive {
    pub pipeline: String,
    pub retention: Duration,
    /// The last fence on record. Below zero if even an empty outbox needs one.
    pub fenced: i64,
    pub drain_fence: Option<Fence>,
}

pub(super) struct Fence {
    id: i64,
    /// Has every transaction that wrote a row up to that id.
    writers: Gtids,
}

impl Fence {
    /// At the highest id, if that is above `after` and its writers end in time. If some id has no
    /// row, it waits for a moment at which no insert is running.
    pub async fn raise(
        server: &Server,
        layout: &Layout,
        after: i64,
    ) -> Result<Option<Self>, Fault> {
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

/// Fails now if rows could be delivered but never changed.
pub(super) async fn after_ack(
    conn: &mut Conn,
    layout: &Layout,
    delete: bool,
) -> Result<String, Error> {
    let (_, change) = marker(Dialect::Mysql, layout, delete)?;
    let id = layout.column(Role::Id).expect("every layout has an id");
    let statement = format!(
        "{change} WHERE {} IN ($1...)",
        Dialect::Mysql.quote(&id.name)
    );
    conn.execute(&statement, &params!["[]"]).await?;
    Ok(statement)
}

impl TableReader {
    async fn keep_fencing(&self, archive: &Archive) -> Result<(), Fault> {
        let (mut fenced, mut round) = (archive.fenced, 0);
        loop {
            sleep(FENCE_INTERVAL).await;
            round = (round + 1) % CHECK_EVERY;
            if let Some(fence) = Fence::raise(&self.server, &self.layout, fenced).await? {
                while !self.tail.has_settled(&fence.writers).await? {
                    sleep(FENCE_INTERVAL / 10).await;
                }
                fenced = self.record(&fence, archive).await?;
            } else if round == 0 && self.retract(archive).await? {
                fenced = 0;
            }
        }
    }

    /// Forgets the last fence if its ids have been given again, and says so.
    async fn retract(&self, archive: &Archive) -> Result<bool, Fault> {
        let (table, pipeline) = (&self.layout.table, &archive.pipeline);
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
    async fn record(&self, fence: &Fence, archive: &Archive) -> Result<i64, Fault> {
        if self.retract(archive).await? {
            return Ok(0);
        }
        if !self.tail.has_swaps() {
            let work = |mut conn: Conn| async move {
                ids::record_fence(&mut conn, &self.layout.table, &archive.pipeline, fence.id).await
            };
            self.server.database.with(work).await?;
        }
        Ok(fence.id)
    }

    async fn keep_table(&self) -> Result<(), Fault> {
        let Upkeep::Archive(archive) = &self.upkeep else {
            return std::future::pending().await;
        };
        let database = &self.server.database;
        tokio::select! {
            result = self.keep_fencing(archive) => result,
            never = readers::keep_pruning(database, &self.layout, archive.retention) => never,
        }
    }
}

#[async_trait]
impl Reader for TableReader {
    async fn read(&self, room: Room) -> Result<Read, Fault> {
        match self.tail.read(room).await? {
            Read::Drained if self.rebuilds => std::future::pending().await,
            read => Ok(read),
        }
    }

    /// A row whose commit is not visible yet is still locked, so the statement waits for it.
    async fn settle(&self, positions: Vec<Position>) -> Result<(), Fault> {
        if let Upkeep::AfterAck(statement, unsettled) = &self.upkeep {
            let id = |at| unsettled.lock().expect("no holder panics").remove(at);
            let ids = &[Dialect::Mysql.list(positions.iter().filter_map(id))];
            let work = |mut conn: Conn| async move { conn.execute(statement, ids).await };
            self.server.database.with(work).await?;
        }
        self.tail.settle(positions).await
    }

    async fn tend(&self) -> Result<(), Fault> {
        tokio::select! {
            result = self.tail.tend() => result,
            result = self.keep_table() => result,
            result = rebuild::until_due(&*self.store, &self.tail, self.rebuilds) => result,
        }
    }

    async fn close(&self) -> Result<(), Fault> {
        self.tail.close().await?;
        if let Upkeep::Archive(archive) = &self.upkeep
            && self.tail.is_drain()
        {
            if let Some(fence) = &archive.drain_fence
                && self.tail.has_settled(&fence.writers).await?
            {
                self.record(fence, archive).await?;
            }
            readers::prune(&self.server.database, &self.layout).await?;
        }
        Ok(())
    }
}
