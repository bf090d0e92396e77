//! How a raw change is told from other events. The type says it, since that survives any broker.

use crate::Event;

/// Followed by `snapshot`, `insert`, `update` or `delete`.
pub const ROW: &str = "commitpost.row.";

/// Followed by `truncate`, `rebuild` or `schema`.
pub const TABLE: &str = "commitpost.table.";

pub fn is_about_row(event: &Event) -> bool {
    event.event_type.starts_with(ROW)
}

pub fn is_about_table(event: &Event) -> bool {
    event.event_type.starts_with(TABLE)
}

/// Whether every row of the table with a lower version than this event's is gone.
pub fn raises_floor(event: &Event) -> bool {
    let op = event.event_type.strip_prefix(TABLE);
    matches!(op, Some("truncate" | "rebuild"))
}
