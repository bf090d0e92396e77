//! What is particular to PostgreSQL.

pub(crate) mod capture;
pub(crate) mod log;
mod options;
pub(crate) mod outbox;
pub(crate) mod policies;
mod replication;
mod session;
mod socket;
mod target;
mod wire;

pub(crate) use session::{Session, UncheckedText};
pub(crate) use target::Target;
pub(crate) use wire::{Transport, Wire};
