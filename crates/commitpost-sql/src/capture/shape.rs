//! Builds the events of one table, as it is between two schema changes.

use std::sync::Arc;

use commitpost_core::{
    CapturedTable, Event, Origin, Table, Version,
    change::{ROW, TABLE},
};
use commitpost_formats::cloudevents::JSON;
use jiff::Timestamp;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::{
    Outline, table_name,
    value::{Fidelity, Form, write_string},
};

pub(super) const WATERMARK: &str = "commitpost.watermark";

/// One value of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    /// An update left it alone, and the log does not repeat it.
    Unchanged,
    Text(&'a str),
}

/// What the log has of a row from before a change.
#[derive(Clone, Copy)]
pub enum Old<'a> {
    /// Only the key's cells mean anything.
    Key(&'a [Cell<'a>]),
    Whole(&'a [Cell<'a>]),
}

/// An event's place in history.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub version: Version,
    pub time: Option<Timestamp>,
    /// Where the change itself was logged, and by which transaction.
    pub lsn: Option<u64>,
    pub xid: Option<u64>,
}

impl Stamp {
    /// `ordinal` counts a transaction's changes from 1. Snapshot rows have 0, since a commit can
    /// lie exactly where a snapshot was taken.
    pub fn new(generation: u32, commit: u64, ordinal: u32, time: Option<Timestamp>) -> Self {
        let version = u128::from(generation) << 96 | u128::from(commit) << 32 | u128::from(ordinal);
        Self {
            version: Version(version),
            time,
            lsn: Some(commit),
            xid: None,
        }
    }

    pub(super) fn of(event: &Event) -> Self {
        let version = event.version.unwrap_or_default();
        Self {
            version,
            time: event.time,
            lsn: Some((version.0 >> 32) as u64),
            xid: None,
        }
    }

    /// Gives an event its version and time, and the id that follows from all that names it. Ids are
    /// compared with those of earlier releases, so this can never change.
    pub(super) fn apply(&self, event: &mut Event) {
        let table = event.aggregate_type.as_deref().unwrap_or_default();
        // The type keeps an event about the table apart from the row that has its version.
        let key = event.subject.as_ref().unwrap_or(&event.event_type);
        let mut parts = [0; 48];
        parts[..16].copy_from_slice(&xxh3_128_with_seed(key.as_bytes(), 0).to_be_bytes());
        parts[16..32].copy_from_slice(&self.version.0.to_be_bytes());
        parts[32..40].copy_from_slice(&xxh3_64(table.as_bytes()).to_be_bytes());
        parts[40..].copy_from_slice(&xxh3_64(event.source.as_bytes()).to_be_bytes());
        let hash = xxh3_128_with_seed(&parts, event.subject.is_some().into());
        let id = uuid::Builder::from_custom_bytes(hash.to_be_bytes()).into_uuid();
        event.id = id.hyphenated().encode_lower(&mut [0; 36]).to_owned();
        (event.version, event.time) = (Some(self.version), self.time);
        if let Some(origin) = &mut event.origin {
            (origin.lsn, origin.xid) = (self.lsn, self.xid);
        }
    }
}

/// What a [`super::Log`] yields for a token. `stamp` is the place of its commit, with the ordinal 0.
pub fn watermark(token: &str, stamp: Stamp) -> Event {
    let mut event = Event::new(token, "", WATERMARK);
    (event.version, event.time) = (Some(stamp.version), stamp.time);
    event
}

pub struct Shape {
    /// `schema.table`, the events' aggregate type.
    pub name: String,
    pub table: Arc<Table>,
    source: String,
    columns: Vec<Column>,
}

/// Goes with the field of the same index.
struct Column {
    /// Its place among a row's cells.
    cell: usize,
    form: Form,
    /// Its name in JSON.
    label: String,
}

/// The members of one event's `data`, before they are written.
#[derive(Default)]
struct Sides<'a> {
    before: Option<Old<'a>>,
    after: Option<&'a [Cell<'a>]>,
    /// The other half of a key change.
    other: Option<&'a [Cell<'a>]>,
}

impl Shape {
    /// `cells` gives each of the table's fields its place among a row's cells, and its form. Every
    /// row must have those cells.
    pub fn new(source: &str, table: Table, cells: Vec<(usize, Form)>) -> Self {
        let columns = table.fields.iter().zip(cells).map(|(field, (cell, form))| {
            let mut label = String::new();
            write_string(&field.name, &mut label);
            Column { cell, form, label }
        });
        Self {
            name: table_name(&table.schema, &table.name),
            source: source.to_owned(),
            columns: columns.collect(),
            table: Arc::new(table),
        }
    }

