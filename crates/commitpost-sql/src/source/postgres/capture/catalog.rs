//! Finds the captured tables, refuses those that cannot be captured, and describes their columns.

use std::{collections::HashMap, sync::Arc};

use commitpost::sql::{self, Dialect, Error, ErrorKind, Row, Value};
use commitpost_core::{Field, Table};
use serde::de::DeserializeOwned;
use tokio_postgres::{Client, types::Type};

use super::SQL;
use crate::{
    db::{
        postgres::replication::{PATIENCE, pgoutput::Relation},
        within,
    },
    source::{
        capture::{CaptureOptions, DottedName, JsonForm, TableEncoder, table_name},
        postgres::log::Hazard,
    },
};

/// A table that the config names.
#[derive(Clone)]
pub(super) struct Captured {
    pub oid: u32,
    pub database: String,
    pub schema: String,
    pub table: String,
    /// For SQL.
    pub quoted: String,
    /// As events give it.
    pub name: String,
}

/// A table as the catalog has it now.
pub(super) struct Definition {
    pub captured: Captured,
    pub columns: Vec<CatalogColumn>,
    /// Empty if it has none.
    pub key: Vec<String>,
    pub estimate: u64,
    /// Whether the log has the whole old row, in every partition.
    pub full: bool,
    pub partitioned: bool,
    /// Whether it has a virtual generated column, which rules out `REPLICA IDENTITY FULL`.
    pub has_virtual: bool,
    /// Whether this user may read any column that it has or had.
    all_readable: bool,
    index: Option<Row>,
    facts: Row,
}

pub(super) struct CatalogColumn {
    pub name: String,
    type_id: u32,
    modifier: i32,
    not_null: bool,
    default: Option<String>,
    generated: bool,
    pub can_be_large: bool,
    readable: bool,
    collation: i64,
}

/// A type and its modifier.
pub(super) type TypeId = (u32, i32);

/// What the catalog says of some columns' types.
pub(super) struct Types(HashMap<TypeId, Row>);

/// What one term knows of its source.
pub(super) struct Catalog {
    pub options: Arc<CaptureOptions>,
    /// The events' `source`.
    pub source: String,
    pub tables: Vec<Captured>,
}

pub(super) async fn query(
    client: &Client,
    name: &str,
    params: &[Value],
) -> Result<Vec<Row>, Error> {
    let text = SQL.get(Dialect::Postgres, name);
    within(
        PATIENCE,
        sql::postgres::query(client, &text, params, usize::MAX),
    )
    .await
}

pub(super) async fn query_one(client: &Client, name: &str, params: &[Value]) -> Result<Row, Error> {
    query(client, name, params).await?.pop().ok_or_else(gone)
}

/// The rows of a query about these tables, by the table that ends each row.
async fn by_table(
    client: &Client,
    name: &str,
    tables: &[Captured],
) -> Result<HashMap<u32, Vec<Row>>, Error> {
    let (oids, mut all) = ([oids(tables)], HashMap::<u32, Vec<Row>>::new());
    for row in query(client, name, &oids).await? {
        let oid = row.int(row.0.len() - 1)? as u32;
        all.entry(oid).or_default().push(row);
    }
    Ok(all)
}

pub(super) fn oids(tables: &[Captured]) -> Value {
    Dialect::Postgres.list(tables.iter().map(|table| table.oid))
}

fn gone() -> Error {
    Error::new(ErrorKind::Unavailable, "a captured table has gone")
}

pub(super) fn json<T: DeserializeOwned>(row: &Row, column: usize) -> Result<T, Error> {
    serde_json::from_str(row.text(column)?).map_err(refusal)
}

fn refusal(text: impl ToString) -> Error {
    Error::new(ErrorKind::Statement, text)
}

pub(super) fn quoted(names: &[String]) -> String {
    Vec::from_iter(names.iter().map(|name| Dialect::Postgres.quote(name))).join(", ")
}

pub(super) async fn find(
    client: &Client,
    names: &[DottedName],
) -> Result<Vec<Option<Captured>>, Error> {
    let readings = [0, 1].map(|reading| {
        Dialect::Postgres.list(names.iter().map(|name| {
            let parts = &name.readings()[reading];
            Vec::from_iter(parts.iter().map(|part| Dialect::Postgres.quote(part))).join(".")
        }))
    });
    let captured = |row: &Row| {
        let Some(oid) = row.opt_int(0)? else {
            return Ok(None);
        };
        Ok(Some(Captured {
            oid: oid as u32,
            schema: row.text(1)?.to_owned(),
            table: row.text(2)?.to_owned(),
            quoted: row.text(3)?.to_owned(),
            database: row.text(4)?.to_owned(),
            name: table_name(row.text(1)?, row.text(2)?),
        }))
    };
    let rows = query(client, "find", &readings).await?;
    rows.iter().map(captured).collect()
}

