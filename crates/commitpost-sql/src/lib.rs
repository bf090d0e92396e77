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
mod postgres;
mod sqlite;
mod store;

pub use calls::Calls;
pub use connection::Conn;
pub use database::Database;
pub use inbox::sink;
pub use store::SqlStore;
