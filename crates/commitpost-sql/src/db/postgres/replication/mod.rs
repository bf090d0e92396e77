//! PostgreSQL's streaming replication protocol, and the `pgoutput` messages that it carries.

mod client;
mod deadline;
mod frames;
mod login;
pub mod pgoutput;
#[cfg(test)]
mod properties;
mod stream;

pub(crate) use client::{Client, Identity, PINNED_SETTINGS, UNCHECKED_TEXT};
pub(crate) use deadline::{PATIENCE, within};
pub(crate) use pgoutput::Lsn;
pub(crate) use stream::{Feedback, Inbound};
