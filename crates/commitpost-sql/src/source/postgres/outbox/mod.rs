//! An outbox in log mode: rows inserted into a table, or messages emitted in place of one.

mod backlog;
mod charset;
mod fence;
mod messages;
mod rows;
mod source;
mod stream;
mod text;

use commitpost::sql::Statements;

pub(crate) use fence::complete_proof;
pub(crate) use source::{leave_log_mode, source};

const SQL: Statements = Statements(include_str!("outbox.sql"));
