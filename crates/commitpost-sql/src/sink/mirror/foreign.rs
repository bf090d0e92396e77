//! The type to suggest for a column of a copy, where MySQL is on either side.

use commitpost_core::Field;

/// `declared` is MySQL's or PostgreSQL's.
pub(super) fn in_mysql(declared: &str, field: Option<&Field>) -> String {
    let (name, size) = declared.split_at(declared.find('(').unwrap_or(declared.len()));
    let labels = field.iter().flat_map(|field| &field.labels);
    let labels =
        labels.map(|label| format!("'{}'", label.replace('\\', "\\\\").replace('\'', "''")));
    let labels = Vec::from_iter(labels).join(", ");
    match name {
        // MySQL's own JSON type rounds long numbers.
        _ if declared.ends_with("[]") || name.starts_with("json") => "longtext".into(),
        "set" if !labels.is_empty() => format!("set({labels})"),
        _ if !labels.is_empty() => format!("enum({labels})"),
        _ if declared.contains("timestamp") && declared.ends_with("zone") => "datetime(6)".into(),
        _ if declared.starts_with("time") && declared.ends_with("without time zone") => {
            "time(6)".into()
        }
        _ if declared.ends_with("zone") => "varchar(64)".into(),
        "character varying" | "character" if !size.is_empty() => format!("varchar{size}"),
        "numeric" if size.is_empty() => "decimal(65,30)".into(),
        "enum" | "set" | "character varying" => "longtext".into(),
        "uuid" | "inet" | "inet4" | "inet6" | "interval" => "varchar(64)".into(),
        "bytea" => "longblob".into(),
        _ => declared.into(),
    }
}

/// Text in a key needs a length, and the server's `exact` collation.
pub(super) fn as_mysql_key(kind: String, exact: &str) -> String {
    match kind.split('(').next() {
        // It does not keep the spaces at a value's end, so they must not count.
        Some("char") => format!("{kind} COLLATE utf8mb4_bin"),
        Some("varchar") => format!("{kind} COLLATE {exact}"),
        Some("text" | "longtext") => format!("varchar(255) COLLATE {exact}"),
        _ => kind,
    }
}

/// `declared` is MySQL's.
pub(super) fn in_postgres(declared: &str) -> String {
    let (name, size) = declared.split_at(declared.find('(').unwrap_or(declared.len()));
    match name {
        "bigint unsigned" | "bit" => "numeric".into(),
        "point" | "multipoint" | "vector" => "bytea".into(),
        _ if name.contains("int") || name == "year" => "bigint".into(),
        "float" => "real".into(),
        "double" => "double precision".into(),
        "datetime" => format!("timestamp{size}"),
        "timestamp" => format!("timestamptz{size}"),
        "time" => "interval".into(),
        "decimal" | "varchar" | "date" | "json" | "uuid" => declared.into(),
        _ if ["binary", "blob", "geometry", "linestring", "polygon"]
            .iter()
            .any(|part| name.contains(part)) =>
        {
            "bytea".into()
        }
        _ => "text".into(),
    }
}
