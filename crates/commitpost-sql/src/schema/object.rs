//! One thing in the schema, as the files define it or as a database holds it.

use commitpost::sql::Dialect;

use super::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ObjectKind {
    Table,
    Column,
    /// A primary key or unique constraint with no name of ours. Its columns name it.
    Key,
    Index,
    Sequence,
    Function,
    Trigger,
    /// The row that a table starts with.
    Seed,
    /// A `GRANT` or `REVOKE`.
    Right,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ObjectName {
    pub kind: ObjectKind,
    /// The table that it is or belongs to, without PostgreSQL's schema. A function has none.
    pub table: String,
    /// Empty for a table.
    pub own: String,
}

impl ObjectName {
    pub fn new(kind: ObjectKind, table: &str, own: &str) -> Self {
        let (table, own) = (table.to_owned(), own.to_owned());
        Self { kind, table, own }
    }

    /// A sequence stays itself when it loses its table.
    pub fn is(&self, other: &Self) -> bool {
        (self.kind, &self.own) == (other.kind, &other.own)
            && (self.table == other.table || self.kind == ObjectKind::Sequence)
    }

    pub fn describe(&self, dialect: Dialect) -> String {
        let (table, own) = (full(dialect, &self.table), &self.own);
        match self.kind {
            ObjectKind::Table => format!("the table {table}"),
            ObjectKind::Column => format!("the column {table}.{own}"),
            ObjectKind::Key => format!("the unique key ({own}) of {table}"),
            ObjectKind::Index => format!("the index {own} of {table}"),
            ObjectKind::Sequence => format!("the sequence {}", full(dialect, own)),
            ObjectKind::Function => format!("the function {}", full(dialect, own)),
            ObjectKind::Trigger => format!("the trigger {own} of {table}"),
            ObjectKind::Seed => format!("the row of {table}"),
            ObjectKind::Right => "the right to read the sequences".to_owned(),
        }
    }
}

/// The name of a table, index, sequence or function of ours, for SQL and for people.
pub(super) fn full(dialect: Dialect, name: &str) -> String {
    match dialect {
        Dialect::Postgres => format!("commitpost.{name}"),
        Dialect::Mysql | Dialect::Sqlite => name.to_owned(),
    }
}

/// The [`ObjectName::table`] of a table such as `outbox`.
pub(super) fn table(dialect: Dialect, short: &str) -> String {
    match dialect {
        Dialect::Postgres => short.to_owned(),
        Dialect::Mysql | Dialect::Sqlite => format!("commitpost_{short}"),
    }
}

/// What is compared of an object, from its definition.
pub(super) fn shape(kind: ObjectKind, sql: &str) -> String {
    match kind {
        ObjectKind::Function => text::function(sql),
        ObjectKind::Trigger => text::trigger(sql),
        ObjectKind::Index => {
            let words = text::words(sql);
            let unique = words.iter().any(|word| word == "unique");
            format!("{unique} {}", text::loose(text::after(&words, "on")))
        }
        ObjectKind::Table
        | ObjectKind::Column
        | ObjectKind::Key
        | ObjectKind::Sequence
        | ObjectKind::Seed
        | ObjectKind::Right => String::new(),
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct ColumnDefinition {
    /// With its character set, on MySQL.
    pub type_name: String,
    pub required: bool,
    /// [`AUTOMATIC`] for a counter or a generated column, and empty for none.
    pub default: String,
}

pub(super) const AUTOMATIC: &str = "automatic";

/// One spelling for each type, from its words.
pub(super) fn type_name(words: &[String]) -> String {
    let words = Vec::from_iter(words.iter().map(String::as_str));
    match words.as_slice() {
        ["timestamptz"] => "timestamp with time zone".to_owned(),
        // MySQL's boolean, and the widths that MariaDB shows.
        ["tinyint", "(", "1", ")"] => "boolean".to_owned(),
        [
            name @ ("tinyint" | "smallint" | "int" | "bigint"),
            "(",
            _,
            ")",
        ] => (*name).to_owned(),
        _ => words.join(" ").replace(" ( ", "(").replace(" )", ")"),
    }
}
