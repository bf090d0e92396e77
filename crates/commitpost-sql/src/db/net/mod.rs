//! Byte streams to servers, with or without TLS.

mod meter;
pub(crate) mod tls;
mod wire;

pub(crate) use meter::Meter;
pub(crate) use wire::{Negotiated, Transport, Wire};
