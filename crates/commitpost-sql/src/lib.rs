//! Internal to commitpost: database sources, sinks and relay state.
//!
//! This crate has no stable API. Applications depend on `commitpost` or `commitpost-relay`.

mod calls;
mod connection;
mod database;
pub mod inbox;
pub mod lease;
pub mod migrate;
pub mod outbox;
pub mod parking;
mod postgres;
mod sqlite;
mod store;

use std::sync::Arc;

pub use calls::Calls;
use commitpost::sql::Dialect;
use commitpost_core::{Context, Fault, Settings, Source};
pub use connection::Conn;
pub use database::Database;
pub use inbox::sink;
pub use store::SqlStore;

/// The source that reads a database. It takes the keys that it knows out of `settings`.
pub fn source(
    database: Database,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Source>, Fault> {
    let log = settings.choice("mode", &[("poll", false), ("log", true)])? == Some(true);
    match (log, database.dialect()) {
        (false, _) => Ok(Arc::new(outbox::Polling::new(database, settings, context)?)),
        (true, Dialect::Postgres) => postgres::outbox::source(database, settings, context),
        (true, Dialect::Sqlite) => Err(Fault::fatal(
            "SQLite has no log that a relay can read. Use mode = \"poll\"",
        )),
    }
}
