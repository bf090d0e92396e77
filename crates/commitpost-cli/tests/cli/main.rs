//! The `commitpost` binary, run as a user runs it, against real servers.
