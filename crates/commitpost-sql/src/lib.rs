//! Internal to commitpost: database sources, sinks and relay state.
//!
//! This crate has no stable API. Applications depend on `commitpost` or `commitpost-relay`.

mod connection;
mod database;
pub mod lease;
pub mod migrate;
pub mod outbox;
mod postgres;
mod sqlite;
mod store;

use std::sync::Arc;

use commitpost_core::{Context, Fault, Settings, Sink};
pub use connection::Conn;
pub use database::Database;
pub use store::SqlStore;

/// The sink that writes to a database. It takes the keys that it knows out of `settings`.
pub fn sink(database: Database, _: &mut Settings, _: &Context) -> Result<Arc<dyn Sink>, Fault> {
    Err(Fault::fatal(format!("no sink takes the URL {database}")))
}
