//! What a relay keeps in its state database: leases, positions and parked events.

pub mod lease;
pub mod parking;
mod selector;
mod store;
pub(crate) mod stored;

pub use selector::Selector;
pub use store::SqlStore;
