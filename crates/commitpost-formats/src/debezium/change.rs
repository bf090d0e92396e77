//! Debezium's change envelope, from a raw change's `{"op", "before", "after"}` and its origin.

use std::{
    borrow::Cow,
    collections::HashMap,
    sync::{Arc, Mutex},
};

use commitpost_core::{Event, Fault, Origin, Settings, Table};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    mysql,
    record::{ConnectRecord, Datum, KeyOrValue, quoted},
    schema::Schema,
    value::{FieldType, Modes, array},
};
use crate::topic::Template;

/// The release whose envelope this is. Some consumers choose their parser by it.
const VERSION: &str = "3.6.3.Final";

pub struct ChangeEncoder {
    modes: Modes,
    prefix: String,
    skipped: Vec<String>,
    tombstones: bool,
    unavailable: String,
    /// The last layout of each table, by schema and name.
    layouts: Mutex<HashMap<String, HashMap<String, Arc<TableLayout>>>>,
}

/// All that is the same for every change of a table.
struct TableLayout {
    table: Arc<Table>,
    /// Each field's kind, and its name as JSON.
    fields: Vec<(FieldType, String)>,
    /// The parts of `source` before its time and after it.
    source: [String; 3],
    key_schema: String,
    /// For a whole `before`, and for one that has only the key.
    value_schemas: [String; 2],
}

type Row<'a> = HashMap<ColumnName<'a>, &'a RawValue>;

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct ColumnName<'a>(#[serde(borrow)] Cow<'a, str>);

impl std::borrow::Borrow<str> for ColumnName<'_> {
    fn borrow(&self) -> &str {
        &self.0
    }
}

#[derive(Deserialize)]
struct RawChange<'a> {
    op: &'a str,
    #[serde(borrow, default)]
    before: Option<Row<'a>>,
    #[serde(borrow, default)]
    after: Option<Row<'a>>,
    verbatim: Option<Verbatim>,
}

/// The text of the values that JSON leaves ambiguous, such as a `json` column that holds `null`.
type Verbatim = HashMap<String, String>;

