//! What a broker declares about itself.

use std::sync::Arc;

use crate::{Context, Endpoint, Fault, Settings, Sink, Source};

/// Makes a source or sink. It does no I/O, and takes the keys that it knows out of the settings.
pub type Make<T> = fn(&Endpoint, &mut Settings, &Context) -> Result<Arc<T>, Fault>;

#[derive(Clone, Copy)]
pub struct Connector {
    pub sink: Make<dyn Sink>,
    pub source: Option<Make<dyn Source>>,
}
