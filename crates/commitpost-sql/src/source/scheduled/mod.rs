//! Scheduled events: moving them into the outbox when they are due, and reporting on them.

mod mover;
mod report;
#[cfg(test)]
mod simulation;
mod table;

use commitpost::sql::{Dialect, Statements};
pub use mover::{Mover, Round};
pub use report::{Scheduled, inspect, report, search};
pub use table::SqlTable;

const SQL: Statements = Statements(include_str!("scheduled.sql"));

/// The named statement, with its fragments filled in.
fn statement(dialect: Dialect, name: &str) -> String {
    let fragments = ["summary", "by_id", "due", "due_ms", "key", "now"];
    fragments.iter().fold(SQL.get(dialect, name), |sql, it| {
        sql.replace(&format!("<{it}>"), &SQL.get(dialect, it))
    })
}
