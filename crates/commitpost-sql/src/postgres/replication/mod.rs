//! PostgreSQL's streaming replication protocol, and the `pgoutput` messages that it carries.

mod client;
mod frames;
mod login;
pub mod pgoutput;
#[cfg(test)]
mod properties;
mod stream;

pub(super) use client::{Client, Identity, PATIENCE, PINNED_SETTINGS, UNCHECKED_TEXT, within};
pub(super) use pgoutput::Lsn;
pub(super) use stream::{Feedback, Inbound};
