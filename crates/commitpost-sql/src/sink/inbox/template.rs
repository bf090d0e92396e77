//! Finds the `:name` parameters in a user's SQL, and leaves everything else as it is.

use commitpost::sql::{Dialect, mysql};

/// One statement. Each use of a name is a parameter of its own, so each can take its own type.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Template {
    pub slots: Vec<Placeholder>,
    /// The text after the last parameter.
    tail: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Placeholder {
    /// The text between the previous parameter and this one.
    before: String,
    pub name: String,
    /// A type to give it, where PostgreSQL cannot find one.
    pub cast: Option<&'static str>,
    /// Whether the database takes it as bytes.
    pub bytes: bool,
}

/// Operators that only JSON has, in two types between which PostgreSQL will not choose.
const JSON_OPERATORS: [&str; 9] = ["->", "#>", "#-", "@>", "<@", "@?", "@@", "?", "["];

/// Statements that would part the effect from the inbox's record of it.
const TRANSACTION_WORDS: [&str; 7] = [
    "begin", "start", "commit", "end", "rollback", "abort", "prepare",
];

/// MySQL commits before each of these, or may.
const COMMITTING_WORDS: [&str; 16] = [
    "alter", "analyze", "check", "create", "drop", "execute", "flush", "grant", "lock", "optimize",
    "rename", "repair", "revoke", "truncate", "unlock", "xa",
];

impl Template {
    /// Splits `sql` into its statements.
    pub fn parse(dialect: Dialect, sql: &str) -> Result<Vec<Self>, String> {
        let (mut all, mut current, mut blank) = (Vec::new(), Self::default(), true);
        let mut rest = sql;
        while let Some(first) = rest.chars().next() {
            let (length, comment) = token(dialect, rest)?;
            let (mut text, mut after) = rest.split_at(length);
            // A colon straight after a name or number is an array slice: `items[1:n]`.
            let attached = current
                .tail
                .ends_with(|c| is_word(c) || c == ']' || c == ')');
            if text == ":" && !attached && after.starts_with(|c: char| c.is_alphabetic()) {
                (text, after) = after.split_at(word(after));
                let operand = JSON_OPERATORS
                    .iter()
                    .any(|op| after.trim_start().starts_with(op));
                let json = operand && matches!(text, "data" | "headers");
                current.slots.push(Placeholder {
                    before: std::mem::take(&mut current.tail),
                    name: text.to_owned(),
                    cast: (json && dialect == Dialect::Postgres).then_some("jsonb"),
                    bytes: false,
                });
            } else if text == ";" {
                all.extend(Some(std::mem::take(&mut current)).filter(|_| !blank));
                (blank, rest) = (true, after);
                continue;
            } else if blank && let Err(refusal) = check_first_word(dialect, text) {
                return Err(refusal);
            } else if is_placeholder(dialect, text, after) {
                return Err(format!(
                    "it has the placeholder `{text}`. Name an attribute instead, such as :subject"
                ));
            } else {
                current.tail.push_str(text);
            }
            blank &= comment || first.is_whitespace();
            rest = after;
        }
        all.extend(Some(current).filter(|_| !blank));
        if all.is_empty() {
            return Err("it holds no statement".to_owned());
        }
        Ok(all)
    }

    pub fn render(&self, dialect: Dialect) -> String {
        let slot = |(slot, number): (&Placeholder, usize)| match slot.cast {
            Some(cast) => format!("{}({}::{cast})", slot.before, dialect.param(number)),
            None => format!("{}{}", slot.before, dialect.param(number)),
        };
        self.slots.iter().zip(1..).map(slot).collect::<String>() + &self.tail
    }
}

/// A statement from its first word on.
pub(super) fn without_preamble(dialect: Dialect, mut sql: &str) -> &str {
    loop {
        sql = sql.trim_start();
        match (!sql.is_empty()).then(|| token(dialect, sql)) {
            Some(Ok((length, true))) => sql = &sql[length..],
            Some(_) | None => return sql,
        }
    }
}

/// Refuses a statement that would end the inbox's transaction.
pub fn check_statement(dialect: Dialect, mut sql: &str) -> Result<(), String> {
    while let Some(first) = sql.chars().next() {
        let (length, comment) = token(dialect, sql)?;
        if !(comment || first.is_whitespace() || first == ';') {
            return check_first_word(dialect, &sql[..length]);
        }
        sql = &sql[length..];
    }
    Ok(())
}

fn check_first_word(dialect: Dialect, word: &str) -> Result<(), String> {
    let committing = COMMITTING_WORDS
        .iter()
        .filter(|_| dialect == Dialect::Mysql);
    let mut refused = TRANSACTION_WORDS.iter().chain(committing);
    match refused.any(|refused| word.eq_ignore_ascii_case(refused)) {
        true => Err(format!(
            "it runs inside the inbox's transaction, so it cannot have {word}. Remove that"
        )),
        false => Ok(()),
    }
}

