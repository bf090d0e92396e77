//! Internal to commitpost: broker, webhook and file sources and sinks.
//!
//! This crate has no stable API. Applications depend on `commitpost` or `commitpost-relay`.

pub mod binding;
pub mod feed;
pub mod format;
pub mod link;
pub mod tls;
pub mod topic;

mod debezium;
mod file;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "webhook")]
mod webhook;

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
        #[cfg(feature = "nats")]
        "nats" | "tls" => nats::sink,
        #[cfg(feature = "rabbitmq")]
        "amqp" | "amqps" => rabbitmq::sink,
        #[cfg(feature = "redis")]
        "redis" | "rediss" => redis::sink,
        #[cfg(feature = "webhook")]
        "http" | "https" => webhook::sink,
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
        #[cfg(feature = "nats")]
        "nats" | "tls" => nats::source,
        #[cfg(feature = "rabbitmq")]
        "amqp" | "amqps" => rabbitmq::source,
        #[cfg(feature = "redis")]
        "redis" | "rediss" => redis::source,
        _ => return Err(unknown("source", url, "")),
    };
    make(url, settings, context)
}

fn unknown(role: &str, url: &Endpoint, further: &str) -> Fault {
    let feature = match url.scheme() {
        "kafka" => "kafka",
        "nats" | "tls" => "nats",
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
