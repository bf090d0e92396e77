//! Each driver's transaction as a [`Transaction`](crate::Transaction).

#[cfg(any(
    feature = "sqlx-mysql",
    feature = "sqlx-postgres",
    feature = "sqlx-sqlite"
))]
mod sqlx;
#[cfg(feature = "tokio-postgres")]
mod tokio_postgres;
