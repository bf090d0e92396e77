//! Sums up a warning that comes again and again, such as one for each of 50,000 dead letters.

use std::{
    collections::HashMap,
    fmt,
    sync::{LazyLock, Mutex},
    thread,
    time::Duration,
};

use tracing::{Event, Level, Subscriber, callsite::Identifier, field::Field};
use tracing_subscriber::{Layer, layer::Context};

/// Each place in the code may warn this often in a period.
const BURST: u64 = 20;
const PERIOD: Duration = Duration::from_secs(10);

/// For each place, its warnings in this period and the last that was left out.
static SEEN: LazyLock<Mutex<HashMap<Identifier, (u64, String)>>> = LazyLock::new(Mutex::default);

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
    for (count, last) in seen.into_values().filter(|(count, _)| *count > BURST) {
        tracing::warn!("{last} (the last of {} more like it)", count - BURST);
    }
    super::queue::report_dropped();
}

impl<S: Subscriber> Layer<S> for Summary {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let metadata = event.metadata();
        let target = metadata.target();
        if *metadata.level() != Level::WARN
            || !target.starts_with("commitpost")
            || target == module_path!()
        {
            return true;
        }
        let mut seen = SEEN.lock().expect("no holder panics");
        let (count, last) = seen.entry(metadata.callsite()).or_default();
        *count += 1;
        if *count > BURST {
            event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
                if field.name() == "message" {
                    *last = format!("{value:?}");
                }
            });
        }
        *count <= BURST
    }
}
