//! What an operator can ask of a pipeline. All of it works from the servers, with or without a
//! running relay.

mod doctor;
mod inboxes;
mod retire;
mod shelves;
mod status;

use std::time::Duration;

pub use doctor::doctor;
pub use inboxes::{Inbox, inboxes};
pub use retire::retire;
pub use shelves::{Shelf, shelves};
pub use status::{SinkStatus, Stall, Status, status};

/// How long a source or sink may take to answer an operator.
const PATIENCE: Duration = Duration::from_secs(20);
