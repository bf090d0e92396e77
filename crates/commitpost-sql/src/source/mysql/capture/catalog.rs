//! The captured tables as they are now.

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Row},
};
use commitpost_core::Fault;

use super::SQL;
use crate::{
    db::Conn,
    source::{
        capture::{CaptureOptions, DottedName, table_name},
        mysql::binlog::Charset,
    },
};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Definition {
    pub database: String,
    pub name: String,
    /// Those that this user may read.
    pub columns: Vec<CatalogColumn>,
    /// Whether the user's right is to some columns, so that the table may have others.
    pub is_partial: bool,
    /// The primary key's columns.
    pub key: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct CatalogColumn {
    pub name: String,
    /// Such as `int`, and such as `int(10) unsigned zerofill`.
    pub data_type: String,
    pub column_type: String,
    pub not_null: bool,
    pub charset: Option<String>,
    pub collation: Option<String>,
    /// As the catalog shows it. MariaDB puts a literal in quotes, and MySQL does not.
    pub default: Option<String>,
    pub default_is_expression: bool,
}

pub(super) fn refusal(text: String) -> Error {
    Error::new(ErrorKind::Statement, text)
}

impl Definition {
    /// A name without a database is in the URL's.
    pub async fn find(
        conn: &mut Conn,
        home: &str,
        name: &DottedName,
    ) -> Result<Option<Self>, Error> {
        for parts in name.readings().iter().rev() {
            let found = match &parts[..] {
                [table] => Self::read(conn, home, table).await?,
                [database, table] => Self::read(conn, database, table).await?,
                _ => None,
            };
            if let Some((definition, _)) = found {
                return Ok(Some(definition));
            }
        }
        Ok(None)
    }

    /// With about how many rows it has.
    pub async fn read(
        conn: &mut Conn,
        database: &str,
        name: &str,
    ) -> Result<Option<(Self, u64)>, Error> {
        let named = &params![database, name];
        let Some(table) = conn.rows(SQL, "table", named).await?.pop() else {
            return Ok(None);
        };
        if table.text(2)? != "BASE TABLE" {
            let kind = table.text(2)?.to_lowercase();
            return Err(refusal(format!(
                "{database}.{name} cannot be captured, as its type is {kind}. Name a plain table"
            )));
        }
        let column = |row: &Row| {
            Ok(CatalogColumn {
                name: row.text(0)?.to_owned(),
                data_type: row.text(1)?.replace("geomcollection", "geometrycollection"),
                column_type: row.text(2)?.to_owned(),
                not_null: row.int(3)? != 0,
                charset: row.opt_text(4)?.map(str::to_owned),
                collation: row.opt_text(7)?.map(str::to_owned),
                default: row.opt_text(5).ok().flatten().map(str::to_owned),
                default_is_expression: row.text(6)?.contains("DEFAULT_GENERATED"),
            })
        };
        let (mut columns, key) = (
            conn.rows(SQL, "columns", named).await?,
            conn.rows(SQL, "key", named).await?,
        );
        let listed = columns.len();
        columns.retain(|row| matches!(row.int(8), Ok(1)));
        let mut definition = Self {
            is_partial: columns.len() < listed,
            database: table.text(0)?.to_owned(),
            name: table.text(1)?.to_owned(),
            columns: columns.iter().map(column).collect::<Result<_, Error>>()?,
            key: key
                .iter()
                .map(|row| row.text(0).map(str::to_owned))
                .collect::<Result<_, _>>()?,
        };
        // This takes a right on the table as a whole.
        let show = format!("SHOW CREATE TABLE {}", definition.quoted());
        match conn.script(&show).await {
            Err(error) if error.kind == ErrorKind::Denied => definition.is_partial = true,
            Err(error) if error.kind == ErrorKind::Missing => return Ok(None),
            shown => shown?,
        }
        Ok(Some((definition, table.int(3)?.max(0) as u64)))
    }

    /// As events give it.
    pub fn label(&self) -> String {
        table_name(&self.database, &self.name)
    }

    pub fn quoted(&self) -> String {
        [&self.database, &self.name]
            .map(|part| Dialect::Mysql.quote(part))
            .join(".")
    }

    pub fn column(&self, name: &str) -> Option<&CatalogColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// A key's columns are captured whatever the lists say.
    pub fn captured(&self, options: &CaptureOptions) -> Vec<&CatalogColumn> {
        let is_captured = |column: &&CatalogColumn| {
            self.key.contains(&column.name)
                || options.captures(&self.database, &self.name, &column.name)
        };
        self.columns.iter().filter(is_captured).collect()
    }

    /// The names in `exclude_columns` that may be columns which this user cannot see.
    pub fn excluded_unseen<'a>(&self, options: &'a CaptureOptions) -> Vec<&'a str> {
        let is_seen = |name: &str| {
            let mut columns = self.columns.iter();
            columns.any(|column| column.name.to_lowercase() == name.to_lowercase())
        };
        let mut names = options.excluded(&self.database, &self.name);
        names.retain(|name| self.is_partial && !is_seen(name));
        names
    }

    /// Refuses a table whose changes could not be named or read.
    pub fn check(&self, options: &CaptureOptions) -> Result<(), Error> {
        let table = self.quoted();
        // MariaDB shows no key that has a hidden column.
        let is_hidden = |name: &String| self.column(name).is_none();
        if self.is_partial && (self.key.is_empty() || self.key.iter().any(is_hidden)) {
            return Err(refusal(format!(
                "{table} has no primary key that this user may read, and the key names each event. \
                 GRANT SELECT on the key's columns"
            )));
        }
        if self.key.is_empty() {
            return Err(refusal(format!(
                "{table} has no primary key, which names each event. Run ALTER TABLE {table} ADD \
                 PRIMARY KEY (...);"
            )));
        }
        for column in self.captured(options) {
            if let Some(Charset::Other(charset)) = column.charset.as_deref().map(Charset::named) {
                return Err(refusal(format!(
                    "the column {:?} of {table} is in the character set {charset}, which this release \
                     cannot read. Run ALTER TABLE {table} CONVERT TO CHARACTER SET utf8mb4; or put it \
                     in exclude_columns",
                    column.name
                )));
            }
        }
        let unreadable = |column: &&CatalogColumn| {
            ["COMPRESSED", "mariadb-5.3", "5.5 binary"]
                .iter()
                .any(|mark| column.column_type.ends_with("*/") && column.column_type.contains(mark))
        };
        match self.columns.iter().find(unreadable) {
            Some(CatalogColumn {
                name, column_type, ..
            }) => Err(refusal(format!(
                "the column {name:?} of {table} is stored as {column_type}, which this release cannot \
                 read. Declare it anew with ALTER TABLE {table} MODIFY"
            ))),
            None => Ok(()),
        }
    }
}

/// Every table of the config, checked.
pub(super) async fn find_all(
    conn: &mut Conn,
    home: &str,
    options: &CaptureOptions,
) -> Result<Vec<Definition>, Error> {
    let mut tables = Vec::new();
    for name in &options.tables {
        let Some(table) = Definition::find(conn, home, name).await? else {
            return Err(refusal(format!(
                "the table {name} does not exist, or this user may not see it. Correct `capture`, or \
                 GRANT SELECT on it"
            )));
        };
        table.check(options)?;
        if table.database == home && table.name.starts_with("commitpost_") {
            return Err(refusal(format!(
                "{name} is one of commitpost's own tables. Remove it from `capture`"
            )));
        }
        if !tables.contains(&table) {
            tables.push(table);
        }
    }
    let mut all = Vec::new();
    for table in &tables {
        for column in &table.columns {
            all.push((
                [&*table.database, &table.name, &column.name],
                table.key.contains(&column.name),
            ));
        }
        for name in table.excluded_unseen(options) {
            all.push(([&*table.database, &table.name, name], false));
        }
    }
    options
        .check_columns(&all)
        .map_err(|fault: Fault| refusal(fault.to_string()))?;
    Ok(tables)
}
