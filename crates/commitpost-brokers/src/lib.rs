//! Internal to commitpost: broker, webhook and file sources and sinks.
//!
//! This crate has no stable API. Applications depend on `commitpost` or `commitpost-relay`.

pub mod binding;
pub mod format;
pub mod link;
pub mod topic;

mod file;
#[cfg(feature = "kafka")]
mod kafka;

use std::sync::Arc;

use commitpost_core::{Context, Endpoint, Fault, Settings, Sink, Source};

/// The sink that a URL names. It takes the keys that it knows out of `settings`.
pub fn sink(
    url: &Endpoint,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Sink>, Fault> {
    let make = match url.scheme() {
        "file" => file::sink,
        #[cfg(feature = "kafka")]
        "kafka" => kafka::sink,
        "stdout" => file::stdout,
        _ => return Err(unknown("sink", url, "http://, https://, stdout:, ")),
    };
    make(url, settings, context)
}

/// The source that a URL names. It takes the keys that it knows out of `settings`.
pub fn source(
    url: &Endpoint,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Source>, Fault> {
    let make = match url.scheme() {
        "file" => file::source,
        #[cfg(feature = "kafka")]
        "kafka" => kafka::source,
        _ => return Err(unknown("source", url, "")),
    };
    make(url, settings, context)
}

fn unknown(role: &str, url: &Endpoint, further: &str) -> Fault {
    let feature = match url.scheme() {
        "kafka" => "kafka",
        "nats" => "nats",
        "amqp" | "amqps" => "rabbitmq",
        "redis" | "rediss" => "redis",
        "http" | "https" if role == "sink" => "webhook",
        _ => {
            return Fault::fatal(format!(
                "{url} cannot be a {role}. Use kafka://, nats://, amqp://, redis://, file://, \
                 {further}postgres://, mysql:// or sqlite://"
            ));
        }
    };
    Fault::fatal(format!(
        "this build cannot use {url}. Build commitpost with the Cargo feature `{feature}`"
    ))
}
