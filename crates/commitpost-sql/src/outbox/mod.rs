//! Outbox tables, ours and users' own: what their rows mean, polling them, and pruning ours.

mod archive;
mod flight;
mod layout;
mod mapping;
mod poll;
mod queries;
pub mod readers;
mod scan;
mod ties;
mod trial;

pub use archive::{Archive, Entry, Selector, Shortfall};
pub(crate) use layout::text_or_hex;
pub use layout::{Layout, TableColumn};
pub use mapping::{Mapping, Role};
pub use poll::Polling;
pub(crate) use queries::marker;
