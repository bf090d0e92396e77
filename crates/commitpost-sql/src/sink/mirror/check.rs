//! Reads a batch's rows back before it commits.
//!
//! A server reports success for a write that a trigger or a rule dropped, and for a value that it
//! rounded, cut short or replaced. So each row must be found as the batch left it, or the batch fails.

use std::collections::{BTreeMap, HashMap};

use commitpost::sql::{Dialect, Error, ErrorKind, Row, Value};

use super::{
    change::{MirrorAction, MirrorChange},
    copy::pause,
    table::{Key, MOST_ROWS, MirrorTable},
    value::ValueKind,
};
use crate::db::{Call, Conn};

/// The changes of one table.
pub(super) type TableChanges<'a> = Vec<&'a MirrorChange<'a>>;

/// A row as the batch should leave it.
struct Expected<'a> {
    key: &'a [Value],
    action: MirrorAction,
    values: BTreeMap<usize, &'a Value>,
}

enum Mismatch {
    Absent,
    Remains,
    Altered(usize),
}

pub(super) async fn written(conn: &mut Conn, tables: &[TableChanges<'_>]) -> Result<(), Error> {
    let (mut expected, mut lookups, mut asked) = (Vec::new(), Vec::new(), Vec::new());
    for changes in tables {
        expected.push((changes[0].copy, expect(changes[0].copy, changes)));
    }
    for (copy, rows) in &expected {
        for rows in rows.chunks(MOST_ROWS) {
            let (query, columns) = lookup(copy, rows);
            lookups.push((*copy, rows, columns));
            asked.push(query);
        }
    }
    let found = conn.query_all(asked).await?;
    for ((copy, rows, columns), found) in lookups.into_iter().zip(found) {
        if let Some(flaw) = find_flaw(copy, rows, &columns, &found)? {
            let interceptors = MirrorTable::interceptors(conn, &[copy]).await?;
            return Err(explain(
                copy,
                &flaw,
                interceptors.into_iter().flatten().next(),
            ));
        }
    }
    Ok(())
}

fn expect<'a>(copy: &MirrorTable, changes: &[&'a MirrorChange<'a>]) -> Vec<(Key, Expected<'a>)> {
    let mut rows = HashMap::<Key, Expected<'_>>::new();
    for change in changes {
        let row = rows.entry(copy.key_of(&change.key)).or_insert(Expected {
            key: &change.key,
            action: change.action,
            values: BTreeMap::new(),
        });
        if change.action != MirrorAction::Update {
            row.action = change.action;
            row.values.clear();
        }
        let values = change.values.iter().map(|(at, value)| (*at, value));
        row.values.extend(values);
    }
    Vec::from_iter(rows)
}

