//! Where a raw change came from, for formats that describe the table and the log position.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Goes with a raw change's `{"op", "before", "after"}`, which holds the values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// Shared by all changes between two schema changes.
    #[serde(serialize_with = "write_table", deserialize_with = "read_table")]
    pub table: Arc<Table>,
    /// The change's place in the log, or the snapshot's.
    pub lsn: Option<u64>,
    pub xid: Option<u64>,
    /// For the delete and the create that a key change becomes: the other one's key columns, as a
    /// JSON object in the form of `before` and `after`.
    pub other_key: Option<String>,
    /// Parked events store it under the name `binlog`.
    #[serde(rename = "binlog", skip_serializing_if = "Option::is_none")]
    pub file_position: Option<LogFilePosition>,
}

/// Where a change's transaction is in a log of named files, and the change's place among the rows of
/// its log entry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogFilePosition {
    pub server_id: u32,
    pub gtid: String,
    pub file: String,
    pub offset: u32,
    pub row: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Table {
    pub database: String,
    pub schema: String,
    pub name: String,
    /// The captured columns, in the table's order.
    pub fields: Vec<Field>,
    /// Indexes into `fields`, in the key's order.
    pub key: Vec<usize>,
    /// Whether the fields' types have MySQL's names, and not PostgreSQL's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub mysql: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Field {
    pub name: String,
    /// The type as `CREATE TABLE` takes it.
    pub declared: String,
    /// The catalog's name, such as `int4`: of the base type for a domain, and of the element type
    /// for an array.
    pub type_name: String,
    /// The type modifier, which holds a length, or a precision and a scale.
    pub modifier: Option<i32>,
    pub array: bool,
    pub not_null: bool,
    /// The default's expression, as the database's catalog gives it.
    pub default: Option<String>,
    /// An enum's labels, in order.
    pub labels: Vec<String>,
}

fn write_table<S: Serializer>(table: &Arc<Table>, to: S) -> Result<S::Ok, S::Error> {
    Table::serialize(table, to)
}

fn read_table<'a, D: Deserializer<'a>>(from: D) -> Result<Arc<Table>, D::Error> {
    Table::deserialize(from).map(Arc::new)
}
