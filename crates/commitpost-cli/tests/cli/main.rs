//! The `commitpost` binary, run as a user runs it, against real servers.

#[macro_use]
pub mod db;
pub mod support;
