//! Judges one binary's figures against another's.

use crate::table::{Measure, Table};

/// How much slower than the baseline the binary may be.
const TOLERANCE: f64 = 0.05;

/// Puts the baseline in the place of the peers and their targets.
pub fn against(mut ours: Table, baseline: Table) -> Table {
    ours.columns = ["Now", "Before"];
    for row in &mut ours.rows {
        let before = baseline.rows.iter().find(|old| old.label == row.label);
        row.peer = before.map(|old| old.ours.clone()).unwrap_or_default();
        row.ratio_at_least((row.measure != Measure::Cost).then_some(1.0 - TOLERANCE));
    }
    ours
}
