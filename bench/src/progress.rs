//! Timing a program by how many events have reached its sink, which leaves out its start.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use commitpost_testkit::{PATIENCE, Process, Usage};

use crate::{
    relay::{Captured, LIMIT, Pipe},
    report::{Report, per_second},
};

/// What to wait for.
#[derive(Clone, Copy)]
pub struct Watch {
    events: usize,
    period: Duration,
    /// How long the program may take from its first event on.
    allowance: Duration,
}

/// A program that was killed once its events had come, or its time was up.
pub struct Progress {
    events: usize,
    /// The first has no events, and the others have some.
    samples: Vec<Sample>,
    pub usage: Usage,
}

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    count: usize,
    cpu: Duration,
}

impl Watch {
    /// For a count that a server must be asked for.
    pub fn server(events: usize, allowance: Duration) -> Self {
        Self {
            events,
            period: Duration::from_millis(25),
            allowance: allowance.max(Duration::from_secs(3)),
        }
    }

    pub async fn run(self, command: &mut Command, count: impl AsyncFnMut() -> usize) -> Progress {
        self.follow(Process::spawn(command), count).await
    }

    async fn follow(self, mut process: Process, mut count: impl AsyncFnMut() -> usize) -> Progress {
        let started = Instant::now();
        let mut samples = vec![Sample {
            at: started,
            count: 0,
            cpu: Duration::ZERO,
        }];
        loop {
            tokio::time::sleep(self.period).await;
            let (count, at) = (count().await, Instant::now());
            assert!(process.is_running(), "the program ended");
            assert!(count <= self.events, "{count} of {} came", self.events);
            if count == 0 {
                assert!(at - started < PATIENCE, "no event came");
                samples.clear();
            }
            let usage = process.usage();
            let cpu = usage.cpu;
            samples.push(Sample { at, count, cpu });
            let is_late = |first: &Sample| at - first.at > self.allowance;
            if count == self.events || samples.get(1).is_some_and(is_late) {
                return Progress {
                    events: self.events,
                    samples,
                    usage,
                };
            }
        }
    }
}

impl Progress {
    /// Runs Debezium or a relay until it has written `lines` lines to a pipe.
    pub async fn to_pipe(command: &mut Command, lines: usize) -> (Self, Captured) {
        let (pipe, writer) = Pipe::new();
        let watch = Watch {
            events: lines,
            period: Duration::from_millis(5),
            allowance: LIMIT,
        };
        let process = Process::spawn_to(command, writer);
        let progress = watch.follow(process, async || pipe.lines()).await;
        let stdout = pipe.finish();
        assert_eq!(stdout.arrivals.len(), lines, "the number of lines");
        (progress, stdout)
    }

    /// How many events came.
    pub fn count(&self) -> usize {
        self.samples[self.samples.len() - 1].count
    }

    /// Events a second from the first to the last.
    pub fn rate(&self) -> f64 {
        let [from, to] = self.span(1);
        per_second(to.count - from.count, to.at - from.at)
    }

    /// The same over the second half of the events, when a JVM is warm.
    pub fn warm_rate(&self) -> f64 {
        let [from, to] = self.span(self.count().div_ceil(2));
        per_second(to.count - from.count, to.at - from.at)
    }

    /// Microseconds of CPU for each event of the second half.
    pub fn warm_cpu(&self) -> f64 {
        let [from, to] = self.span(self.count().div_ceil(2));
        (to.cpu - from.cpu).as_secs_f64() * 1e6 / (to.count - from.count) as f64
    }

    /// Misses a target if the time ran out, whatever the rate was until then.
    pub fn require_all(&self, report: &mut Report) {
        let left = self.events - self.count();
        if left > 0 {
            let label = "Events left when the time was up";
            report.cost(label, left as f64).at_most(0.0);
        }
    }

    /// The first sample with `least` events, and the last of all. If no event came between those,
    /// the span starts one sample earlier.
    fn span(&self, least: usize) -> [Sample; 2] {
        let first_with = |count| self.samples.partition_point(|sample| sample.count < count);
        let from = first_with(least).min(first_with(self.count()) - 1);
        [self.samples[from], self.samples[self.samples.len() - 1]]
    }
}
