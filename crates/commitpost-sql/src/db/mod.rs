//! Connections to each kind of database, behind one [`Database`] and one [`Conn`].

mod calls;
mod connection;
mod database;
mod keys;
pub(crate) mod mysql;
mod net;
mod parameters;
pub(crate) mod policies;
pub(crate) mod postgres;
mod savepoint;
mod sqlite;

pub use calls::Calls;
pub use connection::Conn;
pub use database::Database;
pub use keys::bucket_of;
pub(crate) use keys::{hex, text_or_hex};