#[derive(Clone, Copy)]
enum RowImage<'a> {
    Key,
    Before(Option<&'a Verbatim>),
    After(Option<&'a Verbatim>),
}

impl ChangeEncoder {
    pub fn new(settings: &mut Settings, prefix: &str, modes: Modes) -> Result<Self, Fault> {
        let skipped = settings
            .list("skip")?
            .unwrap_or_else(|| vec!["t".to_owned()]);
        if skipped
            .iter()
            .any(|op| !["c", "u", "d", "t"].contains(&op.as_str()))
        {
            let text = r#"`skip` is a list of operations, out of "c", "u", "d" and "t""#;
            return Err(Fault::fatal(text));
        }
        let unavailable = settings.text("unavailable")?;
        Ok(Self {
            modes,
            prefix: prefix.to_owned(),
            skipped,
            tombstones: settings.flag("tombstone_on_delete")?.unwrap_or(true),
            unavailable: unavailable.unwrap_or_else(|| "__debezium_unavailable_value".to_owned()),
            layouts: Mutex::default(),
        })
    }

    /// `schemas` says whether the key and the value need one.
    pub fn records(
        &self,
        event: &Event,
        origin: &Origin,
        schemas: [bool; 2],
    ) -> Result<Vec<ConnectRecord<'static>>, String> {
        let unreadable = |error| format!("it is not a raw change: {error}");
        let change: RawChange<'_> = serde_json::from_slice(&event.data).map_err(unreadable)?;
        let op = match change.op {
            "snapshot" | "read" => "r",
            "insert" | "create" => "c",
            "update" => "u",
            "delete" => "d",
            "truncate" => "t",
            // Debezium has no record for other table events, such as the end of a rebuild.
            _ if event.barrier => return Ok(Vec::new()),
            other => return Err(format!("Debezium has no operation like {other:?}")),
        };
        // Both halves of a key change come from an update.
        let cause = if origin.other_key.is_some() { "u" } else { op };
        if self.skipped.iter().any(|skipped| skipped == cause) {
            return Ok(Vec::new());
        }
        let layout = self.layout(&origin.table);
        let table = &layout.table;

        let mut record = ConnectRecord::default();
        let keyed = change.after.as_ref().or(change.before.as_ref());
        if let Some(row) = keyed.filter(|_| !table.key.is_empty()) {
            record.key = Some(KeyOrValue {
                datum: Datum::Json(self.row(
                    &layout,
                    table.key.iter().copied(),
                    row,
                    RowImage::Key,
                )?),
                schema: schemas[0].then(|| layout.key_schema.clone()),
            });
        }
        if let Some(other) = &origin.other_key {
            let other: Row<'_> = serde_json::from_str(other).map_err(unreadable)?;
            let key = self.row(&layout, table.key.iter().copied(), &other, RowImage::Key)?;
            let name = if op == "d" {
                "__debezium.newkey"
            } else {
                "__debezium.oldkey"
            };
            record.headers.push((name.to_owned(), Datum::Json(key)));
        }

        let verbatim = change.verbatim.as_ref();
        let all = || 0..table.fields.len();
        let whole = |row: &Row<'_>| table.fields.iter().all(|one| row.contains_key(&*one.name));
        let before = change.before.filter(|row| op != "u" || whole(row));
        let json = |row: &Option<Row<'_>>, side| match row {
            Some(row) => self.row(&layout, all(), row, side),
            None => Ok("null".to_owned()),
        };
        let envelope = envelope(
            &layout,
            event,
            origin,
            op,
            [
                json(&before, RowImage::Before(verbatim.filter(|_| op == "d")))?,
                json(&change.after, RowImage::After(verbatim))?,
            ],
        );
        let partial = before.is_some_and(|row| !whole(&row));
        let tombstone = (op == "d" && self.tombstones).then(|| ConnectRecord {
            key: record.key.clone(),
            headers: record.headers.clone(),
            ..ConnectRecord::default()
        });
        record.value = Some(KeyOrValue {
            datum: Datum::Json(envelope),
            schema: schemas[1].then(|| layout.value_schemas[usize::from(partial)].clone()),
        });
        Ok([record].into_iter().chain(tombstone).collect())
    }

    /// A column that the row lacks is an unchanged large value in `after`, and unknown elsewhere.
    fn row(
        &self,
        layout: &TableLayout,
        fields: impl Iterator<Item = usize>,
        row: &Row<'_>,
        side: RowImage<'_>,
    ) -> Result<String, String> {
        let mut json = String::from("{");
        for index in fields {
            let (field, (kind, name)) = (&layout.table.fields[index], &layout.fields[index]);
            json.extend([if json.len() > 1 { "," } else { "" }, name, ":"]);
            let text = match (side, kind) {
                (RowImage::Before(Some(texts)) | RowImage::After(Some(texts)), FieldType::Json) => {
                    texts.get(&field.name)
                }
                _ => None,
            };
            match (text, row.get(field.name.as_str())) {
                (Some(text), _) if field.array => {
                    json.push_str(&array(text, kind).ok_or_else(|| unfit(&field.name))?);
                }
                (Some(text), _) => json.push_str(&quoted(text)),
                (None, Some(value)) => {
                    let written = write(kind, field.array, value, &mut json);
                    written.ok_or_else(|| unfit(&field.name))?;
                }
                (None, None) if matches!(side, RowImage::After(_)) => {
                    json.push_str(&self.placeholder(kind, field.array))
                }
                (None, None) => json.push_str("null"),
            }
        }
        Ok(json + "}")
    }

    fn placeholder(&self, kind: &FieldType, array: bool) -> String {
        let text = &self.unavailable;
        let item = match kind {
            FieldType::Bytes(mode) => quoted(&mode.text(text.as_bytes())),
            FieldType::Integer(_) if array => {
                Vec::from_iter(text.bytes().map(|b| b.to_string())).join(",")
            }
            FieldType::Hstore => quoted(&format!("{{{0}:{0}}}", quoted(text))),
            _ => quoted(text),
        };
        if array { format!("[{item}]") } else { item }
    }

    fn layout(&self, table: &Arc<Table>) -> Arc<TableLayout> {
        let mut layouts = self.layouts.lock().expect("no holder panics");
        let known = layouts
            .get(&table.schema)
            .and_then(|all| all.get(&table.name));
        if let Some(known) = known.filter(|known| known.table == *table) {
            return known.clone();
        }
        let layout = Arc::new(TableLayout::new(table, &self.prefix, &self.modes));
        let schema = layouts.entry(table.schema.clone()).or_default();
        schema.insert(table.name.clone(), layout.clone());
        layout
    }
}

