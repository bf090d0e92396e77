//! How this process is doing with one pipeline, for metrics, readiness and spans.
//!
//! It takes one lock and one look at the clock for each batch, and no I/O.

use std::{
    sync::{Mutex, MutexGuard, OnceLock},
    time::{Duration, Instant},
};

use commitpost_core::{Fault, Outcome, engine::Batch};
use jiff::Timestamp;
use serde::Serialize;

use crate::operations::Stall;

/// The upper bounds of the latency histogram, in seconds. One more bucket takes the rest.
pub const LATENCY_BOUNDS: [f64; 16] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0,
    3600.0,
];

/// A shorter stall is a retry, and no reason to call the pipeline unready.
const STALL_SECONDS: u64 = 2;

/// A lease is renewed every second, so its database has stopped answering by now.
const MISSED_BEATS: Duration = Duration::from_secs(5);

/// Is shown each answered batch. It must not wait for anything.
pub type Tap = Box<dyn Fn(&Batch, &[Outcome]) + Send + Sync>;

#[derive(Default)]
pub struct Vitals {
    reading: Mutex<Reading>,
    pub tap: OnceLock<Tap>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Starting,
    Delivering,
    StandingBy,
    Reconnecting,
    Stopped,
}

#[derive(Clone, Default)]
pub struct Reading {
    pub phase: Phase,
    /// The terms that a fault has ended.
    pub interruptions: u64,
    pub stalls: Vec<Stall>,
    /// What ended the last term, until the next has lasted for a beat.
    fault: Option<String>,
    beaten: Option<Instant>,
    sinks: Vec<Tally>,
}

/// What one sink has answered.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub delivered: u64,
    pub rejected: u64,
    pub unavailable: u64,
    pub latencies: [u64; LATENCY_BOUNDS.len() + 1],
    pub latency_sum: f64,
}

/// Why a pipeline is making no progress.
pub struct Obstacle {
    /// Made of the config's names and our own words.
    pub summary: String,
    /// Can quote a server.
    pub cause: Option<String>,
}

impl Vitals {
    pub fn read(&self) -> Reading {
        self.reading().clone()
    }

    pub(crate) fn begin(&self, phase: Phase) {
        let mut reading = self.reading();
        (reading.phase, reading.beaten) = (phase, Some(Instant::now()));
    }

    pub(crate) fn beat(&self, stalls: Vec<Stall>) {
        let mut reading = self.reading();
        (reading.stalls, reading.beaten) = (stalls, Some(Instant::now()));
        if matches!(reading.phase, Phase::Delivering | Phase::StandingBy) {
            reading.fault = None;
        }
    }

    pub(crate) fn interrupt(&self, reason: &str) {
        let mut reading = self.reading();
        (reading.phase, reading.fault) = (Phase::Reconnecting, Some(reason.to_owned()));
        reading.interruptions += 1;
        reading.stalls.clear();
    }

    pub(crate) fn end(&self, fault: Option<&Fault>) {
        let mut reading = self.reading();
        (reading.phase, reading.fault) = (Phase::Stopped, fault.map(Fault::to_string));
        reading.stalls.clear();
    }

    pub(crate) fn record(&self, batch: &Batch, outcomes: &[Outcome]) {
        if let Some(tap) = self.tap.get() {
            tap(batch, outcomes);
        }
        let (now, sinks) = (Timestamp::now().as_microsecond(), &mut self.reading().sinks);
        sinks.resize(sinks.len().max(batch.sink + 1), Tally::default());
        let tally = &mut sinks[batch.sink];
        for (event, outcome) in batch.events.iter().zip(outcomes) {
            match outcome {
                Outcome::Durable => {
                    tally.delivered += 1;
                    let Some(time) = event.time else { continue };
                    let seconds = (now - time.as_microsecond()).max(0) as f64 * 1e-6;
                    tally.latencies[LATENCY_BOUNDS.partition_point(|&bound| bound < seconds)] += 1;
                    tally.latency_sum += seconds;
                }
                Outcome::Rejected(_) => tally.rejected += 1,
                Outcome::Unavailable { .. } | Outcome::Unclear(_) => tally.unavailable += 1,
                Outcome::NotTried => {}
            }
        }
    }

    fn reading(&self) -> MutexGuard<'_, Reading> {
        self.reading.lock().expect("no holder panics")
    }
}

impl Reading {
    pub fn sink(&self, index: usize) -> Tally {
        self.sinks.get(index).copied().unwrap_or_default()
    }

    /// None if the pipeline is ready. A standby is: it would take over.
    pub fn obstacles(&self) -> Vec<Obstacle> {
        let late = self.beaten.is_some_and(|at| at.elapsed() > MISSED_BEATS);
        let summary = match self.phase {
            Phase::Starting => Some("it is starting"),
            Phase::Stopped => Some("it has stopped"),
            _ if self.fault.is_some() => Some("it is reconnecting"),
            _ if late => Some("the database that holds its lease is not answering"),
            Phase::Delivering | Phase::StandingBy | Phase::Reconnecting => None,
        };
        let own = summary.map(|summary| Obstacle {
            summary: summary.to_owned(),
            cause: self.fault.clone(),
        });
        let stalls = self.stalls.iter().filter(|s| s.seconds >= STALL_SECONDS);
        let stalls = stalls.map(|stall| Obstacle {
            summary: format!(
                "sink {:?} has held it back for {} s",
                stall.sink, stall.seconds
            ),
            cause: Some(stall.error.clone()),
        });
        own.into_iter().chain(stalls).collect()
    }
}
