//! The captured tables as they are now.

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Row},
};
use commitpost_core::Fault;

use super::SQL;
use crate::{
    db::{Call, Calls, Conn, Reply},
    source::{
        capture::{CaptureOptions, DottedName, table_name},
        mysql::binlog::Charset,
    },
};

/// So many are asked about in one round trip, which must end within a statement's deadline.
pub(super) const TABLES_AT_ONCE: usize = 100;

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
    /// A name without a database is in the URL's. It is tried as it is written, and then folded.
    pub async fn find(
        conn: &mut Conn,
        home: &str,
        names: &[DottedName],
    ) -> Result<Vec<Option<Self>>, Error> {
        let mut found = vec![None; names.len()];
        for reading in [1, 0] {
            let (mut places, mut wanted) = (Vec::new(), Vec::new());
            for at in (0..names.len()).filter(|&at| found[at].is_none()) {
                wanted.push(match &names[at].readings()[reading][..] {
                    [table] => [home.to_owned(), table.clone()],
                    [database, table] => [database.clone(), table.clone()],
                    _ => continue,
                });
                places.push(at);
            }
            for (at, read) in places.into_iter().zip(Self::read_all(conn, &wanted).await?) {
                found[at] = read.map(|(definition, _)| definition);
            }
        }
        Ok(found)
    }

    /// With about how many rows it has.
    pub async fn read(
        conn: &mut Conn,
        database: &str,
        name: &str,
    ) -> Result<Option<(Self, u64)>, Error> {
        let wanted = [[database.to_owned(), name.to_owned()]];
        Ok(Self::read_all(conn, &wanted).await?.remove(0))
    }

    /// Each table is asked about by itself, as MariaDB would otherwise open all that it has.
    async fn read_all(
        conn: &mut Conn,
        tables: &[[String; 2]],
    ) -> Result<Vec<Option<(Self, u64)>>, Error> {
        let queries = ["table", "columns", "key"].map(|name| SQL.get(Dialect::Mysql, name));
        let mut all = Vec::new();
        for tables in tables.chunks(TABLES_AT_ONCE) {
            let mut calls = Calls::default();
            for [database, name] in tables {
                let ask = |sql: &String| Call::query(sql.as_str(), params![database, name]);
                calls.list.extend(queries.iter().map(ask));
                // This takes a right on the table as a whole.
                let quoted = [database, name].map(|part| Dialect::Mysql.quote(part));
                let show = format!("SHOW CREATE TABLE {}", quoted.join("."));
                calls.list.push(Call::script(show));
            }
            let mut replies = conn.call_each(calls).await?.into_iter();
            for _ in tables {
                let next = |_| replies.next().expect("each call has a reply");
                all.push(Self::new(std::array::from_fn(next))?);
            }
        }
        Ok(all)
    }

    fn new([table, columns, key, shown]: [Reply; 4]) -> Result<Option<(Self, u64)>, Error> {
        let Some(table) = table?.pop() else {
            return Ok(None);
        };
        if table.text(2)? != "BASE TABLE" {
            let (database, name) = (table.text(0)?, table.text(1)?);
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
        let (mut columns, key) = (columns?, key?);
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
        match shown {
            Err(error) if error.kind == ErrorKind::Denied => definition.is_partial = true,
            Err(error) if error.kind == ErrorKind::Missing => return Ok(None),
            shown => drop(shown?),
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
    let found = Definition::find(conn, home, &options.tables).await?;
    for (name, table) in options.tables.iter().zip(found) {
        let Some(table) = table else {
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
