//! Transactional outbox and inbox: events that commit with your data and take effect once.

#[doc(hidden)]
pub mod schema;
#[doc(hidden)]
pub mod sql;

pub use commitpost_core::{Event, Version};
