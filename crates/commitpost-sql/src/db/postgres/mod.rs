//! Connections to PostgreSQL.

mod options;
pub(crate) mod replication;
mod session;
pub(crate) mod socket;
mod target;

pub(crate) use session::{Session, UncheckedText};
pub(crate) use target::Target;
