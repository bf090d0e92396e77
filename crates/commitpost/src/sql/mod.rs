//! Internal, with no stable API: the little that commitpost needs of a database driver, so that
//! each piece of logic is written once for every database and driver.

mod dialect;
mod error;
pub mod mysql;
#[cfg(feature = "tokio-postgres")]
pub mod postgres;
#[cfg(feature = "rusqlite")]
pub mod sqlite;
mod value;

pub use dialect::{Dialect, Statements};
pub use error::{Error, ErrorKind};
pub use value::{Row, Value};

/// A connection or transaction. The SQL is in the executor's own dialect: see [`Statements`].
#[allow(async_fn_in_trait, reason = "a rusqlite transaction cannot be Send")]
pub trait Executor {
    fn dialect(&self) -> Dialect;

    async fn query(&mut self, sql: &str, params: &[Value]) -> Result<Vec<Row>, Error>;

    /// Returns the number of rows changed.
    async fn execute(&mut self, sql: &str, params: &[Value]) -> Result<u64, Error>;

    /// Announces the size of a result that the open transaction is about to read.
    async fn expect_bytes(&mut self, _bytes: u64) -> Result<(), Error> {
        Ok(())
    }
}

/// An array of [`Value`]s, from anything that converts to one.
#[doc(hidden)]
#[macro_export]
macro_rules! params {
    ($($value:expr),* $(,)?) => {
        [$($crate::sql::Value::from($value)),*]
    };
}
