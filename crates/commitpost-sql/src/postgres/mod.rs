//! What is particular to PostgreSQL.

pub(crate) mod capture;
pub(crate) mod log;
mod options;
pub(crate) mod outbox;
mod replication;
mod socket;
mod target;
mod tls;
mod wire;

pub(crate) use target::{Session, Target};
pub(crate) use tls::{Mode, Tls};
pub(crate) use wire::Wire;
