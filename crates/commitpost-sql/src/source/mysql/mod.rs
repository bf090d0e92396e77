//! The binlog of MySQL and MariaDB, and what the outbox and capture read from it.

mod binlog;
pub(crate) mod capture;
pub(crate) mod outbox;

use commitpost_core::Finding;

use crate::db::Database;

/// What `doctor` says of the settings of a server that is polled.
pub(crate) async fn inspect(database: &Database) -> Vec<Finding> {
    match binlog::Server::survey(database, "").await {
        Ok(server) => server.durability(),
        Err(fault) => vec![Finding::fail(fault)],
    }
}