/// The config's tables, each once.
pub(super) async fn find_all(
    client: &Client,
    options: &CaptureOptions,
) -> Result<Vec<Captured>, Error> {
    let (names, mut tables) = (&options.tables, Vec::<Captured>::new());
    for (name, found) in names.iter().zip(find(client, names).await?) {
        let absent = || {
            refusal(format!(
                "there is no table {name}. Create it, or correct `capture`"
            ))
        };
        let found = found.ok_or_else(absent)?;
        if tables.iter().all(|other| other.oid != found.oid) {
            tables.push(found);
        }
    }
    Ok(tables)
}

impl Types {
    pub async fn read(client: &Client, mut types: Vec<TypeId>) -> Result<Self, Error> {
        types.sort_unstable();
        types.dedup();
        let given = [
            Dialect::Postgres.list(types.iter().map(|&(type_id, _)| type_id)),
            Dialect::Postgres.list(types.iter().map(|&(_, modifier)| modifier)),
        ];
        let rows = query(client, "types", &given).await?;
        Ok(Self(types.into_iter().zip(rows).collect()))
    }

    /// Those of all these tables' columns.
    pub async fn of(client: &Client, tables: &[Definition]) -> Result<Self, Error> {
        let columns = tables.iter().flat_map(|table| &table.columns);
        let types = Vec::from_iter(columns.map(|column| (column.type_id, column.modifier)));
        Self::read(client, types).await
    }

    pub fn has(&self, id: &TypeId) -> bool {
        self.0.contains_key(id)
    }
}

impl Definition {
    /// In one round trip, however many they are.
    pub async fn read(client: &Client, tables: &[Captured]) -> Result<Vec<Self>, Error> {
        let (mut facts, mut keys, mut columns) = tokio::try_join!(
            by_table(client, "tables", tables),
            by_table(client, "keys", tables),
            by_table(client, "columns", tables),
        )?;
        let definition = |table: &Captured| {
            let [mut facts, mut key, columns] = [&mut facts, &mut keys, &mut columns]
                .map(|all| all.remove(&table.oid).unwrap_or_default());
            Self::new(table, facts.pop().ok_or_else(gone)?, key.pop(), &columns)
        };
        tables.iter().map(definition).collect()
    }

    fn new(
        captured: &Captured,
        facts: Row,
        index: Option<Row>,
        columns: &[Row],
    ) -> Result<Self, Error> {
        let column = |row: &Row| {
            Ok(CatalogColumn {
                name: row.text(0)?.to_owned(),
                type_id: row.int(1)? as u32,
                modifier: row.int(2)? as i32,
                not_null: row.int(3)? != 0,
                default: row.opt_text(4)?.map(str::to_owned),
                generated: row.int(5)? != 0,
                can_be_large: row.int(6)? != 0,
                readable: row.int(7)? != 0,
                collation: row.int(8)?,
            })
        };
        Ok(Self {
            captured: captured.clone(),
            columns: columns.iter().map(column).collect::<Result<_, Error>>()?,
            key: index.as_ref().map_or(Ok(Vec::new()), |row| json(row, 0))?,
            estimate: facts.int(2)? as u64,
            full: facts.int(3)? != 0,
            partitioned: facts.text(0)? == "p",
            has_virtual: facts.int(5)? != 0,
            all_readable: facts.int(4)? != 0,
            index,
            facts,
        })
    }

    /// Whatever decides the order of the table's rows.
    pub fn order(&self) -> String {
        let part = |name: &String| {
            let column = self.column(name).map(|c| (c.type_id, c.collation));
            let (type_id, collation) = column.unwrap_or_default();
            format!("{name} {type_id} {collation}")
        };
        Vec::from_iter(self.key.iter().map(part)).join(", ")
    }