    /// A row of a snapshot, which gets its stamp later.
    pub fn row(&self, cells: &[Cell<'_>]) -> Event {
        let after = Some(cells);
        self.event(
            "snapshot",
            Sides {
                after,
                ..Sides::default()
            },
        )
    }

    pub fn insert(&self, new: &[Cell<'_>], stamp: Stamp) -> Event {
        let after = Some(new);
        self.stamped(
            "insert",
            Sides {
                after,
                ..Sides::default()
            },
            stamp,
        )
    }

    pub fn delete(&self, old: Old<'_>, stamp: Stamp) -> Event {
        let before = Some(old);
        self.stamped(
            "delete",
            Sides {
                before,
                ..Sides::default()
            },
            stamp,
        )
    }

    /// One event, or a delete and an insert if the key has changed.
    pub fn update<'a>(
        &self,
        before: Option<Old<'a>>,
        new: &mut [Cell<'a>],
        stamp: Stamp,
        out: &mut Vec<Event>,
    ) {
        let old = before.map_or(&[][..], Old::cells);
        for (new, old) in new.iter_mut().zip(old) {
            // A null here stands for a value that was not logged: a large value is never null.
            if let (Cell::Unchanged, Cell::Text(_)) = (*new, old) {
                *new = *old;
            }
        }
        let (after, differs) = (Some(&*new), |key: &Column| old[key.cell] != new[key.cell]);
        if before.is_some() && self.key().any(differs) {
            let leaving = Sides {
                before,
                after: None,
                other: after,
            };
            let arriving = Sides {
                before: None,
                after,
                other: Some(old),
            };
            out.push(self.stamped("delete", leaving, stamp));
            out.push(self.stamped("insert", arriving, stamp));
        } else {
            let before = before.filter(|old| matches!(old, Old::Whole(_)));
            out.push(self.stamped(
                "update",
                Sides {
                    before,
                    after,
                    other: None,
                },
                stamp,
            ));
        }
    }

    pub fn truncate(&self, stamp: Stamp) -> Event {
        table_event(&self.source, &self.table, "truncate", stamp)
    }

    pub(super) fn source(&self) -> &str {
        &self.source
    }

    fn stamped(&self, op: &str, sides: Sides<'_>, stamp: Stamp) -> Event {
        let mut event = self.event(op, sides);
        stamp.apply(&mut event);
        event
    }

    fn event(
        &self,
        op: &str,
        Sides {
            before,
            after,
            other,
        }: Sides<'_>,
    ) -> Event {
        let mut data = String::with_capacity(self.size(before.map(Old::cells)) + self.size(after));
        let mut verbatim = Vec::new();
        data.extend([r#"{"op":""#, op, r#"","before":"#]);
        match before {
            None => data.push_str("null"),
            Some(Old::Key(cells)) => verbatim = write_row(self.key(), cells, &mut data),
            Some(Old::Whole(cells)) => verbatim = write_row(&self.columns, cells, &mut data),
        }
        data.push_str(r#","after":"#);
        match after {
            None => data.push_str("null"),
            Some(cells) => verbatim = write_row(&self.columns, cells, &mut data),
        }
        write_verbatim(verbatim, &mut data);

        let mut origin = origin(&self.table);
        origin.other_key = other.map(|cells| {
            let mut key = String::new();
            write_row(self.key(), cells, &mut key);
            key
        });
        let new = after.or(other).unwrap_or_default();
        if new.contains(&Cell::Unchanged) {
            let lacking = self
                .columns
                .iter()
                .filter(|c| new[c.cell] == Cell::Unchanged);
            let labels = Vec::from_iter(lacking.map(|column| column.label.as_str())).join(",");
            match (after, &origin.other_key) {
                _ if labels.is_empty() => {}
                (None, Some(key)) => data.extend([r#","moved_to":"#, key]),
                _ => data.extend([r#","unchanged":["#, &labels, "]"]),
            }
        }
        data.push('}');

        let mut event = Event::new(String::new(), &self.source, [ROW, op].concat());
        event.aggregate_type = Some(self.name.clone());
        event.subject = self.subject(after.or(before.map(Old::cells)).unwrap_or_default());
        event.tombstone = after.is_none();
        event.content_type = Some(JSON.to_owned());
        event.data = data.into_bytes();
        event.origin = Some(origin);
        if event.subject.is_none() {
            event.defect = Some(format!(
                "the log has no key for this row of {}, as the table's key was different then. \
                 Discard it and run `commitpost rebuild`",
                self.name
            ));
        }
        event
    }

    fn key(&self) -> impl Iterator<Item = &Column> {
        self.table.key.iter().map(|&field| &self.columns[field])
    }

    /// About the bytes of a row's JSON, with its share of what is around it.
    fn size(&self, cells: Option<&[Cell<'_>]>) -> usize {
        let size = |cells: &[Cell<'_>], column: &Column| match cells[column.cell] {
            Cell::Text(text) => column.label.len() + text.len() + 5,
            Cell::Null | Cell::Unchanged => column.label.len() + 6,
        };
        let sizes = cells.map(|cells| self.columns.iter().map(|column| size(cells, column)).sum());
        24 + sizes.unwrap_or(0)
    }

    /// A key of one column as plain text, and one of several as a JSON array.
    fn subject(&self, cells: &[Cell<'_>]) -> Option<String> {
        let mut json = String::new();
        for column in self.key() {
            let Cell::Text(text) = cells[column.cell] else {
                return None;
            };
            let alone = self.table.key.len() == 1;
            if alone && matches!(column.form, Form::Text | Form::Number | Form::Json) {
                return Some(text.to_owned());
            }
            let mut value = String::new();
            if column.form.write(text, &mut value) == Fidelity::Ambiguous {
                value.clear();
                write_string(text, &mut value);
            }
            if alone {
                return Some(serde_json::from_str(&value).unwrap_or(value));
            }
            json.extend([if json.is_empty() { "[" } else { "," }, &value]);
        }
        (!json.is_empty()).then(|| json + "]")
    }
}

impl CapturedTable for Shape {
    fn table(&self) -> &Table {
        &self.table
    }

    fn event(&self, values: &[Option<&str>]) -> Event {
        let cells = values
            .iter()
            .map(|value| value.map_or(Cell::Null, Cell::Text));
        self.row(&Vec::from_iter(cells))
    }
}

impl<'a> Old<'a> {
    fn cells(self) -> &'a [Cell<'a>] {
        let (Self::Key(cells) | Self::Whole(cells)) = self;
        cells
    }
}

fn origin(table: &Arc<Table>) -> Box<Origin> {
    Box::new(Origin {
        binlog: None,
        table: table.clone(),
        lsn: None,
        xid: None,
        other_key: None,
    })
}

/// Returns the label and text of each value whose JSON is ambiguous.
fn write_row<'a>(
    columns: impl IntoIterator<Item = &'a Column>,
    cells: &[Cell<'a>],
    out: &mut String,
) -> Vec<(&'a str, &'a str)> {
    let (mut ambiguous, mut separator) = (Vec::new(), "");
    out.push('{');
    for column in columns {
        let cell = cells[column.cell];
        if cell == Cell::Unchanged {
            continue;
        }
        out.push_str(std::mem::replace(&mut separator, ","));
        out.push_str(&column.label);
        out.push(':');
        match cell {
            Cell::Text(text) if column.form.write(text, out) == Fidelity::Ambiguous => {
                ambiguous.push((column.label.as_str(), text));
            }
            Cell::Text(_) => {}
            Cell::Null | Cell::Unchanged => out.push_str("null"),
        }
    }
    out.push('}');
    ambiguous
}

pub(super) fn write_verbatim(values: Vec<(impl AsRef<str>, &str)>, out: &mut String) {
    for (index, (label, text)) in values.iter().enumerate() {
        let opening = if index == 0 { r#","verbatim":{"# } else { "," };
        out.extend([opening, label.as_ref(), ":"]);
        write_string(text, out);
    }
    out.push_str(if values.is_empty() { "" } else { "}" });
}

/// An event about a whole table, which is ordered against every row.
pub(super) fn table_event(source: &str, table: &Arc<Table>, op: &str, stamp: Stamp) -> Event {
    let outline = serde_json::to_string(&Outline::of(table)).expect("it is plain data");
    let members = &outline[1..];
    let mut event = Event::new(String::new(), source, [TABLE, op].concat());
    event.aggregate_type = Some(table_name(&table.schema, &table.name));
    event.content_type = Some(JSON.to_owned());
    event.data = format!(r#"{{"op":"{op}","before":null,"after":null,{members}"#).into_bytes();
    event.origin = Some(origin(table));
    event.barrier = true;
    stamp.apply(&mut event);
    event
}
