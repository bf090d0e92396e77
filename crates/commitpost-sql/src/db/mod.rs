//! Connections to each kind of database, behind one [`Database`] and one [`Conn`].

mod bytes;
mod calls;
mod connection;
mod database;
mod deadline;
pub(crate) mod mysql;
mod net;
mod parameters;
pub(crate) mod policies;
pub(crate) mod postgres;
mod savepoint;
mod sqlite;

pub use self::bytes::bucket_of;
pub(crate) use self::bytes::{hex, text_or_hex, unhex};
pub use calls::Calls;
pub use connection::Conn;
pub use database::Database;
pub(crate) use deadline::within;
