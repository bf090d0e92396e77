//! Runs a benchmark with two binaries in turn, and judges one against the other.

use std::path::Path;

use crate::{
    Benchmark, relay,
    report::{Measure, Report, quantile},
};

/// How much slower than the baseline the binary may be.
const TOLERANCE: f64 = 0.05;

/// Each run sets up its own servers. The order is A B, B A, A B and so on, so that a machine that
/// drifts favours neither.
pub async fn run(report: &mut Report, benchmark: Benchmark, binaries: [&Path; 2], rounds: usize) {
    let mut sides = [report.silent(), report.silent()];
    for round in 0..rounds {
        for side in [round % 2, 1 - round % 2] {
            relay::use_binary(binaries[side]);
            benchmark(&mut sides[side]).await;
        }
    }
    let [baseline, ours] = sides.map(Report::into_samples);
    for ((label, measure), before) in &baseline {
        let after = &ours[&(label.clone(), *measure)];
        let [old, new] = [before, after].map(|samples| quantile(samples, 0.5));
        let [before, after] = [before, after].map(|samples| spread(samples));
        report.figure(label, format!("{before} before, {after} now"));
        match measure {
            Measure::Rate => report.at_least("  speed, now / before", new / old, 1.0 - TOLERANCE),
            Measure::Time => report.at_least("  speed, now / before", old / new, 1.0 - TOLERANCE),
            Measure::Cost => report.figure("  now / before", format!("{:.2}", new / old)),
        }
    }
}

/// The median, with the least and the greatest sample.
fn spread(samples: &[f64]) -> String {
    let [least, median, most] = [0.0, 0.5, 1.0].map(|share| quantile(samples, share));
    let digits = if median < 100.0 { 2 } else { 0 };
    format!("{median:.digits$} ({least:.digits$} to {most:.digits$})")
}
