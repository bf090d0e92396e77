//! Logs and errors, which go to standard error as text or as JSON.

mod queue;
mod summary;

use std::{
    fmt,
    io::{ErrorKind, Write},
};

use serde_json::{Map, Value};
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{
    Layer,
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use crate::progress;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Client libraries are left out: their logs can hold URLs with passwords.
pub fn start(format: Format) {
    let ours = Targets::new().with_target("commitpost", Level::INFO);
    let steps = Targets::new().with_target(commitpost_sql::PROGRESS, Level::TRACE);
    // Without a filter for all layers, other crates would build each of their events for nothing.
    let any_of_ours = Targets::new().with_target("commitpost", Level::TRACE);
    let registry = tracing_subscriber::registry()
        .with(any_of_ours)
        .with(summary::start());
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(|| queue::Queue)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        Format::Text => registry
            .with(layer.with_filter(ours))
            .with(progress::Bars::default().with_filter(steps))
            .init(),
        Format::Json => registry
            .with(layer.event_format(Json).with_filter(ours))
            .init(),
    }
}

/// Waits a moment for the last lines to be written.
pub fn finish() {
    summary::flush();
    queue::flush();
}

pub fn complain(format: Format, error: &anyhow::Error) {
    let io = error.downcast_ref::<std::io::Error>();
    let message = crate::output::without_secrets(format!("{error:#}"));
    match format {
        _ if io.is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) => {}
        Format::Text => drop(queue::Queue.write_all(format!("error: {message}\n").as_bytes())),
        Format::Json => tracing::error!("{message}"),
    }
}

struct Json;

impl<S, N> FormatEvent<S, N> for Json
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = Map::new();
        line.insert("time".into(), jiff::Timestamp::now().to_string().into());
        let level = event.metadata().level().as_str().to_lowercase();
        line.insert("level".into(), level.into());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            line.insert(field.name().into(), format!("{value:?}").into());
        });
        // A message opens with what it is about: `pipeline "a": sink "b": ...`.
        let message = line.get("message").and_then(Value::as_str);
        let message = message.unwrap_or_default().to_owned();
        let mut rest = message.as_str();
        for subject in ["pipeline", "sink"] {
            let named = rest
                .strip_prefix(subject)
                .and_then(|rest| rest.strip_prefix(" \""));
            if let Some((name, after)) = named.and_then(|rest| rest.split_once('"')) {
                line.insert(subject.into(), name.into());
                rest = after.trim_start_matches(": ");
            }
        }
        writeln!(out, "{}", Value::Object(line))
    }
}
