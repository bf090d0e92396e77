//! How a pipeline's sinks are doing, for the log and for `status`.

use std::{
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use commitpost_core::{Outcome, engine::Engine};
use tracing::Span;

use crate::{operations::Stall, pipeline::Pipeline, route::Route};

/// A sink that has events and gives no answer for this long holds its pipeline back.
const SILENCE: Duration = Duration::from_secs(2);

pub(super) struct Watch {
    /// For logs about each sink.
    spans: Vec<Span>,
    started: AtomicBool,
    sinks: Mutex<Vec<SinkWatch>>,
}

#[derive(Default)]
struct SinkWatch {
    name: String,
    deliveries: u64,
    /// Since when it has had events without taking one.
    waiting: Option<Instant>,
    /// Since when some event has been in its retries, and the latest error.
    failing: Option<(Instant, String)>,
    complaints: LogThrottle,
}

impl Watch {
    pub fn new(pipeline: &Pipeline) -> Self {
        let sink = |route: &Route| SinkWatch {
            name: route.name.clone(),
            ..SinkWatch::default()
        };
        Self {
            spans: pipeline.routes.iter().map(Route::span).collect(),
            started: AtomicBool::new(false),
            sinks: Mutex::new(pipeline.routes.iter().map(sink).collect()),
        }
    }

    pub fn span(&self, sink: usize) -> Span {
        self.spans[sink].clone()
    }

    /// A term has begun.
    pub fn start(&self) {
        self.started.store(true, Ordering::Relaxed);
        for sink in self.sinks().iter_mut() {
            (sink.waiting, sink.failing) = (None, None);
        }
    }

    pub fn has_started(&self) -> bool {
        self.started.load(Ordering::Relaxed)
    }

    pub fn deliveries(&self) -> u64 {
        self.sinks().iter().map(|sink| sink.deliveries).sum()
    }

    pub fn deliveries_to(&self, sink: usize) -> u64 {
        self.sinks()[sink].deliveries
    }

    pub fn record(&self, sink: usize, outcomes: &[Outcome]) {
        let (span, sink) = (&self.spans[sink], &mut self.sinks()[sink]);
        let (mut taken, mut error) = (0, None);
        for outcome in outcomes {
            match outcome {
                Outcome::Durable => taken += 1,
                Outcome::Unavailable { reason, .. } | Outcome::Unclear(reason) => {
                    error = Some(reason)
                }
                Outcome::Rejected(_) | Outcome::NotTried | Outcome::Filtered => sink.waiting = None,
            }
        }
        sink.deliveries += taken;
        sink.waiting = sink.waiting.filter(|_| taken == 0);
        if let Some(error) = error {
            let since = sink
                .failing
                .take()
                .map_or_else(Instant::now, |(since, _)| since);
            sink.failing = Some((since, error.clone()));
            if sink.complaints.is_news(error) {
                tracing::warn!(
                parent: span, "{}; trying again",
                                    error.trim_end_matches(';')
                                );
            }
        }
    }

    pub fn look_at(&self, engine: &Engine) {
        for (index, sink) in self.sinks().iter_mut().enumerate() {
            let (has_events, retrying) = engine.load(index);
            sink.waiting = has_events.then(|| sink.waiting.unwrap_or_else(Instant::now));
            if !retrying
                && sink
                    .failing
                    .take()
                    .is_some_and(|(since, _)| since.elapsed() > SILENCE)
            {
                tracing::info!(parent: &self.spans[index], "it is no longer failing");
            }
        }
    }

    /// The sinks that hold the pipeline back.
    pub fn stalls(&self) -> Vec<Stall> {
        let stall = |sink: &SinkWatch| {
            let silent = sink.waiting.filter(|since| since.elapsed() > SILENCE);
            let silent = silent.map(|since| (since, "it has not answered".to_owned()));
            let (since, error) = sink.failing.clone().or(silent)?;
            Some(Stall {
                sink: sink.name.clone(),
                seconds: since.elapsed().as_secs(),
                error,
            })
        };
        self.sinks().iter().filter_map(stall).collect()
    }

    fn sinks(&self) -> MutexGuard<'_, Vec<SinkWatch>> {
        self.sinks.lock().expect("no holder panics")
    }
}

/// Keeps a lasting failure from flooding the log.
#[derive(Default)]
pub(super) struct LogThrottle(Option<(Instant, String)>);

impl LogThrottle {
    pub fn is_news(&mut self, text: &str) -> bool {
        let quiet = |(at, last): &(Instant, String)| {
            at.elapsed().as_secs() < if last == text { 30 } else { 1 }
        };
        let news = !self.0.as_ref().is_some_and(quiet);
        if news {
            self.0 = Some((Instant::now(), text.to_owned()));
        }
        news
    }
}
