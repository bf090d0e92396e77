//! The stored position, and all that it takes to tell whether the log still continues from it.

use commitpost_core::{Fault, Store};
use serde::{Deserialize, Serialize};

use super::publication::PublicationStamp;
use crate::{db::postgres::replication::Lsn, state::stored};

const NAME: &str = "postgres.position";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotCheckpoint {
    pub system: String,
    pub timeline: u32,
    pub slot: String,
    pub publication: String,
    pub stamp: PublicationStamp,
    /// Every transaction that committed before this is settled. None while the slot is being made.
    pub lsn: Option<Lsn>,
    /// When the last settled transaction committed: milliseconds since 1970 on the server's clock.
    pub time: i64,
    /// While rows from before the slot are due: how far the feed has got with them, at first "".
    pub backlog: Option<String>,
}

impl SlotCheckpoint {
    pub async fn load(store: &dyn Store) -> Result<Option<Self>, Fault> {
        stored::load(store, NAME, stored::START_OVER).await
    }

    pub async fn save(&self, store: &dyn Store) -> Result<(), Fault> {
        stored::save(store, NAME, self).await
    }

    pub async fn forget(store: &dyn Store) -> Result<(), Fault> {
        stored::forget(store, NAME).await
    }
}
