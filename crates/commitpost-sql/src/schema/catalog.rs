//! What a database holds of ours, as far as its user can see.

use commitpost::sql::{Dialect, Error, ErrorKind, Executor, Statements};

use super::{
    object::{ColumnDefinition, ObjectKind, ObjectName, shape, type_name},
    text,
    wanted::Wanted,
};
use crate::db::Conn;

const SQL: Statements = Statements(include_str!("catalog.sql"));

pub(super) struct Installed {
    pub name: ObjectName,
    pub sql: String,
    pub shape: String,
    pub column: ColumnDefinition,
    state: String,
}

impl Installed {
    /// Whether the query gave it this word as a state.
    pub fn is(&self, state: &str) -> bool {
        self.state.split(' ').any(|word| word == state)
    }
}

#[derive(Default)]
pub(super) struct Catalog {
    pub objects: Vec<Installed>,
    /// The tables and triggers that MySQL does not show to this user, or not in full.
    pub hidden: Vec<ObjectName>,
}

impl Catalog {
    pub async fn read(conn: &mut Conn, wanted: &[&Wanted]) -> Result<Self, Error> {
        let mut catalog = Self::default();
        for row in conn.rows(SQL, "catalog", &[]).await? {
            let cell = |column| row.opt_text(column).map(Option::unwrap_or_default);
            let kind = match cell(0)? {
                "table" => ObjectKind::Table,
                "column" => ObjectKind::Column,
                "key" => ObjectKind::Key,
                "index" => ObjectKind::Index,
                "sequence" => ObjectKind::Sequence,
                "function" => ObjectKind::Function,
                _ => ObjectKind::Trigger,
            };
            let mut object = Installed {
                name: ObjectName::new(kind, cell(1)?, cell(2)?),
                sql: cell(3)?.to_owned(),
                shape: shape(kind, cell(3)?),
                column: ColumnDefinition::default(),
                state: cell(4)?.to_owned(),
            };
            if kind == ObjectKind::Column {
                object.column = ColumnDefinition {
                    type_name: type_name(&text::words(&object.sql)),
                    required: object.is("required"),
                    default: text::loose(&text::words(cell(5)?)),
                };
            }
            catalog.objects.push(object);
        }
        if conn.dialect() == Dialect::Mysql && !catalog.is_bare(wanted) {
            catalog.find_hidden(conn, wanted).await?;
        }
        Ok(catalog)
    }

    pub fn all(&self, name: &ObjectName) -> impl Iterator<Item = &Installed> {
        self.objects.iter().filter(|object| object.name.is(name))
    }

    pub fn get(&self, name: &ObjectName) -> Option<&Installed> {
        self.all(name).next()
    }

    pub fn table(&self, table: &str) -> Option<&Installed> {
        self.get(&ObjectName::new(ObjectKind::Table, table, ""))
    }

    pub fn hides_table(&self, table: &str) -> bool {
        self.hidden
            .contains(&ObjectName::new(ObjectKind::Table, table, ""))
    }

    /// Whether it has none of these objects.
    pub fn is_bare(&self, wanted: &[&Wanted]) -> bool {
        wanted.iter().all(|object| self.get(&object.name).is_none())
    }

    /// The highest mark on a function or trigger.
    pub fn revision(&self) -> u32 {
        let marks = self.objects.iter().map(|each| text::revision(&each.sql));
        marks.max().unwrap_or(1)
    }

    /// MySQL lists only what the user has a right to. Asked for the rest by name, it tells
    /// "denied" from "does not exist".
    async fn find_hidden(&mut self, conn: &mut Conn, wanted: &[&Wanted]) -> Result<(), Error> {
        for Wanted { name, .. } in wanted {
            let ObjectName { kind, table, own } = name;
            let is_lost = *kind != ObjectKind::Table && self.table(table).is_none();
            if self.get(name).is_some() || is_lost || self.hides_table(table) {
                continue;
            }
            let (question, about) = match kind {
                ObjectKind::Table => (format!("SELECT 1 FROM {table} LIMIT 0"), name.clone()),
                ObjectKind::Column => (
                    format!("SELECT {own} FROM {table} LIMIT 0"),
                    ObjectName::new(ObjectKind::Table, table, ""),
                ),
                ObjectKind::Trigger => (format!("SHOW CREATE TRIGGER {own}"), name.clone()),
                _ => continue,
            };
            match conn.script(&question).await {
                Err(error) if error.kind == ErrorKind::Denied => self.hidden.push(about),
                Err(error) if error.kind == ErrorKind::Missing => {}
                Err(error) if error.code.as_deref() == Some(NO_SUCH_TRIGGER) => {}
                answer => answer?,
            }
        }
        Ok(())
    }
}

const NO_SUCH_TRIGGER: &str = "1360";
