//! One face for every implementation of the inbox, so that a test is written once.

use std::{sync::Arc, time::Duration};

use commitpost::{
    Error, Event, blocking,
    inbox::{self, Inbox, Policy, Start},
    testing,
};
use commitpost_testkit::{Mysql, PATIENCE, Postgres, TempDir, temp_dir};
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection, SqliteConnection};
use tokio_postgres::{Client, SimpleQueryMessage, error::SqlState, types::Type};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    /// `commitpost.inbox_accept` and its companions.
    Sql,
    TokioPostgres,
    SqlxMysql,
    SqlxPostgres,
    SqlxSqlite,
    Rusqlite,
}

pub const ON_POSTGRES: &[Driver] = &[Driver::Sql, Driver::TokioPostgres, Driver::SqlxPostgres];
pub const ON_SQLITE: &[Driver] = &[Driver::SqlxSqlite, Driver::Rusqlite];

/// Effects are rows of `applied`, in the order of `n`.
pub enum Database {
    Mysql(Mysql),
    Postgres(Postgres),
    Sqlite(TempDir),
}

impl Database {
    pub async fn mysql() -> Arc<Self> {
        let server = Mysql::new().await;
        let table = "CREATE TABLE applied (n serial, consumer text, id text)";
        let schema = testing::mysql_schema() + table;
        server.client().await.exec(&schema).await;
        Arc::new(Self::Mysql(server))
    }

    pub async fn postgres() -> Arc<Self> {
        let server = Postgres::new().await;
        let table = "CREATE TABLE applied (n serial, consumer text, id text)";
        let schema = testing::postgres_schema() + table;
        server.client().await.batch_execute(&schema).await.unwrap();
        Arc::new(Self::Postgres(server))
    }

    pub fn sqlite() -> Arc<Self> {
        let database = Self::Sqlite(temp_dir());
        let table = "CREATE TABLE applied (n INTEGER PRIMARY KEY, consumer, id)";
        let schema = format!(
            "PRAGMA journal_mode = WAL; {} {table}",
            testing::sqlite_schema()
        );
        database.rusqlite().execute_batch(&schema).unwrap();
        Arc::new(database)
    }

    pub fn url(&self) -> String {
        match self {
            Self::Mysql(server) => server.url(),
            Self::Postgres(server) => server.url(),
            Self::Sqlite(dir) => dir.path().join("app.db").display().to_string(),
        }
    }

    pub fn rusqlite(&self) -> rusqlite::Connection {
        let connection = rusqlite::Connection::open(self.url()).unwrap();
        connection.busy_timeout(PATIENCE).unwrap();
        connection
            .execute_batch("PRAGMA synchronous = OFF")
            .unwrap();
        connection
    }

    pub async fn client(&self) -> Client {
        Postgres::connect(&self.url()).await.unwrap()
    }

    /// The first column of a query that names our tables as PostgreSQL does.
    pub async fn texts(&self, sql: &str) -> Vec<String> {
        if let Self::Mysql(server) = self {
            let sql = sql.replace("commitpost.", "commitpost_");
            let rows = server.client().await.exec(&sql).await;
            return rows.into_iter().map(|mut row| row.remove(0)).collect();
        }
        if let Self::Sqlite(_) = self {
            let connection = self.rusqlite();
            let sql = sql.replace("commitpost.", "commitpost_");
            let mut statement = connection.prepare(&sql).unwrap();
            let rows = statement.query_map([], |row| row.get(0)).unwrap();
            return rows.map(Result::unwrap).collect();
        }
        let first = |message: &SimpleQueryMessage| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0)?.to_owned()),
            _ => None,
        };
        let messages = self.client().await.simple_query(sql).await.unwrap();
        messages.iter().filter_map(first).collect()
    }
}

#[derive(Clone)]
pub struct Config {
    pub name: String,
    pub policy: Policy,
    pub first_seen: bool,
    pub cap: usize,
    /// The highest schema version of the event type `T`.
    pub knows: Option<u32>,
}

