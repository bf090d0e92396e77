//! What a source's report says about the events that wait in it.

use std::time::Duration;

use serde_json::{Map, Value};

/// A lag of fewer bytes than this can be just the header of a new binlog file, with no transaction
/// in it.
const BINLOG_HEAD: u64 = 4096;

pub(crate) struct Backlog<'a>(pub &'a Map<String, Value>);

impl Backlog<'_> {
    /// The backlog's size, in events or in bytes. A source that reads a log may not know it.
    pub fn size(&self) -> Option<u64> {
        self.0
            .get("backlog")
            .or(self.0.get("backlog_bytes"))?
            .as_u64()
    }

    /// The age of the oldest waiting event.
    pub fn age(&self) -> Option<Duration> {
        self.time("oldest_pending_seconds")
    }

    /// Whether events have waited since the `earlier` report without any leaving. A healthy source
    /// records its position more often than every `rhythm`.
    pub fn is_standing_since(&self, earlier: &Self, rhythm: Duration) -> bool {
        let unread = |report: &Self| report.0.get("unread_binlog_bytes").and_then(Value::as_u64);
        match (self.size(), self.time("behind_seconds")) {
            (Some(size), _) => earlier
                .size()
                .is_some_and(|before| (1..=size).contains(&before)),
            (None, Some(behind)) => behind > rhythm * 3,
            (None, None) => {
                unread(earlier) > Some(BINLOG_HEAD)
                    && self.0.get("position") == earlier.0.get("position")
            }
        }
    }

    fn time(&self, fact: &str) -> Option<Duration> {
        Duration::try_from_secs_f64(self.0.get(fact)?.as_f64()?).ok()
    }
}
