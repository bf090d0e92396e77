//! Draws a snapshot's progress on a terminal. Elsewhere the log's lines say it.

use std::{
    collections::BTreeMap,
    fmt,
    io::{self, Write},
    sync::{LazyLock, Mutex},
};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use tracing::{
    Event, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{Layer, layer::Context};

use crate::output::inert;

const TEMPLATE: &str = "{msg} {wide_bar} {human_pos} of {human_len} rows, {eta} left";

static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A progress bar for each table that is being read.
#[derive(Default)]
pub struct Bars(Mutex<BTreeMap<String, ProgressBar>>);

#[derive(Default)]
struct TableProgress {
    table: String,
    rows: u64,
    estimate: u64,
    done: bool,
}

impl<S: Subscriber> Layer<S> for Bars {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut step = TableProgress::default();
        event.record(&mut step);
        let mut bars = self.0.lock().expect("no holder panics");
        let bar = bars.entry(step.table.clone()).or_insert_with_key(|table| {
            let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
            SCREEN.add(
                ProgressBar::no_length()
                    .with_style(style)
                    .with_message(inert(table)),
            )
        });
        bar.set_length(step.estimate);
        bar.set_position(step.rows);
        if step.done {
            bar.finish_and_clear();
            bars.remove(&step.table);
        }
    }
}

impl Visit for TableProgress {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "rows" => self.rows = value,
            _ => self.estimate = value,
        }
    }

    fn record_bool(&mut self, _: &Field, value: bool) {
        self.done = value;
    }

    fn record_str(&mut self, _: &Field, value: &str) {
        value.clone_into(&mut self.table);
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}

/// Writes to standard error, above the bars.
pub fn write_above(line: &[u8]) {
    let _ = SCREEN.suspend(|| io::stderr().write_all(line));
}