/// The length of the token that `sql` starts with, and whether it is a comment.
fn token(dialect: Dialect, sql: &str) -> Result<(usize, bool), String> {
    if dialect == Dialect::Mysql {
        let length = mysql::token(sql).ok_or("a quote or comment is not closed")?;
        let comment = ["#", "--", "/*"]
            .iter()
            .any(|start| sql[..length].starts_with(start));
        return Ok((length, comment));
    }
    let postgres = dialect == Dialect::Postgres;
    let until = |from: usize, end: &str| Some(from + sql[from..].find(end)? + end.len());
    let length = match sql.as_bytes() {
        [b'-', b'-', ..] => return Ok((until(2, "\n").unwrap_or(sql.len()), true)),
        [b'/', b'*', ..] => {
            let end = if postgres {
                nested_comment(sql)
            } else {
                until(2, "*/")
            };
            return Ok((end.ok_or("a /* comment is not closed")?, true));
        }
        [b'e' | b'E', b'\'', ..] if postgres => escaped_string(sql),
        // A doubled quote reads as two strings side by side, which comes to the same.
        [b'\'' | b'"', ..] => until(1, &sql[..1]),
        [b'`', ..] if !postgres => until(1, "`"),
        [b'[', ..] if !postgres => until(1, "]"),
        [b'$', ..] if postgres => match dollar_tag(sql) {
            Some(tag) => until(tag.len(), tag),
            None => Some(word(sql)),
        },
        [b':', b':', ..] => Some(2),
        _ => sql
            .chars()
            .next()
            .map(|first| word(sql).max(first.len_utf8())),
    };
    Ok((length.ok_or("a quote is not closed")?, false))
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '$'
}

fn word(sql: &str) -> usize {
    sql.find(|c| !is_word(c)).unwrap_or(sql.len())
}

/// The database's own kinds of parameter, which we would not fill.
fn is_placeholder(dialect: Dialect, token: &str, after: &str) -> bool {
    let named = token == "@" && word(after) > 0 && dialect == Dialect::Sqlite;
    let numbered = token.starts_with('$') && !token.ends_with('$');
    named || numbered || (token == "?" && dialect != Dialect::Postgres)
}

fn dollar_tag(sql: &str) -> Option<&str> {
    let name = &sql[1..=sql[1..].find('$')?];
    let valid = name.chars().all(is_word) && !name.starts_with(|c: char| c.is_ascii_digit());
    valid.then(|| &sql[..name.len() + 2])
}

fn escaped_string(sql: &str) -> Option<usize> {
    let mut at = 2;
    loop {
        match sql.as_bytes().get(at..)? {
            [b'\\', ..] | [b'\'', b'\'', ..] => at += 2,
            [b'\'', ..] => return Some(at + 1),
            _ => at += 1,
        }
    }
}

fn nested_comment(sql: &str) -> Option<usize> {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 {
        match sql.as_bytes().get(at..)? {
            [b'/', b'*', ..] => (at, depth) = (at + 2, depth + 1),
            [b'*', b'/', ..] => (at, depth) = (at + 2, depth - 1),
            _ => at += 1,
        }
    }
    Some(at)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(dialect: Dialect, sql: &str) -> Result<String, String> {
        let parsed = Template::parse(dialect, sql)?;
        let all: Vec<_> = parsed.iter().map(|one| one.render(dialect)).collect();
        Ok(all.join("|"))
    }

    #[test]
    fn only_parameters_change() {
        for (sql, expected) in [
            ("CALL f(:id::uuid,:id)", "CALL f($1::uuid,$2)"),
            (
                "SELECT ':a''s;', \":b\", :id",
                "SELECT ':a''s;', \":b\", $1",
            ),
            (r"SELECT E'\':a', '\', :id", r"SELECT E'\':a', '\', $1"),
            (
                "SELECT $$:a$$, $x$ $$:b; $x$",
                "SELECT $$:a$$, $x$ $$:b; $x$",
            ),
            (
                "/* /* :a */ :b */ f(:id) -- :c",
                "/* /* :a */ :b */ f($1) -- :c",
            ),
            (
                "SELECT a[1:n], a[lo:hi], é$1",
                "SELECT a[1:n], a[lo:hi], é$1",
            ),
            ("CALL f(a := :id, b=>:type)", "CALL f(a := $1, b=>$2)"),
            ("SELECT :data ->> 'a'", "SELECT ($1::jsonb) ->> 'a'"),
            ("f(:id); g(:id); -- done", "f($1)| g($1)"),
        ] {
            assert_eq!(rendered(Dialect::Postgres, sql).unwrap(), expected);
        }
        let sqlite = rendered(Dialect::Sqlite, "SELECT [:a], `:b`, :data->>'$.c'");
        assert_eq!(sqlite.unwrap(), "SELECT [:a], `:b`, ?1->>'$.c'");
    }

    #[test]
    fn what_cannot_work_is_refused() {
        for (dialect, sql, cause) in [
            (Dialect::Postgres, "f(:id); /* */ Commit", "Commit"),
            (Dialect::Postgres, "f($1, $2)", "`$1`"),
            (Dialect::Postgres, "f($a$ :id)", "not closed"),
            (Dialect::Postgres, r"f(E'\", "not closed"),
            (Dialect::Postgres, " ; -- later", "no statement"),
            (Dialect::Mysql, "# first\nTRUNCATE t", "TRUNCATE"),
            (Dialect::Mysql, r"f('\', :id)", "not closed"),
            (Dialect::Sqlite, "f(?)", "`?`"),
            (Dialect::Sqlite, "f($id)", "`$id`"),
        ] {
            let error = rendered(dialect, sql).unwrap_err();
            assert!(error.contains(cause), "{sql}: {error}");
        }
    }

    proptest::proptest! {
        #[test]
        fn no_text_panics(sql in r#"[:$'"eE\\/*;\-\[\]a1é? \n]{0,24}"#) {
            for dialect in [Dialect::Mysql, Dialect::Postgres, Dialect::Sqlite] {
                rendered(dialect, &sql).ok();
            }
        }
    }
}
