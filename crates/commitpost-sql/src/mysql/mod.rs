//! What is particular to MySQL and MariaDB.
//!
//! The client is a thin one of our own, as the binlog must be read packet by packet: a driver's
//! stream inflates a whole compressed transaction in memory, and passes over one it cannot parse.

mod binlog;
pub(crate) mod capture;
mod client;
mod cursor;
mod login;
pub(crate) mod names;
pub(crate) mod outbox;
mod packets;
mod rows;
mod session;
mod target;

use commitpost_core::Finding;
pub(crate) use session::{BEGIN, ENDED, Session};
pub(crate) use target::Target;

/// What `doctor` says of the settings of a server that is polled.
pub(crate) async fn inspect(database: &crate::Database) -> Vec<Finding> {
    match binlog::Server::survey(database, "").await {
        Ok(server) => server.durability(),
        Err(fault) => vec![Finding::fail(fault)],
    }
}
