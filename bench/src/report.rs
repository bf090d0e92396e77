//! What a benchmark is given: its size, and the table that takes its figures.

use std::time::Duration;

use commitpost_testkit::Usage;

use crate::table::{Measure, Row, Table, number};

/// Lasts for all rounds of one benchmark. Each round adds one value to each row.
pub struct Report {
    scale: f64,
    wants_peers: bool,
    table: Table,
}

impl Report {
    pub fn new(name: &'static str, scale: f64, wants_peers: bool) -> Self {
        Self {
            scale,
            wants_peers,
            table: Table::new(name),
        }
    }

    pub fn into_table(self) -> Table {
        self.table
    }

    /// Whether to run Debezium and the other peers. A comparison of two binaries needs none.
    pub fn wants_peers(&self) -> bool {
        self.wants_peers
    }

    /// Names the column of the subject and that of its peer.
    pub fn columns(&mut self, ours: &'static str, peer: &'static str) {
        self.table.columns = [ours, peer];
    }

    /// A usual number times the scale, in whole hundreds.
    pub fn scaled(&self, usual: usize) -> usize {
        ((usual as f64 * self.scale) as usize).max(1).div_ceil(100) * 100
    }

    /// [`Report::scaled`] for the number that the table's heading states.
    pub fn size(&mut self, usual: usize, unit: &str) -> usize {
        let size = self.scaled(usual);
        self.table.size = Some(format!("{} {unit}", number(size as f64)));
        size
    }

    /// A phase's usual length times the scale, in whole seconds.
    pub fn timed(&self, seconds: u64) -> Duration {
        Duration::from_secs((seconds as f64 * self.scale).round().max(1.0) as u64)
    }

    pub fn rate(&mut self, label: &str, value: f64) -> &mut Row {
        self.table.add(label, Measure::Rate, value)
    }

    pub fn time(&mut self, label: &str, value: f64) -> &mut Row {
        self.table.add(label, Measure::Time, value)
    }

    pub fn cost(&mut self, label: &str, value: f64) -> &mut Row {
        self.table.add(label, Measure::Cost, value)
    }

    pub fn memory(&mut self, usage: Usage) -> &mut Row {
        self.cost("Memory, MB", megabytes(usage))
    }
}

pub fn per_second(count: usize, time: Duration) -> f64 {
    count as f64 / time.as_secs_f64()
}

/// The peak resident size.
pub fn megabytes(usage: Usage) -> f64 {
    usage.peak_rss as f64 / 1e6
}
