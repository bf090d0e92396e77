//! What a log line is about, which is in the fields of the spans around it.

use std::fmt;

use tracing::{
    Event, Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id},
};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

#[derive(Clone, Default)]
pub struct Subject {
    pub pipeline: Option<String>,
    pub sink: Option<String>,
}

/// Keeps a [`Subject`] with each span, which adds its own fields to its parent's.
pub struct Recorder;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        let inherited = span
            .parent()
            .and_then(|parent| parent.extensions().get().cloned());
        let mut subject: Subject = inherited.unwrap_or_default();
        attributes.record(&mut subject);
        span.extensions_mut().insert(subject);
    }
}

impl Visit for Subject {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "pipeline" => self.pipeline = Some(value.to_owned()),
            "sink" => self.sink = Some(value.to_owned()),
            _ => {}
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}

pub fn message(event: &Event<'_>) -> String {
    let mut message = String::new();
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        if field.name() == "message" {
            message = format!("{value:?}");
        }
    });
    message
}
