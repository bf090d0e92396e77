//! An outbox in log mode: rows inserted into a table, or messages emitted in place of one.

mod backlog;
mod charset;
mod fence;
mod messages;
pub(crate) mod proof;
mod reader;
mod rows;
mod source;

use commitpost::sql::Statements;

pub(crate) use source::{leave_log_mode, source};

const SQL: Statements = Statements(include_str!("outbox.sql"));
