//! Formats one log line as text or JSON. Both formats are stable, so neither is left to a library.

use std::fmt;

use serde_json::json;
use tracing::{Event, Subscriber};
use tracing_subscriber::{
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    registry::LookupSpan,
};

use super::subject::{self, Subject};
use crate::output::inert;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl<S, N> FormatEvent<S, N> for LogFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let about = context
            .parent_span()
            .and_then(|span| span.extensions().get().cloned());
        let Subject { pipeline, sink } = about.unwrap_or_default();
        let names = [("pipeline", pipeline), ("sink", sink)];
        let names = names
            .iter()
            .filter_map(|(kind, name)| Some((*kind, name.as_deref()?)));
        let opening = String::from_iter(
            names
                .clone()
                .map(|(kind, name)| format!("{kind} {name:?}: ")),
        );
        // An error's own text names its pipeline, for callers that do not log it.
        let message = subject::message(event);
        let message = format!(
            "{opening}{}",
            message.strip_prefix(&opening).unwrap_or(&message)
        );
        let (time, level) = (jiff::Timestamp::now(), event.metadata().level().as_str());
        match self {
            Self::Text => writeln!(out, "{time:.6} {level:>5} {}", inert(&message)),
            Self::Json => {
                let mut line =
                    json!({ "time": time, "level": level.to_lowercase(), "message": message });
                names.for_each(|(kind, name)| line[kind] = name.into());
                writeln!(out, "{line}")
            }
        }
    }
}