    fn column(&self, name: &str) -> Option<&CatalogColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Why the table must not be published: publishing it could break the application's updates.
    fn flaw(&self, catalog: &Catalog) -> Result<Option<String>, Error> {
        let (table, facts) = (&self.captured.quoted, &self.facts);
        let flaw = |text: String| Ok(Some(text));
        if !matches!(facts.text(0)?, "r" | "p") || self.captured.schema == "commitpost" {
            return flaw("it is not a table of the application. Take it out of `capture`".into());
        }
        let ancestors: Vec<u32> = json(facts, 6)?;
        if let Some(root) = catalog.tables.iter().find(|t| ancestors.contains(&t.oid)) {
            let root = &root.quoted;
            return flaw(format!(
                "it is a partition of {root}, which covers it. Take it out of `capture`"
            ));
        }
        let Some(index) = &self.index else {
            let key = match self.column("id").filter(|id| !id.generated) {
                Some(_) => "PRIMARY KEY (id)",
                None => "COLUMN row_id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
            };
            return flaw(format!(
                "it has no primary key that the log could name a row by. Add one, for example \
                 with ALTER TABLE {table} ADD {key};"
            ));
        };
        let is_primary = index.int(1)? != 0;
        if index.int(2)? == 0 {
            let (name, columns) = (index.text(3)?, quoted(&self.key));
            let kind = if is_primary { "PRIMARY KEY" } else { "UNIQUE" };
            return flaw(format!(
                "its key is deferrable, so two rows can share it for a while. Run ALTER TABLE \
                 {table} DROP CONSTRAINT {name}, ADD {kind} ({columns});"
            ));
        }
        if let Some(fix) = facts.opt_text(if is_primary { 9 } else { 10 })? {
            return flaw(format!(
                "it has no usable replica identity, so the application's updates and deletes \
                 would fail once it is published. Run {fix}"
            ));
        }
        Ok(None)
    }

    /// The log has every column whatever the grants, so it is for us to keep to them.
    pub fn forbidden(&self, catalog: &Catalog) -> Result<Option<String>, Error> {
        let (table, user) = (&self.captured.quoted, self.facts.text(8)?);
        let Some(CatalogColumn { name, .. }) =
            catalog.columns(self).find(|column| !column.readable)
        else {
            return Ok(None);
        };
        let exclude = match self.key.contains(name) {
            true => "",
            false => "Add it to `exclude_columns`. Or else: ",
        };
        Ok(Some(format!(
            "this user may not read the column {name:?} of {table}. {exclude}Run GRANT SELECT ON \
             {table} TO {user};"
        )))
    }

    /// Why a snapshot could not read every row.
    pub fn barrier(&self, catalog: &Catalog) -> Result<Option<String>, Error> {
        let (table, user) = (&self.captured.quoted, self.facts.text(8)?);
        let hidden = (self.facts.int(7)? != 0).then(|| {
            format!(
                "row security would hide rows of {table} from a snapshot. Run ALTER ROLE {user} \
                 BYPASSRLS;"
            )
        });
        Ok(self.forbidden(catalog)?.or(hidden))
    }
}

impl Catalog {
    pub fn table(&self, name: &str) -> &Captured {
        let found = self.tables.iter().find(|table| table.name == name);
        found.expect("the plan follows the config")
    }

    /// Reads every table's definition, and refuses all that cannot be captured at once.
    pub async fn check(
        &self,
        client: &Client,
        hazards: &[Hazard],
    ) -> Result<Vec<Definition>, Error> {
        let (definitions, mut flaws) = (Definition::read(client, &self.tables).await?, Vec::new());
        for (table, definition) in self.tables.iter().zip(&definitions) {
            let hazard = hazards.iter().find(|hazard| hazard.table == table.quoted);
            let flaw = definition.flaw(self)?;
            let flaw = flaw.or(hazard.map(|hazard| hazard.flaw.clone()));
            flaws.extend(flaw.map(|flaw| format!("cannot capture {}: {flaw}", table.quoted)));
        }
        if !flaws.is_empty() {
            return Err(refusal(flaws.join("\n")));
        }
        let mut columns = Vec::new();
        for Definition {
            captured,
            columns: own,
            key,
            ..
        } in &definitions
        {
            for CatalogColumn { name, .. } in own {
                columns.push((
                    [&*captured.schema, &*captured.table, &**name],
                    key.contains(name),
                ));
            }
        }
        self.options.check_columns(&columns).map_err(refusal)?;
        Ok(definitions)
    }

    /// The columns that a snapshot reads.
    pub fn columns<'a>(&'a self, table: &'a Definition) -> impl Iterator<Item = &'a CatalogColumn> {
        let wanted =
            move |c: &&CatalogColumn| !c.generated && self.wants(table, &table.key, &c.name);
        table.columns.iter().filter(wanted)
    }

