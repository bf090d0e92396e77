//! Internal to commitpost: broker, webhook and file sources and sinks.
//!
//! This crate has no stable API. Applications depend on `commitpost` or `commitpost-relay`.

use std::sync::Arc;

use commitpost_core::{Context, Endpoint, Fault, Settings, Sink, Source};

/// The sink that a URL names. It takes the keys that it knows out of `settings`.
pub fn sink(url: &Endpoint, _: &mut Settings, _: &Context) -> Result<Arc<dyn Sink>, Fault> {
    Err(Fault::fatal(format!("no sink takes the URL {url}")))
}

/// The source that a URL names. It takes the keys that it knows out of `settings`.
pub fn source(url: &Endpoint, _: &mut Settings, _: &Context) -> Result<Arc<dyn Source>, Fault> {
    Err(Fault::fatal(format!("no source reads the URL {url}")))
}
