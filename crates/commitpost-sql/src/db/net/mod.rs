//! Byte streams to servers, with or without TLS.

pub(crate) mod tls;
mod wire;

pub(crate) use wire::{Negotiated, Transport, Wire};
