//! What is particular to PostgreSQL.

mod options;
mod target;
mod tls;
mod wire;

pub(crate) use target::{Session, Target};
