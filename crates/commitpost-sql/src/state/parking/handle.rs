//! One term's access to a pipeline's parked and spooled events.

use std::{collections::BTreeSet, sync::Mutex};

use commitpost::{
    params,
    sql::{Error, ErrorKind, Value},
};
use commitpost_core::{BUCKETS, Lease};

use super::Features;
use crate::db::Database;

pub struct Parking {
    pub database: Database,
    pub scope: String,
    /// The names of the pipeline's sinks, in the engine's order.
    pub sinks: Vec<String>,
    pub lease: Option<Lease>,
    pub features: Features,
    /// A larger event is not read back.
    pub max_event_size: u64,
    /// The dead letters that this term has read back to send again, and has no answer for.
    pub retrying: Mutex<BTreeSet<i64>>,
}

impl Parking {
    pub(super) fn scope_and_buckets(&self, lease: Option<&Lease>) -> [Value; 2] {
        let buckets = lease.map_or_else(|| (0..BUCKETS).collect(), |lease| lease.buckets.clone());
        params![&self.scope, self.database.dialect().list(buckets)]
    }

    pub(super) fn sink(&self, name: &str) -> Result<usize, Error> {
        self.sinks.iter().position(|sink| sink == name).ok_or_else(|| {
            let text = format!(
                "events are parked for the sink {name:?}, which is no longer in the config. Give \
                 name = {name:?} to the sink that replaces it, or forget them with \
                 `commitpost drop PIPELINE --sink {name}`"
            );
            Error::new(ErrorKind::Statement, text)
        })
    }
}

pub(super) fn hex(hash: u128) -> String {
    format!("{hash:032x}")
}

pub(super) fn unhex(text: &str) -> Result<u128, Error> {
    u128::from_str_radix(text, 16)
        .map_err(|_| Error::new(ErrorKind::Data, "a parked event's hash is damaged"))
}
