//! How far a term has read, and how far all of that is settled.

use commitpost_core::Tracker;

use super::checkpoint::SlotCheckpoint;
use crate::db::postgres::replication::Lsn;

/// Where a later term could go on.
pub(super) enum ResumePoint {
    Backlog(String),
    Log { lsn: Lsn, time: i64 },
}

pub(super) struct SlotProgress {
    pub tracker: Tracker<ResumePoint>,
    /// The stored checkpoint, moved on to what is settled.
    pub reached: SlotCheckpoint,
    pub received: Lsn,
    /// The end of the last transaction that mattered.
    pub due: Lsn,
    pub drain_end: Option<Lsn>,
}

impl SlotProgress {
    pub fn new(stored: SlotCheckpoint, drain_end: Option<Lsn>) -> Self {
        let from = stored.lsn.unwrap_or_default();
        Self {
            tracker: Tracker::default(),
            reached: stored,
            received: from,
            due: from,
            drain_end,
        }
    }

    pub fn is_drained(&self) -> bool {
        self.drain_end.is_some_and(|end| self.received >= end)
    }

    /// Notes that every transaction before `lsn` has been read.
    pub fn pass(&mut self, lsn: Lsn, time: i64) {
        self.received = self.received.max(lsn);
        let lsn = self.received;
        self.tracker.mark(ResumePoint::Log { lsn, time });
    }

    pub fn gather(&mut self) {
        match self.tracker.take_reached() {
            None => {}
            Some(ResumePoint::Backlog(progress)) => self.reached.backlog = Some(progress),
            Some(ResumePoint::Log { lsn, time }) => {
                self.reached.backlog = None;
                self.reached.lsn = Some(lsn);
                self.reached.time = time;
            }
        }
    }
}
