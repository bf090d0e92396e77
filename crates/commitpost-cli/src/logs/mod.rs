//! Logs and errors, which go to standard error as text or as JSON.

mod line;
mod queue;
mod subject;
mod summary;

use std::io::{ErrorKind, Write};

use commitpost_sql::PROGRESS;
pub use line::LogFormat;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    Layer,
    filter::{Targets, filter_fn},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::progress;

#[derive(Clone, Copy, clap::Args)]
pub struct LogOptions {
    /// How to write logs and errors on standard error
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// The least to log: error, warn, info, debug or trace [default: RUST_LOG, or else info]
    #[arg(long, global = true, value_name = "LEVEL")]
    log_level: Option<tracing::Level>,
}

/// Client libraries are left out at every level: their logs can hold URLs with passwords.
pub fn start(options: LogOptions) {
    let asked = std::env::var("RUST_LOG")
        .ok()
        .filter(|text| !text.is_empty());
    let asked = asked
        .filter(|_| options.log_level.is_none())
        .map(|text| text.parse::<Targets>());
    let (levels, mistake) = match asked.transpose() {
        Ok(levels) => (levels.unwrap_or_default(), None),
        Err(mistake) => (Targets::new(), Some(mistake)),
    };
    let usual = options
        .log_level
        .map(LevelFilter::from)
        .or(levels.default_level());
    let levels = levels.with_default(usual.unwrap_or(LevelFilter::INFO));
    let wanted = filter_fn(move |item| {
        item.target().starts_with("commitpost")
            && (item.is_span()
                || item.target() == PROGRESS
                || levels.would_enable(item.target(), item.level()))
    });
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| queue::LineQueue)
        .log_internal_errors(false)
        .event_format(options.log_format);
    let has_bars = matches!(options.log_format, LogFormat::Text);
    tracing_subscriber::registry()
        .with(wanted)
        .with(subject::Recorder)
        .with(summary::start())
        .with(lines.with_filter(filter_fn(|item| item.target() != PROGRESS)))
        .with(
            progress::Bars::default()
                .with_filter(filter_fn(move |item| has_bars && item.target() == PROGRESS)),
        )
        .init();
    if let Some(mistake) = mistake {
        tracing::warn!("RUST_LOG is ignored: {mistake}");
    }
}

/// Waits a moment for the last lines to be written.
pub fn finish() {
    summary::flush();
    queue::flush();
}

pub fn complain(options: LogOptions, error: &anyhow::Error) {
    let io = error.downcast_ref::<std::io::Error>();
    let message = crate::output::without_secrets(commitpost_core::describe(error.as_ref()));
    match options.log_format {
        _ if io.is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) => {}
        LogFormat::Text => {
            drop(queue::LineQueue.write_all(format!("error: {message}\n").as_bytes()))
        }
        LogFormat::Json => {
            let stopped = error.downcast_ref::<commitpost_relay::Error>();
            let span = tracing::error_span!(
                "pipeline",
                pipeline = stopped.and_then(|error| error.pipeline())
            );
            tracing::error!(parent: &span, "{message}");
        }
    }
}
