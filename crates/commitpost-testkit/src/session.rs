//! One face for a connection to any database.

use std::sync::{Arc, Mutex};

use rusqlite::{fallible_iterator::FallibleIterator, types::ValueRef};
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::{MysqlClient, PATIENCE, Postgres};

/// Values as text, with `NULL` spelt out.
pub type Rows = Vec<Vec<String>>;

/// One connection, so a transaction can stay open from call to call.
pub enum Session {
    Mysql(MysqlClient),
    Postgres(Client),
    Sqlite(Arc<Mutex<rusqlite::Connection>>),
}

impl Session {
    pub async fn open(url: &str) -> Result<Self, String> {
        if let Some(path) = url.strip_prefix("sqlite://") {
            let connection = rusqlite::Connection::open(path).map_err(describe)?;
            connection.busy_timeout(PATIENCE).map_err(describe)?;
            return Ok(Self::Sqlite(Arc::new(Mutex::new(connection))));
        }
        if url.starts_with("mysql://") {
            return MysqlClient::connect(url).await.map(Self::Mysql);
        }
        let client = Postgres::connect(url).await;
        client.map(Self::Postgres).map_err(describe)
    }

    pub async fn exec(&self, sql: &str) {
        self.rows(sql).await;
    }

    pub async fn rows(&self, sql: &str) -> Rows {
        let rows = self.attempt(sql).await;
        rows.unwrap_or_else(|error| panic!("{error}\nin {sql:.500}"))
    }

    /// Runs any number of statements and gives the rows of them all.
    pub async fn attempt(&self, sql: &str) -> Result<Rows, String> {
        match self {
            Self::Mysql(client) => client.attempt(sql).await,
            Self::Postgres(client) => {
                let messages = client.simple_query(sql).await.map_err(describe)?;
                Ok(messages.iter().filter_map(postgres_row).collect())
            }
            Self::Sqlite(connection) => {
                let (connection, sql) = (connection.clone(), sql.to_owned());
                let run = move || sqlite_rows(&connection.lock().unwrap(), &sql).map_err(describe);
                tokio::task::spawn_blocking(run).await.unwrap()
            }
        }
    }
}

fn describe(error: impl std::fmt::Debug) -> String {
    format!("{error:?}")
}

fn postgres_row(message: &SimpleQueryMessage) -> Option<Vec<String>> {
    let SimpleQueryMessage::Row(row) = message else {
        return None;
    };
    let text = |column| row.get(column).unwrap_or("NULL").to_owned();
    Some((0..row.len()).map(text).collect())
}

fn sqlite_rows(connection: &rusqlite::Connection, sql: &str) -> rusqlite::Result<Rows> {
    let text = |value: ValueRef| match value {
        ValueRef::Null => "NULL".to_owned(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => number.to_string(),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into(),
    };
    let mut all = Vec::new();
    let mut statements = rusqlite::Batch::new(connection, sql);
    while let Some(mut statement) = statements.next()? {
        let width = statement.column_count();
        let mut rows = statement.raw_query();
        while let Some(row) = rows.next()? {
            all.push((0..width).map(|i| text(row.get_ref_unwrap(i))).collect());
        }
    }
    Ok(all)
}
