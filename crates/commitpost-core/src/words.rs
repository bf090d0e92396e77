//! Wording that messages share.

use std::fmt::Display;

/// "1 event" or "2 events", for a noun whose plural ends in s.
pub fn counted(count: impl Display, noun: &str) -> String {
    match count.to_string().as_str() {
        "1" => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
