//! The sinks that write to a database.

pub mod inbox;
pub mod mirror;

use std::sync::Arc;

use commitpost_core::{Context, Fault, Settings, Sink};
use inbox::{InboxOptions, sink_with};
use mirror::Mirror;

use crate::db::Database;

/// The sink that writes to a database. It takes the keys that it knows out of `settings`.
pub fn sink(
    database: Database,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Sink>, Fault> {
    let options = InboxOptions::read(settings, context)?;
    if let Some(mirror) = Mirror::read(&options, settings, context)? {
        return Ok(sink_with(database, options, Arc::new(mirror)));
    }
    inbox::sink_with_handler(database, options, settings)
}
