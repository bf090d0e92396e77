//! PostgreSQL's write-ahead log, and what the outbox and capture read from it.

pub(crate) mod capture;
pub(crate) mod log;
pub(crate) mod outbox;
