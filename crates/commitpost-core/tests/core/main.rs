//! The engine and the wire formats, without any server.

mod engine;
mod simulation;
mod wire;