impl Config {
    pub fn new(name: impl ToString, policy: Policy) -> Self {
        Self {
            name: name.to_string(),
            policy,
            first_seen: false,
            cap: 100,
            knows: None,
        }
    }

    fn inbox(&self) -> Inbox {
        let start = if self.first_seen {
            Start::FirstSeen
        } else {
            Start::Beginning
        };
        let inbox = Inbox::new(&self.name, self.policy)
            .start(start)
            .max_release(self.cap);
        self.knows
            .iter()
            .fold(inbox, |inbox, &version| inbox.knows("T", version))
    }
}

#[derive(Clone, Copy)]
pub enum Call<'a> {
    Accept(&'a str),
    Ready,
    Reject(&'a str),
    PruneAll,
}

pub enum Consumer {
    Sql(Client),
    TokioPostgres(Client),
    SqlxMysql(MySqlConnection),
    SqlxPostgres(PgConnection),
    SqlxSqlite(SqliteConnection),
    Rusqlite(rusqlite::Connection),
}

const EFFECT: &str = "INSERT INTO applied (consumer, id) VALUES ($1, $2)";
const MYSQL_EFFECT: &str = "INSERT INTO applied (consumer, id) VALUES (?, ?)";

macro_rules! through_library {
    ($inbox:expr, $tx:expr, $call:expr) => {
        match $call {
            Call::Accept(json) => $inbox.accept($tx, &parse(json)).await?,
            Call::Ready => $inbox.ready($tx).await?,
            Call::Reject(json) => none($inbox.reject($tx, &parse(json), "it failed").await?),
            Call::PruneAll => none($inbox.prune($tx, Duration::ZERO).await?),
        }
    };
}

macro_rules! through_sqlx {
    ($connection:expr, $begin:expr, $config:expr, $call:expr, $commit:expr) => {
        through_sqlx!($connection, $begin, $config, $call, $commit, EFFECT)
    };
    ($connection:expr, $begin:expr, $config:expr, $call:expr, $commit:expr, $effect:expr) => {{
        let mut tx = $connection.begin_with(AssertSqlSafe($begin)).await.unwrap();
        let events = through_library!($config.inbox(), &mut tx, $call);
        for event in &events {
            let effect = sqlx::query($effect).bind(&$config.name).bind(&event.id);
            effect.execute(&mut *tx).await.unwrap();
        }
        if $commit {
            tx.commit().await.unwrap();
        }
        Ok(events)
    }};
}

impl Consumer {
    pub async fn connect(database: &Database, driver: Driver) -> Self {
        let url = database.url();
        match driver {
            Driver::Sql => Self::Sql(database.client().await),
            Driver::TokioPostgres => Self::TokioPostgres(database.client().await),
            Driver::SqlxMysql => Self::SqlxMysql(MySqlConnection::connect(&url).await.unwrap()),
            Driver::SqlxPostgres => Self::SqlxPostgres(PgConnection::connect(&url).await.unwrap()),
            Driver::SqlxSqlite => {
                let options = sqlx::sqlite::SqliteConnectOptions::new().filename(url);
                let options = options.busy_timeout(PATIENCE).pragma("synchronous", "OFF");
                Self::SqlxSqlite(SqliteConnection::connect_with(&options).await.unwrap())
            }
            Driver::Rusqlite => Self::Rusqlite(database.rusqlite()),
        }
    }

    /// One transaction: the call, then an effect for each event that it returns.
    pub async fn run(
        &mut self,
        config: &Config,
        call: Call<'_>,
        commit: bool,
    ) -> Result<Vec<Event>, Error> {
        let in_sql = matches!(self, Self::Sql(_));
        match self {
            Self::Sql(client) | Self::TokioPostgres(client) => {
                let mut tx = client.transaction().await.unwrap();
                let events = match in_sql {
                    true => through_sql(&tx, config, call).await?,
                    false => through_library!(config.inbox(), &mut tx, call),
                };
                for event in &events {
                    tx.execute(EFFECT, &[&config.name, &event.id])
                        .await
                        .unwrap();
                }
                if commit {
                    tx.commit().await.unwrap();
                }
                Ok(events)
            }
            Self::SqlxMysql(conn) => {
                // The snapshot comes before any lock, as when the caller has read something first.
                let begin = "START TRANSACTION WITH CONSISTENT SNAPSHOT";
                through_sqlx!(conn, begin, config, call, commit, MYSQL_EFFECT)
            }
            Self::SqlxPostgres(conn) => through_sqlx!(conn, "BEGIN", config, call, commit),
            Self::SqlxSqlite(conn) => through_sqlx!(conn, "BEGIN IMMEDIATE", config, call, commit),
            Self::Rusqlite(connection) => through_rusqlite(connection, config, call, commit),
        }
    }
}

fn through_rusqlite(
    connection: &mut rusqlite::Connection,
    config: &Config,
    call: Call<'_>,
    commit: bool,
) -> Result<Vec<Event>, Error> {
    let tx = connection.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate);
    let (tx, inbox) = (tx.unwrap(), config.inbox());
    let events = match call {
        Call::Accept(json) => blocking::accept(&inbox, &tx, &parse(json))?,
        Call::Ready => blocking::ready(&inbox, &tx)?,
        Call::Reject(json) => none(blocking::reject(&inbox, &tx, &parse(json), "it failed")?),
        Call::PruneAll => none(blocking::prune(&inbox, &tx, Duration::ZERO)?),
    };
    for event in &events {
        tx.execute(EFFECT, [&config.name, &event.id]).unwrap();
    }
    if commit {
        tx.commit().unwrap();
    }
    Ok(events)
}

