//! The user's rights on a table. The catalog leaves out what a user may not see, so only these
//! tell "there is none" from "none is shown".

use commitpost::sql::Error;

use super::words::{QualifiedName, Words, tokens};
use crate::db::Conn;

pub(super) async fn has_any(
    conn: &mut Conn,
    rights: &[&str],
    table: &QualifiedName,
) -> Result<bool, Error> {
    let mut held = false;
    for row in conn.script_rows("SHOW GRANTS").await? {
        let line = row.text(0)?;
        if concerns(line, rights, table) {
            // MySQL lists the exceptions to a global right.
            if line.starts_with("REVOKE") {
                return Ok(false);
            }
            held = true;
        }
    }
    Ok(held)
}

/// A right on some columns, or on databases by a pattern, does not count.
fn concerns(line: &str, rights: &[&str], table: &QualifiedName) -> bool {
    let (rest, database) = (&Vec::from_iter(tokens(line)), "");
    let (mut words, mut listed) = (Words { rest, database }, false);
    while !words.rest.is_empty() && !words.eat("ON") {
        match words.eat("ALL") || words.eat_any(rights) {
            true => listed |= !words.is_at(&["("]),
            false => words.skip(),
        }
    }
    let is_on = match words.rest {
        ["*", ".", "*", ..] => true,
        [database, ".", "*", ..] => {
            database.trim_matches(['`', '"']).replace('\\', "") == table.database
        }
        _ => words.name().as_ref() == Some(table),
    };
    listed && is_on
}
