//! What the text of a statement, trigger, view or routine writes, reads and calls. In doubt it
//! gives too much.

use std::collections::BTreeSet;

use super::{
    RowAction,
    words::{QualifiedName, Words, tokens},
};

const MODIFIERS: [&str; 6] = [
    "LOW_PRIORITY",
    "HIGH_PRIORITY",
    "DELAYED",
    "IGNORE",
    "INTO",
    "TABLE",
];

/// What can follow a list of tables.
const ENDS: [&str; 9] = [
    ";",
    "SET",
    "WHERE",
    "GROUP",
    "HAVING",
    "ORDER",
    "LIMIT",
    "UNION",
    "RETURNING",
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StatementEffect {
    Write(QualifiedName, RowAction),
    Read(QualifiedName),
    /// Of a stored routine.
    Call(QualifiedName),
    /// A plain word before a bracket: a stored function, unless the server has a use for the word.
    MaybeCall(QualifiedName),
}

pub(super) fn effects(database: &str, sql: &str) -> BTreeSet<StatementEffect> {
    let rest = &Vec::from_iter(tokens(sql));
    let (mut words, mut found) = (Words { rest, database }, BTreeSet::new());
    let write = |tables: Vec<QualifiedName>, action| {
        let each = move |table| StatementEffect::Write(table, action);
        tables.into_iter().map(each)
    };
    let mut inserted = Vec::new();
    while let Some(first) = words.rest.first() {
        let replaces = words.is_at(&["REPLACE"]);
        if words.eat_any(&["INSERT (", "REPLACE (", "FOR UPDATE"]) {
            continue;
        } else if words.eat_any(&["INSERT", "REPLACE", "INTO TABLE"]) {
            while words.eat_any(&MODIFIERS) {}
            inserted = Vec::from_iter(words.name());
            found.extend(write(inserted.clone(), RowAction::Insert));
            found.extend(write(inserted.clone(), RowAction::Delete).filter(|_| replaces));
        } else if words.eat("DUPLICATE KEY UPDATE") {
            found.extend(write(inserted.clone(), RowAction::Update));
        } else if words.eat("UPDATE") {
            while words.eat_any(&MODIFIERS) {}
            found.extend(write(tables(words), RowAction::Update));
        } else if words.eat("DELETE") {
            let mut from = words;
            from.pass("FROM");
            found.extend(write(tables(from), RowAction::Delete));
        } else if words.eat("FROM") {
            found.extend(tables(words).into_iter().map(StatementEffect::Read));
        } else if words.eat("CALL") {
            found.extend(words.name().map(StatementEffect::Call));
        } else {
            let before = words.rest.len();
            match words.name() {
                Some(name) if words.is_at(&["("]) => {
                    let is_plain = before - words.rest.len() == 1 && name.name == *first;
                    found.insert(match is_plain {
                        true => StatementEffect::MaybeCall(name),
                        false => StatementEffect::Call(name),
                    });
                }
                Some(_) => {}
                None => drop(words.take()),
            }
        }
    }
    found
}

/// The tables of a list with joins, without those of its subqueries.
fn tables(mut words: Words) -> Vec<QualifiedName> {
    let (mut found, mut depth, mut is_due) = (Vec::new(), 0_usize, true);
    while !words.rest.is_empty() && !words.is_at(&ENDS) {
        if words.is_at(&["USING ("]) {
            words.take();
        } else if words.eat_any(&[".", "FOR"]) {
            words.skip();
        } else if words.eat_any(&[",", "JOIN", "STRAIGHT_JOIN", "USING"]) {
            is_due = true;
        } else if is_due && !words.is_at(&["( SELECT", "( WITH"]) && words.eat("(") {
            depth += 1;
        } else if words.eat(")") {
            let Some(outer) = depth.checked_sub(1) else {
                break;
            };
            depth = outer;
        } else {
            match std::mem::take(&mut is_due).then(|| words.name()).flatten() {
                Some(table) => found.push(table),
                None => words.skip(),
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_written_table_and_stored_routine_is_found() {
        for (sql, expected) in [
            (
                "REPLACE INTO p.c (a) SELECT replace(a, 'x.f(', ''), x.g() FROM t FOR UPDATE",
                "Insert p.c, Delete p.c, x.g()",
            ),
            (
                "UPDATE (a x JOIN o.b USING (id, n)) USE INDEX FOR ORDER BY (i), c SET a.n = 1",
                "Update app.a, Update app.c, Update o.b",
            ),
            (
                "DELETE x FROM a x JOIN (SELECT 1 FROM t) s ON x.order = `f`(1), b WHERE 1",
                "Delete app.a, Delete app.b, app.f()",
            ),
            (
                "BEGIN INSERT a SET n = 1 ON DUPLICATE KEY UPDATE n = 2; CALL p; END",
                "Insert app.a, Update app.a, app.p()",
            ),
            ("LOAD DATA INFILE 'f' INTO TABLE `a`", "Insert app.a"),
        ] {
            let shown = effects("app", sql).into_iter();
            let shown = shown.filter_map(|effect| match effect {
                StatementEffect::Write(table, action) => Some(format!("{action:?} {table}")),
                StatementEffect::Call(routine) => Some(format!("{routine}()")),
                StatementEffect::Read(_) | StatementEffect::MaybeCall(_) => None,
            });
            assert_eq!(Vec::from_iter(shown).join(", "), expected, "{sql}");
        }
    }
}
