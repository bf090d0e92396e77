//! Connections to MySQL and MariaDB.
//!
//! The client is a thin one of our own, as the binlog must be read packet by packet: a driver's
//! stream inflates a whole compressed transaction in memory, and passes over one it cannot parse.

pub(crate) mod client;
pub(crate) mod cursor;
mod login;
pub(crate) mod names;
mod packets;
pub(crate) mod rows;
mod session;
mod target;

pub(crate) use session::{BEGIN, ENDED, Session};
pub(crate) use target::Target;