fn write(kind: &FieldType, array: bool, value: &RawValue, out: &mut String) -> Option<()> {
    let json = value.get();
    match (json.as_bytes().first()?, kind) {
        (b'n', _) => out.push_str("null"),
        (b'[', _) if array => {
            out.push('[');
            for (index, item) in serde_json::from_str::<Vec<&RawValue>>(json)
                .ok()?
                .iter()
                .enumerate()
            {
                out.push_str(if index > 0 { "," } else { "" });
                write(kind, *kind != FieldType::Json, item, out)?;
            }
            out.push(']');
        }
        (_, FieldType::Json) => out.push_str(&quoted(json)),
        (b'"', FieldType::Text(_) | FieldType::Enum(_)) => out.push_str(json),
        (b'"', _) => out.push_str(&kind.json(&serde_json::from_str::<String>(json).ok()?)?),
        _ => out.push_str(&kind.json(json)?),
    }
    Some(())
}

pub fn unfit(column: &str) -> String {
    format!(
        "the value of the column {column:?} does not fit its Debezium type. Choose a wider mode, \
         such as times = \"isostring\" or intervals = \"string\""
    )
}

/// Writes the envelope. Both of its times are the commit's, since the time of processing would
/// change on a redelivery.
fn envelope(
    layout: &TableLayout,
    event: &Event,
    origin: &Origin,
    op: &str,
    rows: [String; 2],
) -> String {
    let micros = event.time.map_or(0, |time| time.as_microsecond());
    let (millis, nanos) = (micros.div_euclid(1000), micros.saturating_mul(1000));
    let number = |number: Option<u64>| number.map_or("null".to_owned(), |n| n.to_string());
    let (xid, lsn, snapshot) = (number(origin.xid), number(origin.lsn), op == "r");
    let sequence = origin
        .lsn
        .map_or("null".to_owned(), |lsn| format!(r#""[null,\"{lsn}\"]""#));
    let ([connector, database, table], [before, after]) = (&layout.source, rows);
    let fine = format!(r#""ts_us":{micros},"ts_ns":{nanos}"#);
    let (sequence, position) = match layout.table.mysql {
        true => ("null".to_owned(), mysql::position(origin)),
        false => (
            sequence,
            format!(r#""txId":{xid},"lsn":{lsn},"xmin":null,"origin":null,"origin_lsn":null"#),
        ),
    };
    let source = format!(
        r#"{connector},"ts_ms":{millis},"snapshot":"{snapshot}",{database},"sequence":{sequence},{fine},{table},{position}"#
    );
    format!(
        r#"{{"before":{before},"after":{after},"source":{{{source}}},"transaction":null,"op":"{op}","ts_ms":{millis},{fine}}}"#
    )
}

/// A table's topic, with `_` for each character that a Kafka topic cannot have.
pub fn topic(template: &Template, event: &Event, table: &Table) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let name = format!("{}.{}", table.schema, table.name).replace(|c| !allowed(c), "_");
    if event.aggregate_type.as_ref() == Some(&name) {
        return template.render(event);
    }
    let mut renamed = event.clone();
    renamed.aggregate_type = Some(name);
    template.render(&renamed)
}

impl TableLayout {
    fn new(table: &Arc<Table>, prefix: &str, modes: &Modes) -> Self {
        let modes = &modes.with_mysql(table.mysql);
        let fields = table.fields.iter();
        let fields =
            Vec::from_iter(fields.map(|one| (FieldType::of(one, modes), quoted(&one.name))));
        let name = format!("{prefix}.{}.{}", table.schema, table.name);
        let column = |index: usize, optional: bool| {
            let (field, mut schema) = (&table.fields[index], fields[index].0.schema());
            if field.array {
                schema = Schema::array(&schema);
            }
            // Where null is allowed, a consumer's converter would put the default in its place.
            let required = field.not_null && !optional;
            let default = field.default.as_ref().filter(|_| required && !field.array);
            if let Some(default) = default.and_then(|text| fields[index].0.default(text)) {
                schema = schema.with(&format!(r#""default":{default}"#));
            }
            (&field.name, schema.optional(!required))
        };
        let row = |partial: bool| {
            let all = (0..fields.len()).map(|at| column(at, partial && !table.key.contains(&at)));
            Schema::structure(all).named(&format!("{name}.Value"))
        };
        let key = Schema::structure(table.key.iter().map(|&index| column(index, false)));
        let value = |partial| envelope_schema(row(partial), row(false), &name, table.mysql).json();
        let (prefix, (connector, schema)) = (
            quoted(prefix),
            match table.mysql {
                true => ("mysql", String::new()),
                false => (
                    "postgresql",
                    format!(r#""schema":{},"#, quoted(&table.schema)),
                ),
            },
        );
        Self {
            table: table.clone(),
            source: [
                format!(r#""version":"{VERSION}","connector":"{connector}","name":{prefix}"#),
                format!(r#""db":{}"#, quoted(&table.database)),
                format!(r#"{schema}"table":{}"#, quoted(&table.name)),
            ],
            key_schema: key.required().named(&format!("{name}.Key")).json(),
            value_schemas: [false, true].map(value),
            fields,
        }
    }
}

fn envelope_schema(before: Schema, after: Schema, name: &str, is_mysql: bool) -> Schema {
    let (text, long) = (|| Schema::of("string"), || Schema::of("int64"));
    let phases =
        "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental";
    let common = [
        ("version", text().required()),
        ("connector", text().required()),
        ("name", text().required()),
        ("ts_ms", long().required()),
        (
            "snapshot",
            FieldType::Enum(phases.to_owned())
                .schema()
                .with(r#""default":"false""#),
        ),
        ("db", text().required()),
        ("sequence", text()),
        ("ts_us", long()),
        ("ts_ns", long()),
    ];
    let postgres = vec![
        ("schema", text().required()),
        ("table", text().required()),
        ("txId", long()),
        ("lsn", long()),
        ("xmin", long()),
        ("origin", text()),
        ("origin_lsn", long()),
    ];
    let (connector, position) = match is_mysql {
        true => ("mysql", mysql::position_schemas()),
        false => ("postgresql", postgres),
    };
    let source = Schema::structure(common.into_iter().chain(position));
    let transaction = Schema::structure([
        ("id", text().required()),
        ("total_order", long().required()),
        ("data_collection_order", long().required()),
    ]);
    let envelope = Schema::structure([
        ("before", before),
        ("after", after),
        (
            "source",
            source
                .required()
                .logical(&format!("io.debezium.connector.{connector}.Source")),
        ),
        ("transaction", transaction.logical("event.block")),
        ("op", text().required()),
        ("ts_ms", long()),
        ("ts_us", long()),
        ("ts_ns", long()),
    ]);
    let envelope = envelope.required().named(&format!("{name}.Envelope"));
    envelope.with(r#""version":2"#)
}
