//! Printing figures and judging them against targets.

use std::{fmt::Display, time::Duration};

pub struct Report {
    scale: f64,
    missed: bool,
}

impl Report {
    pub fn new(scale: f64) -> Self {
        let missed = false;
        Self { scale, missed }
    }

    /// A benchmark's usual size times `--scale`, in whole hundreds.
    pub fn scaled(&self, usual: usize) -> usize {
        ((usual as f64 * self.scale) as usize).max(1).div_ceil(100) * 100
    }

    pub fn figure(&self, label: &str, value: impl Display) {
        println!("  {label:<44} {value}");
    }

    pub fn at_least(&mut self, label: &str, value: f64, target: f64) {
        self.judge(label, value, &format!("at least {target}"), value >= target);
    }

    pub fn at_most(&mut self, label: &str, value: f64, target: f64) {
        self.judge(label, value, &format!("at most {target}"), value <= target);
    }

    pub fn missed(&self) -> bool {
        self.missed
    }

    fn judge(&mut self, label: &str, value: f64, target: &str, met: bool) {
        let verdict = if met { "met" } else { "MISSED" };
        self.figure(label, format!("{value:.2} ({target}: {verdict})"));
        self.missed |= !met;
    }
}

pub fn per_second(count: usize, time: Duration) -> f64 {
    count as f64 / time.as_secs_f64()
}

pub fn megabytes(bytes: u64) -> f64 {
    bytes as f64 / 1e6
}

/// The value that a `share` of the samples do not exceed: 0.5 gives the median.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}