    /// For rows that have the cells of [`Catalog::columns`].
    pub fn snapshot_shape(&self, types: &Types, table: &Definition) -> Result<TableEncoder, Error> {
        let columns = self
            .columns(table)
            .map(|c| (&*c.name, c.type_id, c.modifier));
        self.shape(types, table, &table.key, columns.enumerate().collect())
    }

    /// For the rows that follow a relation in the log, which may be older than the definition.
    /// `former` is the key as it was last seen.
    pub fn stream_shape(
        &self,
        types: &Types,
        table: &Definition,
        relation: &Relation,
        former: &[String],
    ) -> Result<TableEncoder, Error> {
        let identity = relation.columns.iter().filter(|column| column.key);
        let identity = Vec::from_iter(identity.map(|column| column.name.clone()));
        let is_full = relation.replica_identity == b'f';
        let fits = |key: &&[String]| {
            let is_logged = |name: &String| relation.columns.iter().any(|c| c.name == *name);
            match is_full || identity.is_empty() {
                true => !key.is_empty() && key.iter().all(is_logged),
                false => key.len() == identity.len() && key.iter().all(|n| identity.contains(n)),
            }
        };
        let key = [&table.key[..], former].into_iter().find(fits);
        let key = key.unwrap_or(if is_full { &[] } else { &identity });
        let columns = relation.columns.iter();
        let columns = columns.map(|c| (&*c.name, c.type_id, c.type_modifier));
        if let Some(flaw) = table.forbidden(self)? {
            return Err(refusal(flaw));
        }
        // Nothing shows what was granted on a column that has since been dropped or renamed.
        let is_sent = |name| {
            table
                .column(name)
                .map_or(table.all_readable, |c| !c.generated)
        };
        let columns = columns.enumerate().filter(|&(_, (name, ..))| {
            self.wants(table, key, name) && (is_sent(name) || key.iter().any(|k| k == name))
        });
        self.shape(types, table, key, columns.collect())
    }

    fn wants(&self, table: &Definition, key: &[String], column: &str) -> bool {
        let Captured { schema, table, .. } = &table.captured;
        key.iter().any(|name| name == column) || self.options.captures(schema, table, column)
    }

    /// `columns` has each one's cell, name, type and type modifier, which `types` must have.
    fn shape(
        &self,
        types: &Types,
        table: &Definition,
        key: &[String],
        columns: Vec<(usize, (&str, u32, i32))>,
    ) -> Result<TableEncoder, Error> {
        let (mut fields, mut cells) = (Vec::new(), Vec::new());
        for (cell, (name, type_id, modifier)) in columns {
            let row = &types.0[&(type_id, modifier)];
            let (column, array) = (table.column(name), row.int(4)? != 0);
            fields.push(Field {
                name: name.to_owned(),
                declared: row.text(0)?.to_owned(),
                type_name: row.text(2)?.to_owned(),
                modifier: Some(row.int(3)? as i32).filter(|&modifier| modifier >= 0),
                array,
                not_null: column.is_some_and(|column| column.not_null),
                default: column.and_then(|column| column.default.clone()),
                labels: json(row, 6)?,
            });
            let (form, delimiter) = (form(row.int(1)? as u32), row.int(5)? as u8);
            cells.push((
                cell,
                match array {
                    true => JsonForm::Array {
                        item: Box::new(form),
                        delimiter,
                    },
                    false => form,
                },
            ));
        }
        let place = |name: &String| fields.iter().position(|field| field.name == *name);
        let described = Table {
            mysql: false,
            database: table.captured.database.clone(),
            schema: table.captured.schema.clone(),
            name: table.captured.table.clone(),
            key: key.iter().filter_map(place).collect(),
            fields,
        };
        Ok(TableEncoder::new(&self.source, described, cells))
    }
}

fn form(type_id: u32) -> JsonForm {
    match Type::from_oid(type_id).unwrap_or(Type::TEXT) {
        Type::BOOL => JsonForm::Boolean,
        Type::INT2 | Type::INT4 | Type::INT8 | Type::OID | Type::FLOAT4 | Type::FLOAT8 => {
            JsonForm::Number
        }
        Type::JSON | Type::JSONB => JsonForm::Json,
        Type::TIMESTAMP | Type::TIMESTAMPTZ => JsonForm::Timestamp,
        _ => JsonForm::Text,
    }
}
