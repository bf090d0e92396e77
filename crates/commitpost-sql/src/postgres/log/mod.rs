//! Owning a replication slot, whatever is read from it.
//!
//! [`Slot::claim`] makes or checks the slot and its publication, [`Tail`] streams from it and
//! moves the position, and a [`Feed`] turns the changes into events.

mod abandoned;
mod checkpoint;
mod claim;
mod doctor;
mod guard;
mod hazards;
mod partitions;
mod pending;
mod progress;
mod publication;
mod reading;
mod slot;
mod tail;

use commitpost::sql::Statements;

pub use abandoned::abandoned_slots;
pub(super) use claim::{Claim, Needs};
pub(super) use hazards::Hazard;
pub(super) use reading::{Change, Feed};
pub(super) use slot::Slot;
pub(crate) use slot::{release, settled_time, slot_of};
pub(super) use tail::Tail;

const SQL: Statements = Statements(include_str!("log.sql"));
