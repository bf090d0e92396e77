//! Printing figures and judging them against targets.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

pub struct Report {
    scale: f64,
    missed: bool,
    /// Whether this is one side of a comparison of two binaries, which prints nothing.
    is_silent: bool,
    samples: Samples,
}

/// How a comparison of two binaries judges a figure.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    /// Higher is faster.
    Rate,
    /// Lower is faster.
    Time,
    /// CPU or memory, which is shown and not judged.
    Cost,
}

pub type Samples = BTreeMap<(String, Measure), Vec<f64>>;

impl Report {
    pub fn new(scale: f64) -> Self {
        Self {
            scale,
            missed: false,
            is_silent: false,
            samples: Samples::new(),
        }
    }

    /// A report for one side of a comparison, which only collects samples.
    pub fn silent(&self) -> Self {
        Self {
            is_silent: true,
            ..Self::new(self.scale)
        }
    }

    /// Whether to run Debezium and the other peers. A comparison of two binaries needs none.
    pub fn wants_peers(&self) -> bool {
        !self.is_silent
    }

    /// Keeps a figure of commitpost's own, for a comparison of two binaries.
    pub fn sample(&mut self, label: &str, measure: Measure, value: f64) {
        self.samples
            .entry((label.to_owned(), measure))
            .or_default()
            .push(value);
    }

    /// [`Report::sample`] for the usual pair of a rate and the relay's CPU time.
    pub fn sample_run(&mut self, rate: f64, cpu_seconds: f64) {
        self.sample("events/s", Measure::Rate, rate);
        self.sample("relay CPU, s", Measure::Cost, cpu_seconds);
    }

    pub fn into_samples(self) -> Samples {
        self.samples
    }

    /// A benchmark's usual size times `--scale`, in whole hundreds.
    pub fn scaled(&self, usual: usize) -> usize {
        ((usual as f64 * self.scale) as usize).max(1).div_ceil(100) * 100
    }

    pub fn figure(&self, label: &str, value: impl Display) {
        if !self.is_silent {
            println!("  {label:<44} {value}");
        }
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
