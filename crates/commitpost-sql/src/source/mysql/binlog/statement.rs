//! What a statement in the binlog is. Columns never come from here, only transactions' bounds and
//! the names of truncated tables.

use super::words::{QualifiedName, Words, tokens};
use crate::db::mysql::names;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Statement {
    Begin,
    Commit,
    Rollback,
    Savepoint(String),
    RollbackTo(String),
    /// Each with the XA transaction's id.
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
    Truncate(QualifiedName),
    /// `CREATE` or `DROP`, which can stand inside a transaction.
    Definition,
    Other,
}

impl Statement {
    /// `database` is the session's default.
    pub fn of(database: &str, sql: &str) -> Self {
        let tokens = Vec::from_iter(tokens(sql).take(32));
        let words = Vec::from_iter(tokens.iter().take(2).map(|word| word.to_ascii_uppercase()));
        let after = |count: usize| tokens[count..].concat();
        let savepoint = |count| names::split(&after(count)).concat().to_lowercase();
        match Vec::from_iter(words.iter().map(String::as_str))[..] {
            ["BEGIN"] | ["XA", "START"] => Self::Begin,
            ["COMMIT"] => Self::Commit,
            ["ROLLBACK"] => Self::Rollback,
            ["SAVEPOINT", _] => Self::Savepoint(savepoint(1)),
            ["ROLLBACK", "TO"] => Self::RollbackTo(savepoint(2)),
            ["XA", "END"] => Self::XaEnd(after(2)),
            ["XA", "COMMIT"] => Self::XaCommit(after(2)),
            ["XA", "ROLLBACK"] => Self::XaRollback(after(2)),
            ["TRUNCATE", second] => {
                let rest = &tokens[1 + usize::from(second == "TABLE")..];
                let table = Words { rest, database }.name();
                table.map_or(Self::Other, Self::Truncate)
            }
            ["CREATE" | "DROP", _] => Self::Definition,
            // MariaDB's `SET STATEMENT a = 1 FOR ...`
            ["SET", "STATEMENT"] => {
                let wrapper = tokens
                    .iter()
                    .position(|word| word.eq_ignore_ascii_case("FOR"));
                let inner = wrapper.map(|end| tokens[end + 1..].join(" "));
                inner.map_or(Self::Other, |inner| Self::of(database, &inner))
            }
            _ => Self::Other,
        }
    }

    pub fn ends_transaction(&self) -> bool {
        matches!(
            self,
            Self::Commit | Self::Rollback | Self::XaCommit(_) | Self::XaRollback(_)
        )
    }
}

/// Whether any word or quoted name in a statement is this one.
pub(super) fn mentions(sql: &str, name: &str) -> bool {
    let name = name.to_lowercase();
    let is_named = |token: &str| token.trim_matches(['`', '"']).to_lowercase() == name;
    tokens(sql).any(is_named)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncate_is_found_however_it_is_written() {
        for (sql, database, table) in [
            ("truncate t", "app", "t"),
            (
                "/* app */ TRUNCATE\nTABLE shop . `a``b.c` WAIT 3",
                "shop",
                "a`b.c",
            ),
            ("/*!40000 TRUNCATE TABLE `table` */ -- done", "app", "table"),
            (
                "SET STATEMENT lock_wait_timeout=1 FOR TRUNCATE \"é\";",
                "app",
                "é",
            ),
        ] {
            let (database, name) = (database.to_owned(), table.to_owned());
            let expected = Statement::Truncate(QualifiedName { database, name });
            assert_eq!(Statement::of("app", sql), expected, "{sql}");
        }
    }
}
