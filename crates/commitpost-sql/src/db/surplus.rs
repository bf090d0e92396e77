//! Keeps the first rows of a result, and says when the rest is not worth waiting for.
//!
//! A statement can limit its rows but not their bytes, and the only sure way to stop a server that is
//! sending is to hang up. That costs a login, so a small surplus is let go by.

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use commitpost::sql::Row;
use tokio::time::sleep;

use super::net::Meter;

const LOOK: Duration = Duration::from_millis(100);
const TOLERATED_BYTES: usize = 256 << 10;

/// Returns once so much more has crossed, and for so long, that a new connection would cost less.
pub(crate) async fn until_wasteful(meter: &Meter) {
    let start = meter.bytes();
    while meter.since(start) < TOLERATED_BYTES {
        sleep(LOOK).await;
    }
}

/// The rows up to and including the one that reaches a number of bytes.
pub(crate) struct FirstRows(Mutex<Kept>);

struct Kept {
    rows: Vec<Row>,
    room: usize,
}

impl FirstRows {
    pub(crate) fn new(max_bytes: usize) -> Self {
        let (rows, room) = (Vec::new(), max_bytes.max(1));
        Self(Mutex::new(Kept { rows, room }))
    }

    pub(crate) fn offer(&self, row: Row) {
        let mut kept = self.kept();
        if kept.room > 0 {
            kept.room = kept.room.saturating_sub(row.size());
            kept.rows.push(row);
        }
    }

    /// [`until_wasteful`], counted from when there is no more room.
    pub(crate) async fn until_overrun(&self, meter: &Meter) {
        while self.has_room() {
            sleep(LOOK).await;
        }
        until_wasteful(meter).await;
    }

    pub(crate) fn take(&self) -> Vec<Row> {
        std::mem::take(&mut self.kept().rows)
    }

    fn has_room(&self) -> bool {
        self.kept().room > 0
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.0.lock().expect("no holder panics")
    }
}
