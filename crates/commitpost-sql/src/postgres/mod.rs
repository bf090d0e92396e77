//! What is particular to PostgreSQL.

mod target;

pub(crate) use target::{Session, Target};
