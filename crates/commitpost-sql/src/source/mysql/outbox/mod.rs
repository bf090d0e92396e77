//! `mode = "log"` on an outbox: its inserts, from the binlog.

mod backlog;
mod rebuild;
mod rows;
mod source;
mod stream;

use commitpost::sql::Statements;
pub(crate) use source::{leave_log_mode, source};

const SQL: Statements = Statements(include_str!("outbox.sql"));
