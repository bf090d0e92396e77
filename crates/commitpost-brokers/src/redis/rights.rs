//! Finds out whether Redis will run a command for this user, without changing anything.
//!
//! Redis checks rights, its role and its memory before it looks at a command's arguments. So a
//! command that would write is tried with an argument that is always refused, and a complaint about
//! that argument means that the real one would run.

use commitpost_core::Fault;
use redis::{Cmd, RedisError, Value, cmd, pipe};

use super::connection::Connection;

/// The reason that Redis would refuse commands like `probe`, if it would.
pub async fn obstacle(connection: &Connection, probe: &Cmd) -> Result<Option<RedisError>, Fault> {
    let is_about_arguments = |error: &RedisError| match error.code() {
        Some("ERR") => !error.to_string().contains("unknown command"),
        code => code == Some("NOGROUP"),
    };
    let refusal = connection.attempt::<Value>(probe).await?.err();
    Ok(refusal.filter(|error| !is_about_arguments(error)))
}

/// Whether the user may run the command, but not on that key.
pub fn is_about_key(error: &RedisError) -> bool {
    error.code() == Some("NOPERM") && !error.to_string().contains("to run the")
}

/// An `XADD` with an id that no entry can have.
pub fn add_nothing(stream: &str) -> Cmd {
    cmd("XADD").arg(stream).arg(&["0-0", "a", "b"]).clone()
}

/// Checks the right to `MULTI`. When Redis refuses it, it still runs the commands sent behind it,
/// one by one.
pub async fn check_transactions(connection: &Connection) -> Result<(), Fault> {
    let tried = connection.run_all(pipe().cmd("MULTI").cmd("EXEC")).await;
    tried.map_err(|fault| fault.about("an empty transaction, which needs +multi and +exec, failed"))
}
