//! The parts of an event that a handler can name, and their values.

use commitpost::sql::{Dialect, Error, ErrorKind, Value};
use commitpost_core::{Event, Version};
use commitpost_formats::cloudevents;

const NAMES: [&str; 17] = [
    "id",
    "source",
    "type",
    "subject",
    "time",
    "data",
    "datacontenttype",
    "dataschema",
    "specversion",
    "aggregatetype",
    "aggregateversion",
    "previousversion",
    "partitionkey",
    "schemaversion",
    "tombstone",
    "traceparent",
    "tracestate",
];

/// Refuses a name that is not known, since a misspelt one would be NULL for ever.
pub(super) fn check(name: &str, extensions: &[String]) -> Result<(), String> {
    if NAMES.contains(&name) || name == "headers" || extensions.iter().any(|known| known == name) {
        return Ok(());
    }
    Err(format!(
        "`:{name}` is not an attribute. Use :{}, or :headers. For an attribute of your own, add \
         extensions = [\"{name}\"]",
        NAMES.join(", :")
    ))
}

/// The PostgreSQL type of an attribute where nothing around it suggests one.
pub(super) fn natural_type(name: &str) -> &'static str {
    match name {
        "data" | "headers" => "json",
        "time" => "timestamptz",
        "aggregateversion" | "previousversion" => "numeric",
        "schemaversion" => "bigint",
        "tombstone" => "boolean",
        _ => "text",
    }
}

/// An attribute that the event lacks is NULL. `bytes` says that the parameter is binary.
pub(super) fn value(
    dialect: Dialect,
    event: &Event,
    name: &str,
    bytes: bool,
) -> Result<Value, Error> {
    let number =
        |Version(number)| i64::try_from(number).map_or(number.to_string().into(), Value::Int);
    let value = match name {
        "data" => return data(dialect, event, bytes),
        "id" => Value::from(&event.id),
        "source" => Value::from(&event.source),
        "type" => Value::from(&event.event_type),
        "subject" => event.subject.as_ref().into(),
        "partitionkey" => event.key().into(),
        "time" if dialect == Dialect::Mysql => {
            let utc = |time: jiff::Timestamp| time.strftime("%F %T%.6f").to_string();
            event.time.map(utc).into()
        }
        "time" => event.time.map(|time| time.to_string()).into(),
        "datacontenttype" => event.content_type.as_ref().into(),
        "specversion" => "1.0".into(),
        "aggregatetype" => event.aggregate_type.as_ref().into(),
        "aggregateversion" => event.version.map(number).into(),
        "previousversion" => event.previous.map(number).into(),
        "schemaversion" => event.schema_version.into(),
        "tombstone" if dialect == Dialect::Postgres => event.tombstone.to_string().into(),
        "tombstone" => event.tombstone.into(),
        extension => event.extension(extension).into(),
    };
    Ok(match value {
        Value::Text(text) if bytes => Value::Bytes(text.into()),
        Value::Int(number) if bytes => Value::Bytes(number.to_string().into()),
        value => value,
    })
}

fn data(dialect: Dialect, event: &Event, bytes: bool) -> Result<Value, Error> {
    let media = event.content_type.as_deref().unwrap_or(cloudevents::JSON);
    if event.data.is_empty() && media.contains("json") {
        return Ok(Value::Null);
    }
    let textual = ["json", "text/", "xml"]
        .iter()
        .any(|word| media.contains(word));
    match (str::from_utf8(&event.data), dialect) {
        _ if bytes => Ok(event.data.as_slice().into()),
        (Ok(text), Dialect::Postgres) => Ok(text.into()),
        (Err(_), Dialect::Postgres) => Err(Error::new(
            ErrorKind::Data,
            "the payload is not UTF-8 text. To take it as bytes, write :data::bytea in the handler",
        )),
        (Ok(text), _) if textual => Ok(text.into()),
        _ => Ok(event.data.as_slice().into()),
    }
}
