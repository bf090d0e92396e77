//! The first load, in the snapshot that was exported with the slot.
//!
//! Its transaction holds back vacuum and blocks DDL, and all that queues behind that. So it is given
//! up as soon as someone waits for it or the sinks stall, and the next term goes on in chunks.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use commitpost::{
    params,
    sql::{Error, ErrorKind},
};
use commitpost_core::{Fault, Room};
use jiff::Timestamp;
use postgres_protocol::escape::escape_literal;

use super::{
    SQL,
    catalog::{Catalog, query_one},
    copy::{self, Locked, Scan},
};
use crate::{
    db::{Database, postgres::Session},
    source::{
        capture::{ChangeStamp, RowChunk, Snapshot},
        postgres::log::Slot,
    },
};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_STALL: Duration = Duration::from_secs(60);

pub(super) struct SlotSnapshot {
    database: Database,
    session: Session,
    stamp: ChangeStamp,
    /// Those not begun, by name.
    tables: HashMap<String, Locked>,
    scan: Option<Scan>,
    pub usage: Arc<Usage>,
}

pub(super) struct Usage {
    backend: i64,
    last_read: Mutex<Instant>,
}

impl SlotSnapshot {
    /// `stamp` is the slot's starting point. This fails if a table was altered since then.
    pub async fn open(
        slot: &Slot,
        catalog: &Catalog,
        snapshot: &str,
        stamp: ChangeStamp,
    ) -> Result<Self, Error> {
        let session = copy::connect(slot.target()).await?;
        let (client, snapshot) = (&session.client, escape_literal(snapshot));
        let import =
            format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {snapshot}");
        copy::script(client, &import).await?;
        let mut tables = HashMap::new();
        for table in &catalog.tables {
            let locked = Locked::new(client, catalog, table).await?;
            locked.try_columns(client).await?;
            if query_one(client, "rewritten", &params![table.oid])
                .await?
                .int(0)?
                != 0
            {
                let text = format!("{} has just been rewritten", table.name);
                return Err(Error::new(ErrorKind::Contention, text));
            }
            tables.insert(table.name.clone(), locked);
        }
        let backend = query_one(client, "backend", &[]).await?;
        let time = Timestamp::from_microsecond(backend.int(1)?).ok();
        Ok(Self {
            database: slot.database.clone(),
            usage: Arc::new(Usage {
                backend: backend.int(0)?,
                last_read: Mutex::new(Instant::now()),
            }),
            stamp: ChangeStamp { time, ..stamp },
            session,
            tables,
            scan: None,
        })
    }

    async fn read(&mut self, table: &str, room: Room) -> Result<RowChunk, Error> {
        if let Some(locked) = self.tables.remove(table) {
            self.scan = Some(locked.scan(&self.session, None, None).await?);
        }
        let scan = self.scan.as_mut().expect("each table is read once");
        let rows = scan.next(room).await?;
        *self.usage.last_read.lock().expect("no holder panics") = Instant::now();
        Ok(rows)
    }
}

#[async_trait]
impl Snapshot for SlotSnapshot {
    fn stamp(&self) -> ChangeStamp {
        self.stamp
    }

    async fn next(&mut self, table: &str, room: Room) -> Result<RowChunk, Fault> {
        let rows = self.read(table, room).await;
        rows.map_err(|error| self.database.fault(error))
    }
}

/// Returns if the snapshot should be given up, and never once it is finished.
pub(super) async fn until_in_the_way(
    database: &Database,
    usage: &Weak<Usage>,
) -> Result<(), Fault> {
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        let Some(usage) = usage.upgrade() else {
            return std::future::pending().await;
        };
        let backend = &params![usage.backend];
        let cause = if database.int(SQL, "is_blocking", backend).await? != 0 {
            "another session waits for its locks"
        } else if usage.last_read.lock().expect("no holder panics").elapsed() > LONGEST_STALL {
            "it has stalled"
        } else {
            continue;
        };
        tracing::info!("the snapshot goes on in chunks, as {cause}");
        return Ok(());
    }
}
