//! The counters that give our tables their ids.

use commitpost::sql::{Dialect, Error, Executor, Statements};

use super::{
    object::{ObjectKind, ObjectName, full, table},
    text,
};
use crate::db::Conn;

pub(super) const SQL: Statements = Statements(include_str!("contents.sql"));

/// What gives a table its ids: a sequence, or on MySQL the table of tickets. The counters that
/// MySQL and SQLite keep with a table never fall behind its rows.
#[derive(Clone)]
pub(crate) struct Counter {
    pub(super) name: ObjectName,
    pub table: String,
    pub serves_outbox: bool,
}

impl Counter {
    /// The one of MySQL's outbox.
    pub fn tickets() -> Self {
        Self {
            name: ObjectName::new(ObjectKind::Table, &table(Dialect::Mysql, "tickets"), ""),
            table: table(Dialect::Mysql, "outbox"),
            serves_outbox: true,
        }
    }

    /// Fills in a statement about it.
    pub fn fill(&self, dialect: Dialect, sql: &str) -> String {
        let highest = if self.serves_outbox {
            "highest_or_settled"
        } else {
            "highest"
        };
        let drawn = match dialect {
            Dialect::Postgres => SQL.get(dialect, "drawn"),
            Dialect::Mysql | Dialect::Sqlite => "0".to_owned(),
        };
        sql.replace("<drawn>", &drawn)
            .replace("<highest>", &SQL.get(dialect, highest))
            .replace("<table>", &full(dialect, &self.table))
            .replace("<counter>", &full(dialect, &dialect.quote(&self.name.own)))
    }

    /// The last id that it gave.
    pub async fn drawn(&self, conn: &mut Conn) -> Result<i64, Error> {
        if conn.dialect() != Dialect::Mysql {
            let sql = self.fill(conn.dialect(), "SELECT <drawn>");
            return conn
                .query(&sql, &[])
                .await?
                .first()
                .map_or(Ok(0), |row| row.int(0));
        }
        // MySQL's information_schema has a copy that may be a day old.
        let show = format!("SHOW CREATE TABLE {}", self.name.table);
        let rows = conn.script_rows(&show).await?;
        let words = text::words(rows.first().map_or(Ok(""), |row| row.text(1))?);
        let option = words
            .windows(3)
            .find(|it| it[..2] == ["auto_increment", "="]);
        Ok(option.and_then(|it| it[2].parse().ok()).unwrap_or(1) - 1)
    }
}
