//! Transactional outbox and inbox: events that commit with your data and take effect once.

mod error;
pub mod inbox;
#[doc(hidden)]
pub mod schema;
#[doc(hidden)]
pub mod sql;

pub use commitpost_core::{Event, Version};
pub use error::Error;

/// An open transaction of a supported driver.
pub trait Transaction: sql::Executor {}