async fn through_sql(
    tx: &tokio_postgres::Transaction<'_>,
    config: &Config,
    call: Call<'_>,
) -> Result<Vec<Event>, Error> {
    let Config {
        name, policy, cap, ..
    } = config;
    let who = format!("'{name}', '{policy}'");
    let start = if config.first_seen {
        "first-seen"
    } else {
        "beginning"
    };
    let knows = config
        .knows
        .map_or("NULL".into(), |n| format!(r#"'{{"T": {n}}}'"#));
    let (function, json) = match call {
        Call::Accept(json) => (
            format!("accept({who}, $1::json, {cap}, '{start}', {knows})"),
            json,
        ),
        Call::Ready => (format!("ready({who}, {cap}, {knows})"), ""),
        Call::Reject(json) => (format!("reject({who}, $1::json, 'it failed')"), json),
        Call::PruneAll => (format!("prune('{name}', '0')"), ""),
    };
    let sql = format!("SELECT e::text FROM commitpost.inbox_{function} e");
    match tx.query_typed(&sql, &[(&json, Type::TEXT)]).await {
        Ok(_) if matches!(call, Call::Reject(_) | Call::PruneAll) => Ok(Vec::new()),
        Ok(rows) => Ok(rows.iter().map(|row| parse(row.get(0))).collect()),
        Err(error) => match error.code() {
            Some(&SqlState::T_R_DEADLOCK_DETECTED | &SqlState::T_R_SERIALIZATION_FAILURE) => {
                Err(Error::Contention(error.into()))
            }
            _ => Err(Error::Database(error.into())),
        },
    }
}

pub fn parse(json: &str) -> Event {
    inbox::from_json(json.as_bytes())
}

fn none<T>(_: T) -> Vec<Event> {
    Vec::new()
}

/// The event `KEY:VERSION`, which follows the version before it.
pub fn event(key: &str, version: u128) -> serde_json::Value {
    serde_json::json!({
        "specversion": "1.0",
        "id": format!("{key}:{version}"),
        "source": "shop",
        "type": "T",
        "time": "2020-01-01T00:00:00Z",
        "aggregatetype": "order",
        "subject": key,
        "aggregateversion": version.to_string(),
        "previousversion": version.saturating_sub(1).to_string(),
        "data": { "n": 1 },
    })
}