/// The query that reads these rows back, and the columns that follow the key in it.
fn lookup(copy: &MirrorTable, rows: &[(Key, Expected<'_>)]) -> (Call, Vec<usize>) {
    let is_sent = |at: &usize| rows.iter().any(|(_, row)| row.values.contains_key(at));
    let columns = Vec::from_iter((0..copy.columns.len()).filter(is_sent));
    let all = copy.key.iter().chain(&columns);
    let mut selected = Vec::from_iter(all.map(|&at| copy.selected(at)));
    // Whether this transaction wrote the row.
    selected.push(match copy.dialect {
        Dialect::Postgres => "age(t.xmin) <= 0".to_owned(),
        Dialect::Mysql | Dialect::Sqlite => "1".to_owned(),
    });
    let keys = Vec::from_iter(rows.iter().map(|(_, row)| row.key));
    let (query, params) = copy.lookup(&selected.join(", "), &keys);
    (Call::query(query, params), columns)
}

fn find_flaw(
    copy: &MirrorTable,
    rows: &[(Key, Expected<'_>)],
    columns: &[usize],
    found: &[Row],
) -> Result<Option<Mismatch>, Error> {
    let mut found: HashMap<Key, &Row> =
        found.iter().map(|row| (copy.key_of(&row.0), row)).collect();
    let mut absent = 0;
    for (key, row) in rows {
        let held = match (found.remove(key), row.action) {
            (None, MirrorAction::Delete | MirrorAction::Update) => continue,
            (None, MirrorAction::Upsert) => {
                absent += 1;
                continue;
            }
            (Some(_), MirrorAction::Delete) => return Ok(Some(Mismatch::Remains)),
            (Some(held), MirrorAction::Upsert | MirrorAction::Update) => held,
        };
        let is_ours = held.int(copy.key.len() + columns.len())? != 0;
        for (&at, held) in columns.iter().zip(&held.0[copy.key.len()..]) {
            let Some(&sent) = row.values.get(&at) else {
                continue;
            };
            let kind = copy.columns[at].kind;
            let is_respelled =
                kind == ValueKind::Other && is_ours && *sent != Value::Null && *held != Value::Null;
            if !is_respelled && !kind.is_same(sent, held) {
                return Ok(Some(Mismatch::Altered(at)));
            }
        }
    }
    // The server found the rows that are left by our keys, and only spells them in its own way.
    let respells = |&at: &usize| copy.columns[at].kind == ValueKind::Other;
    let respelled = found.len() * usize::from(copy.key.iter().any(respells));
    Ok((absent > respelled).then_some(Mismatch::Absent))
}

/// With a trigger or a rule in the way, no event is to blame.
fn explain(copy: &MirrorTable, flaw: &Mismatch, interceptors: Option<String>) -> Error {
    let table = &copy.name;
    let (what, advice) = match *flaw {
        Mismatch::Absent => (
            format!("{table} does not have a row under the key that it was written with"),
            "Give its key the source's types, and a collation that minds case and spaces"
                .to_owned(),
        ),
        Mismatch::Remains => (
            format!("{table} still has a row that was deleted"),
            "Remove what keeps it there".to_owned(),
        ),
        Mismatch::Altered(at) => {
            let column = &copy.columns[at];
            let (name, declared) = (copy.dialect.quote(&column.name), column.declared.trim());
            let advice = if column.is_fixed {
                format!("Run ALTER TABLE {table} ALTER COLUMN {name} SET GENERATED BY DEFAULT;")
            } else if (copy.dialect, column.kind) == (Dialect::Mysql, ValueKind::Json) {
                format!(
                    "That type rounds long numbers. Run ALTER TABLE {table} MODIFY {name} LONGTEXT;"
                )
            } else if column.is_computed {
                "The copy computes it: give it the source's expression, or make it a plain column"
                    .to_owned()
            } else {
                "Give it a type that holds the source's values, and no trigger that sets it"
                    .to_owned()
            };
            let what = format!("{table} did not keep the value for {name} ({declared}) as it was");
            (what, advice)
        }
    };
    match interceptors {
        Some(names) => pause(format!(
            "{what}. Drop or disable {names}. If not that: {advice}"
        )),
        None => Error::new(ErrorKind::Data, format!("{what}. {advice}")),
    }
}

/// Refuses a row that would overwrite another, whose key only the copy takes for the same. That is
/// known where the changes come straight from PostgreSQL, in which text has one spelling.
pub(super) async fn keys_stay_apart(
    conn: &mut Conn,
    tables: &[TableChanges<'_>],
) -> Result<(), Error> {
    let (mut owners, mut asked) = (Vec::new(), Vec::new());
    for changes in tables {
        let (copy, mut keys) = (changes[0].copy, Vec::new());
        for change in changes {
            let source = change.event.origin.as_ref().map(|origin| &origin.table);
            if change.action == MirrorAction::Upsert
                && source.is_some_and(|source| copy.merges_keys_of(source))
            {
                keys.push(&change.key[..]);
            }
        }
        for keys in keys.chunks(MOST_ROWS) {
            let selected = Vec::from_iter(copy.key.iter().map(|&at| copy.selected(at)));
            let (query, params) = copy.lookup(&selected.join(", "), keys);
            asked.push(Call::query(query, params));
            owners.push(changes);
        }
    }
    for (changes, found) in owners.into_iter().zip(conn.query_all(asked).await?) {
        let copy = changes[0].copy;
        let own = Vec::from_iter(changes.iter().map(|change| copy.key_of(&change.key)));
        if found.iter().any(|row| !own.contains(&copy.key_of(&row.0))) {
            return Err(Error::new(ErrorKind::Data, copy.merging()));
        }
    }
    Ok(())
}

impl MirrorTable {
    pub fn merges_keys_of(&self, source: &commitpost_core::Table) -> bool {
        let mut fields = source.key.iter().map(|&at| &source.fields[at]);
        !source.mysql
            && fields.any(|field| {
                let column = self.place(&field.name).map(|at| &self.columns[at]);
                matches!(field.type_name.as_str(), "text" | "varchar" | "bpchar")
                    && column.is_some_and(|column| column.merges_spellings)
            })
    }

    pub fn merging(&self) -> String {
        format!(
            "{} takes keys that differ only in case, accents or spaces for one row. Give its key a \
             collation that minds them: utf8mb4_0900_bin on MySQL, utf8mb4_nopad_bin on MariaDB",
            self.name
        )
    }
}
