//! The stored position, and all that it takes to tell whether the binlog still continues from it.

use commitpost_core::{Fault, Store};
use serde::{Deserialize, Serialize};

use super::{Gtids, Swaps};
use crate::state::stored;

const NAME: &str = "mysql.position";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BinlogCheckpoint {
    /// Exactly the transactions that are settled. Reading resumes by this alone.
    pub gtids: Gtids,
    /// The outbox table, or `capture`.
    pub reads: String,
    /// The server that the file is on.
    pub server: String,
    pub file: String,
    pub offset: u32,
    /// When the file was made, which tells it from a later one of its name. Times are seconds since
    /// 1970 on the server's clock.
    pub born: u32,
    /// When the last settled transaction committed.
    pub time: u32,
    /// If the server does not log what it replicates: what it had replicated when reading began.
    pub unlogged: Option<String>,
    /// While rows from before the position are due: how far the feed has got with them, at first "".
    pub backlog: Option<String>,
    /// Why the next transaction cannot be read.
    pub obstacle: Option<String>,
    pub swaps: Swaps,
}

impl BinlogCheckpoint {
    pub async fn load(store: &dyn Store) -> Result<Option<Self>, Fault> {
        stored::load(store, NAME, stored::START_OVER).await
    }

    pub async fn save(&self, store: &dyn Store) -> Result<(), Fault> {
        stored::save(store, NAME, self).await
    }

    pub async fn forget(store: &dyn Store) -> Result<(), Fault> {
        stored::forget(store, NAME).await
    }

    /// Whether all of these transactions are settled, and every row from before them.
    pub fn covers(&self, gtids: &Gtids) -> bool {
        self.backlog.is_none() && self.gtids.covers(gtids)
    }

    pub fn place(&self) -> u64 {
        place(&self.file, self.offset)
    }
}

/// The number that a file's name ends in.
pub(super) fn file_number(file: &str) -> u64 {
    let digits = file.rsplit('.').next().unwrap_or_default();
    digits.parse().unwrap_or(0)
}

/// A file and an offset as one number that sorts. It is part of versions, so it can never change.
pub(super) fn place(file: &str, offset: u32) -> u64 {
    file_number(file) << 32 | u64::from(offset)
}
