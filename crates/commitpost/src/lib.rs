//! Transactional outbox and inbox: events that commit with your data and take effect once.
//!
//! A producer calls [`outbox::enqueue`] in the transaction that changes its data, and the
//! `commitpost` relay delivers what commits. A consumer calls [`Inbox::accept`](inbox::Inbox::accept)
//! in the transaction that holds the effect, and applies what that returns. Both need the tables
//! that `commitpost init URL` creates. This crate opens no connection and links no broker client.
//!
//! Turn on the feature for your driver:
//!
//! | Feature | Takes |
//! |---|---|
//! | `sqlx-mysql` | `sqlx::Transaction<'_, MySql>`, for MySQL and MariaDB |
//! | `sqlx-postgres` | `sqlx::Transaction<'_, Postgres>` |
//! | `sqlx-sqlite` | `sqlx::Transaction<'_, Sqlite>` |
//! | `tokio-postgres` | `tokio_postgres::Transaction` |
//! | `rusqlite` | `rusqlite::Transaction`, through the module `blocking` |

#![warn(missing_docs)]

#[cfg(feature = "rusqlite")]
pub mod blocking;
mod drivers;
mod error;
pub mod inbox;
pub mod outbox;
mod scheduled;
#[doc(hidden)]
pub mod schema;
#[doc(hidden)]
pub mod sql;
pub mod testing;

pub use commitpost_core::{Event, Version};
pub use error::Error;
pub use uuid::Uuid;

/// An open transaction of a supported driver. It is not for other crates to implement.
///
/// A pool or a bare connection is not one, so a record cannot be committed apart from its effect:
///
/// ```compile_fail,E0277
/// async fn consume(inbox: &commitpost::inbox::Inbox, pool: &mut sqlx::PgPool) {
///     inbox.ready(pool).await;
/// }
/// ```
pub trait Transaction: sql::Executor {}
