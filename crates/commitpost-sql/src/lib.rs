//! Internal to commitpost: database sources, sinks and relay state.
//!
//! This crate has no stable API. Applications depend on `commitpost` or `commitpost-relay`.

mod calls;
mod capture;
mod connection;
mod database;
pub mod inbox;
pub mod lease;
pub mod migrate;
pub mod mirror;
mod mysql;
pub mod outbox;
mod parameters;
pub mod parking;
mod postgres;
mod sqlite;
mod store;
mod stored;
mod tls;

use std::sync::Arc;

pub use calls::Calls;
pub use capture::PROGRESS;
use commitpost::sql::Dialect;
use commitpost_core::{Context, Fault, Settings, Source};
pub use connection::Conn;
pub use database::Database;
pub use inbox::sink;
pub use postgres::log::abandoned_slots;
pub use store::SqlStore;

const LOG_KEYS: [&str; 8] = [
    "capture",
    "heartbeat",
    "message_prefix",
    "publication",
    "slot",
    "snapshot",
    "wal_budget",
    "wal_warning",
];

/// The source that reads a database. It takes the keys that it knows out of `settings`.
pub fn source(
    database: Database,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Source>, Fault> {
    let captures = settings.peek("capture").is_some();
    let log = settings.choice("mode", &[("poll", false), ("log", true)])?;
    let mut stray = LOG_KEYS.iter().filter(|key| settings.peek(key).is_some());
    if let (false, Some(key)) = (log.unwrap_or(captures), stray.next()) {
        return Err(Fault::Fatal(format!("`{key}` needs mode = \"log\"")));
    }
    match (log.unwrap_or(captures), database.dialect()) {
        (_, Dialect::Sqlite) if captures => Err(Fault::fatal(
            "SQLite has no log to `capture` from. Write events to an outbox",
        )),
        (true, Dialect::Postgres) if captures => {
            postgres::capture::source(database, settings, context)
        }
        (true, Dialect::Mysql) if captures => mysql::capture::source(database, settings, context),
        (false, _) => Ok(Arc::new(outbox::Polling::new(database, settings, context)?)),
        (true, Dialect::Postgres) => postgres::outbox::source(database, settings, context),
        (true, Dialect::Mysql) => mysql::outbox::source(database, settings, context),
        (true, Dialect::Sqlite) => Err(Fault::fatal(
            "SQLite has no log that a relay can read. Use mode = \"poll\"",
        )),
    }
}
