//! What a statement in the binlog is. Columns never come from here, only transactions' bounds and
//! the names of truncated tables.

use commitpost::sql::mysql::token;

use crate::mysql::names;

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
    /// The table's database, if it is given, and its name.
    Truncate(Option<String>, String),
    /// `CREATE` or `DROP`, which can stand inside a transaction.
    Definition,
    Other,
}

impl Statement {
    pub fn of(sql: &str) -> Self {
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
            ["TRUNCATE", second] => truncated(&tokens[1 + usize::from(second == "TABLE")..]),
            ["CREATE" | "DROP", _] => Self::Definition,
            // MariaDB's `SET STATEMENT a = 1 FOR ...`
            ["SET", "STATEMENT"] => {
                let wrapper = tokens
                    .iter()
                    .position(|word| word.eq_ignore_ascii_case("FOR"));
                let inner = wrapper.map(|end| tokens[end + 1..].join(" "));
                inner.map_or(Self::Other, |inner| Self::of(&inner))
            }
            _ => Self::Other,
        }
    }
}

/// Whether any word or quoted name in a statement is this one.
pub(super) fn mentions(sql: &str, name: &str) -> bool {
    let name = name.to_lowercase();
    let is_named = |token: &str| token.trim_matches(['`', '"']).to_lowercase() == name;
    tokens(sql).any(is_named)
}

fn truncated(tokens: &[&str]) -> Statement {
    let mut name = String::new();
    for token in tokens {
        // A doubled quote reads as two quoted names side by side.
        let doubled = ['`', '"']
            .iter()
            .any(|&q| name.ends_with(q) && token.starts_with(q));
        if !(name.is_empty() || name.ends_with('.') || *token == "." || doubled) {
            break;
        }
        name += token;
    }
    let (database, table) = names::table(&name);
    Statement::Truncate(database, table)
}

/// Without spaces and comments. What stands in `/*!80000 ... */` is code.
fn tokens(mut sql: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        loop {
            sql = sql.trim_start();
            let mut marks = ["/*!", "/*M!", "*/"].iter();
            if let Some(rest) = marks.find_map(|mark| sql.strip_prefix(mark)) {
                sql = rest.trim_start_matches(|c: char| c.is_ascii_digit());
                continue;
            }
            let (first, rest) = sql.split_at(token(sql).unwrap_or(sql.len()).min(sql.len()));
            sql = rest;
            if !["#", "--", "/*"]
                .iter()
                .any(|start| first.starts_with(start))
            {
                return Some(first).filter(|first| !first.is_empty());
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncate_is_found_however_it_is_written() {
        for (sql, database, table) in [
            ("truncate t", None, "t"),
            (
                "/* app */ TRUNCATE\nTABLE shop . `a``b.c` WAIT 3",
                Some("shop"),
                "a`b.c",
            ),
            ("/*!40000 TRUNCATE TABLE `table` */ -- done", None, "table"),
            (
                "SET STATEMENT lock_wait_timeout=1 FOR TRUNCATE \"é\";",
                None,
                "é",
            ),
        ] {
            let expected = Statement::Truncate(database.map(Into::into), table.into());
            assert_eq!(Statement::of(sql), expected, "{sql}");
        }
    }
}
