//! Sums up a warning that comes again and again, such as one for each of 50,000 dead letters.

use std::{
    collections::HashMap,
    sync::{LazyLock, Mutex},
    thread,
    time::Duration,
};

use tracing::{Event, Level, Subscriber, callsite::Identifier};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

use super::subject::{self, Subject};

/// Each place in the code may warn this often in a period.
const BURST: u64 = 20;
const PERIOD: Duration = Duration::from_secs(10);

/// One call site's count of warnings in this period, and the last that was suppressed.
type Suppressed = (u64, String, Subject);

static SEEN: LazyLock<Mutex<HashMap<Identifier, Suppressed>>> = LazyLock::new(Mutex::default);

pub struct Summary;

pub fn start() -> Summary {
    thread::spawn(|| {
        loop {
            thread::sleep(PERIOD);
            flush();
        }
    });
    Summary
}

/// Logs what was left out, and starts a new period.
pub fn flush() {
    let seen = std::mem::take(&mut *SEEN.lock().expect("no holder panics"));
    for (count, last, Subject { pipeline, sink }) in
        seen.into_values().filter(|(count, ..)| *count > BURST)
    {
        let span = tracing::error_span!(
            "summary",
            pipeline = pipeline.as_deref(),
            sink = sink.as_deref()
        );
        tracing::warn!(parent: &span, "{last} (the last of {} more like it)", count - BURST);
    }
    super::queue::report_dropped();
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Summary {
    fn event_enabled(&self, event: &Event<'_>, context: Context<'_, S>) -> bool {
        let metadata = event.metadata();
        if *metadata.level() != Level::WARN || metadata.target() == module_path!() {
            return true;
        }
        let mut seen = SEEN.lock().expect("no holder panics");
        let (count, last, about) = seen.entry(metadata.callsite()).or_default();
        *count += 1;
        if *count > BURST {
            let span = context.event_span(event);
            *about = span
                .and_then(|span| span.extensions().get().cloned())
                .unwrap_or_default();
            *last = subject::message(event);
        }
        *count <= BURST
    }
}
