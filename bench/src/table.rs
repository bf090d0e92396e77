//! One benchmark's figures, judged against their targets and shown as Markdown.

use std::fmt;

pub struct Table {
    pub name: &'static str,
    /// Such as "400,000 events".
    pub size: Option<String>,
    /// The subject and its peer.
    pub columns: [&'static str; 2],
    pub rows: Vec<Row>,
    /// Whether a round panicked or ran out of time.
    pub failed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    /// Higher is better.
    Rate,
    /// Lower is better.
    Time,
    /// Lower is better, and a comparison of two binaries shows it without judging it.
    Cost,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// The least for the median of the rounds' ratios.
    Ratio(f64),
    /// The most for the subject's own figure, in every round.
    AtMost(f64),
}

/// One figure, with a value for each round.
pub struct Row {
    pub label: String,
    pub measure: Measure,
    pub ours: Vec<f64>,
    pub peer: Vec<f64>,
    pub target: Option<Target>,
}

impl Table {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            size: None,
            columns: ["commitpost", "Peer"],
            rows: Vec::new(),
            failed: false,
        }
    }

    pub fn add(&mut self, label: &str, measure: Measure, value: f64) -> &mut Row {
        let found = self.rows.iter().position(|row| row.label == label);
        let index = found.unwrap_or_else(|| {
            self.rows.push(Row {
                label: label.to_owned(),
                measure,
                ours: Vec::new(),
                peer: Vec::new(),
                target: None,
            });
            self.rows.len() - 1
        });
        self.rows[index].ours.push(value);
        &mut self.rows[index]
    }

    pub fn misses(&self) -> bool {
        self.rows.iter().any(|row| !row.is_met())
    }
}

impl Row {
    /// Adds the peer's value for this round, if the peer ran.
    pub fn beside(&mut self, peer: impl Into<Option<f64>>) -> &mut Self {
        self.peer.extend(peer.into());
        self
    }

    pub fn ratio_at_least(&mut self, target: impl Into<Option<f64>>) {
        self.target = target.into().map(Target::Ratio);
    }

    pub fn at_most(&mut self, target: f64) {
        self.target = Some(Target::AtMost(target));
    }

    /// How many times better than its peer the subject is.
    pub fn ratio(&self) -> Option<f64> {
        let ratio = |(ours, peer): (&f64, &f64)| match self.measure {
            Measure::Rate => ours / peer,
            Measure::Time | Measure::Cost => peer / ours,
        };
        let ratios = Vec::from_iter(self.ours.iter().zip(&self.peer).map(ratio));
        (!ratios.is_empty()).then(|| quantile(&ratios, 0.5))
    }

    pub fn is_met(&self) -> bool {
        match self.target {
            None => true,
            Some(Target::Ratio(least)) => self.ratio().is_some_and(|ratio| ratio >= least),
            Some(Target::AtMost(most)) => self.ours.iter().all(|&value| value <= most),
        }
    }

    fn cells(&self) -> [String; 5] {
        let target = match self.target {
            None => String::new(),
            Some(Target::Ratio(least)) => format!("≥ {}", target_ratio(least)),
            Some(Target::AtMost(most)) => format!("≤ {most}"),
        };
        let ratio = self.ratio().map(|ratio| format!("{}×", number(ratio)));
        [
            self.label.clone(),
            spread(&self.ours),
            spread(&self.peer),
            ratio.unwrap_or_default(),
            target + if self.is_met() { "" } else { ", **missed**" },
        ]
    }
}

/// Columns that no row fills are left out.
impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = match &self.size {
            Some(size) => format!("`{}`: {size}", self.name),
            None => format!("`{}`", self.name),
        };
        let [ours, peer] = self.columns;
        let heading = [title.as_str(), ours, peer, "Ratio", "Target"].map(str::to_owned);
        let mut rows = Vec::from_iter(self.rows.iter().map(Row::cells));
        if self.failed {
            rows.push(["The benchmark", "**failed**", "", "", ""].map(str::to_owned));
        }
        let is_filled = |&column: &usize| rows.iter().any(|row| !row[column].is_empty());
        let columns = Vec::from_iter((0..heading.len()).filter(is_filled));
        let line = |row: &[String; 5]| {
            let cells = Vec::from_iter(columns.iter().map(|&column| row[column].as_str()));
            format!("| {} |", cells.join(" | "))
        };
        writeln!(out, "{}\n|{}", line(&heading), "---|".repeat(columns.len()))?;
        rows.iter()
            .try_for_each(|row| writeln!(out, "{}", line(row)))
    }
}

/// The median, with the least and the greatest value if there are several.
fn spread(values: &[f64]) -> String {
    let at = |share| number(quantile(values, share));
    match values.len() {
        0 => String::new(),
        1 => at(0.5),
        _ => format!("{} ({} to {})", at(0.5), at(0.0), at(1.0)),
    }
}

pub fn target_ratio(least: f64) -> String {
    format!("{}×", (least * 100.0).round() / 100.0)
}

/// With about three digits that count, or whole and with commas between the thousands.
pub fn number(value: f64) -> String {
    match value {
        0.0 => "0".to_owned(),
        f64::INFINITY => "∞".to_owned(),
        0.0..0.1 => format!("{value:.3}"),
        0.1..10.0 => format!("{value:.2}"),
        10.0..100.0 => format!("{value:.1}"),
        100.0.. => {
            let mut digits = format!("{value:.0}");
            for at in (1..digits.len().saturating_sub(2)).rev().step_by(3) {
                digits.insert(at, ',');
            }
            digits
        }
        _ => format!("{value:.0}"),
    }
}

/// The value that a `share` of the samples do not exceed: 0.5 gives the median.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let place = (sorted.len() - 1) as f64 * share;
    (sorted[place.floor() as usize] + sorted[place.ceil() as usize]) / 2.0
}
