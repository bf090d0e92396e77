//! One term on an outbox table: the stream, and what is done to the table behind it.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use async_trait::async_trait;
use commitpost::{
    params,
    sql::{Dialect, Error, Executor},
};
use commitpost_core::{Fault, Position, Read, Reader, Room};
use tokio::time::sleep;

use super::{
    SQL,
    fence::Fence,
    rows::{Rows, Written},
};
use crate::{
    db::{Conn, Database},
    source::{
        outbox::{Layout, Role, marker, readers},
        postgres::log::SlotTail,
    },
};

/// The pause between one fence and the next.
const FENCE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct TableReader {
    pub database: Database,
    pub layout: Layout,
    pub tail: SlotTail<Rows>,
    pub upkeep: Upkeep,
}

pub(super) enum Upkeep {
    Nothing,
    Archive(Archive),
    AfterAck(AfterAck),
}

/// Our own outbox.
pub(super) struct Archive {
    pub pipeline: String,
    pub retention: Duration,
    /// Whether even an empty outbox needs a fence, to end a switch from polling.
    pub fence_is_due: bool,
    /// A fence that was firm before a drain's end was written to the log.
    pub drain_fence: Option<Fence>,
}

/// Marks or deletes the settled rows of a user's table.
pub(super) struct AfterAck {
    statement: String,
    unsettled: Mutex<HashMap<Position, Written>>,
}

impl AfterAck {
    /// Fails now if the rows could be delivered but never changed.
    pub async fn new(conn: &mut Conn, layout: &Layout, delete: bool) -> Result<Self, Error> {
        let (_, change) = marker(Dialect::Postgres, layout, delete)?;
        let id = layout.column(Role::Id).expect("every layout has an id");
        let id = Dialect::Postgres.quote(&id.name);
        let statement = format!("{change} WHERE {id} = ANY($1)");
        conn.execute(&statement, &params!["{}"]).await?;
        Ok(Self {
            statement,
            unsettled: Mutex::default(),
        })
    }

    fn unsettled(&self) -> MutexGuard<'_, HashMap<Position, Written>> {
        self.unsettled.lock().expect("no holder panics")
    }

    /// A row that is not found may be gone, or its commit may still be waiting for a standby.
    async fn apply(&self, mut conn: Conn, positions: &[Position]) -> Result<(), Error> {
        let rows = positions
            .iter()
            .filter_map(|at| self.unsettled().remove(at));
        let (ids, mut xids): (Vec<_>, Vec<_>) = rows.map(|row| (row.id, row.xid)).unzip();
        let ids = [Dialect::Postgres.list(ids)];
        if conn.execute(&self.statement, &ids).await? < positions.len() as u64 {
            xids.dedup();
            let xids = [Dialect::Postgres.list(xids.into_iter().flatten())];
            while conn.row(SQL, "any_committing", &xids).await?.int(0)? != 0 {
                sleep(Duration::from_millis(50)).await;
            }
            conn.execute(&self.statement, &ids).await?;
        }
        Ok(())
    }
}

impl TableReader {
    async fn keep_fencing(&self, archive: &Archive) -> Result<(), Fault> {
        let mut due = archive.fence_is_due;
        loop {
            sleep(FENCE_INTERVAL).await;
            if let Some(fence) = Fence::raise(&self.database, &archive.pipeline, due).await? {
                fence.until_firm(&self.database).await?;
                self.tail.catch_up().await?;
                self.record(&fence, archive).await?;
                due = false;
            }
        }
    }

    async fn record(&self, fence: &Fence, archive: &Archive) -> Result<(), Fault> {
        self.tail.check_tables().await?;
        let recording = fence.record(&self.database, &self.layout.table, &archive.pipeline);
        recording.await
    }
}

#[async_trait]
impl Reader for TableReader {
    async fn read(&self, room: Room) -> Result<Read, Fault> {
        let read = self.tail.read(room).await?;
        if let (Upkeep::AfterAck(after), Read::Records(records)) = (&self.upkeep, &read) {
            let written = self.tail.feed().await.written.replace(Vec::new());
            let positions = records.iter().map(|record| record.position);
            (after.unsettled()).extend(positions.zip(written.unwrap_or_default()));
        }
        Ok(read)
    }

    async fn settle(&self, positions: Vec<Position>) -> Result<(), Fault> {
        if let Upkeep::AfterAck(after) = &self.upkeep {
            let apply = |conn| after.apply(conn, &positions);
            self.database.with(apply).await?;
        }
        self.tail.settle(positions).await
    }

    async fn tend(&self) -> Result<(), Fault> {
        let Upkeep::Archive(archive) = &self.upkeep else {
            return self.tail.tend().await;
        };
        tokio::select! {
            result = self.tail.tend() => result,
            result = self.keep_fencing(archive) => result,
            never = readers::keep_pruning(&self.database, &self.layout, archive.retention) => never,
        }
    }

    async fn close(&self) -> Result<(), Fault> {
        self.tail.close().await?;
        if let Upkeep::Archive(archive) = &self.upkeep
            && self.tail.has_drained()
        {
            if let Some(fence) = &archive.drain_fence {
                self.record(fence, archive).await?;
            }
            readers::prune(&self.database, &self.layout).await?;
        }
        Ok(())
    }
}
