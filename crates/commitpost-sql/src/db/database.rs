//! A database that a URL names, and its idle connections.

use std::{
    fmt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use commitpost::sql::{Dialect, Error, ErrorKind, Statements, Value};
use commitpost_core::{Endpoint, Fault};

use super::{
    connection::{Backend, Conn, IdleConnections},
    mysql, policies, postgres, sqlite,
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

/// Making one does no I/O. Clones share their connections.
#[derive(Clone)]
pub struct Database(Arc<Pool>);

struct Pool {
    url: Endpoint,
    place: Address,
    idle: IdleConnections,
    /// Once a login has worked, a refused one is an outage and no longer a mistake in the config.
    reached: AtomicBool,
}

enum Address {
    Mysql(Box<mysql::Target>),
    Postgres(Box<postgres::Target>),
    Sqlite(PathBuf),
}

impl Database {
    /// The dialect of the database that a URL names, if it names one.
    pub fn dialect_of(url: &Endpoint) -> Option<Dialect> {
        match url.scheme() {
            "mysql" | "mariadb" => Some(Dialect::Mysql),
            "postgres" | "postgresql" => Some(Dialect::Postgres),
            "sqlite" => Some(Dialect::Sqlite),
            _ => None,
        }
    }

    pub fn new(url: &Endpoint) -> Result<Self, Fault> {
        let place = match Self::dialect_of(url) {
            Some(Dialect::Mysql) => Address::Mysql(Box::new(mysql::Target::new(url)?)),
            Some(Dialect::Postgres) => Address::Postgres(Box::new(postgres::Target::new(url)?)),
            Some(Dialect::Sqlite) => Address::Sqlite(sqlite::path(url)?),
            None => {
                return Err(Fault::fatal(format!(
                    "{url} is not a database. Use a postgres://, mysql:// or sqlite:// URL"
                )));
            }
        };
        Ok(Self(Arc::new(Pool {
            url: url.clone(),
            place,
            idle: IdleConnections::default(),
            reached: AtomicBool::new(false),
        })))
    }

    pub fn dialect(&self) -> Dialect {
        match self.0.place {
            Address::Mysql(_) => Dialect::Mysql,
            Address::Postgres(_) => Dialect::Postgres,
            Address::Sqlite(_) => Dialect::Sqlite,
        }
    }

    /// Whether both are clones of one value.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// An idle connection, or a new one. It comes back when dropped, unless it is in a transaction
    /// or in the middle of a statement.
    pub async fn connect(&self) -> Result<Conn, Error> {
        self.connect_or_create(false).await
    }

    /// Runs `work` on a connection, and turns its error into a fault.
    pub async fn with<T, F>(&self, work: impl FnOnce(Conn) -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let conn = self.connect().await.map_err(|error| self.fault(error))?;
        work(conn).await.map_err(|error| self.fault(error))
    }

    /// Runs one named statement, and gives the number of rows that it changed.
    pub(crate) async fn run(
        &self,
        file: Statements,
        name: &str,
        params: &[Value],
    ) -> Result<u64, Fault> {
        self.with(|mut conn| async move { conn.run(file, name, params).await })
            .await
    }

    /// The number that a named query yields.
    pub(crate) async fn int(
        &self,
        file: Statements,
        name: &str,
        params: &[Value],
    ) -> Result<i64, Fault> {
        self.with(|mut conn| async move { conn.row(file, name, params).await?.int(0) })
            .await
    }

    /// What an error means for a pipeline, with the remedy.
    pub fn fault(&self, error: Error) -> Fault {
        let text = format!("{self}: {error}");
        match (error.kind, self.dialect()) {
            (ErrorKind::Unavailable, Dialect::Mysql | Dialect::Postgres)
                if is_read_only(&error) =>
            {
                Fault::Outage(format!(
                    "{text}. The database is read-only for this user, and a relay must write to it. \
                 Point the URL at the primary, or allow writes there"
                ))
            }
            (ErrorKind::Unavailable | ErrorKind::Contention, _) => Fault::Outage(text),
            (ErrorKind::Login, _) if self.0.reached.load(Ordering::Relaxed) => Fault::Outage(text),
            (ErrorKind::Login, Dialect::Sqlite) => Fault::Fatal(format!(
                "{text}. Check the path, or create the database with `commitpost init {self}`"
            )),
            (ErrorKind::Login, Dialect::Mysql | Dialect::Postgres) => Fault::Fatal(format!(
                "{text}. Check the user, password and database name in the URL"
            )),
            (ErrorKind::Missing, _) if error.message.contains("commitpost") => Fault::Fatal(
                format!("{text}. Run `commitpost init URL` on this database"),
            ),
            (ErrorKind::Denied, Dialect::Mysql) => Fault::Fatal(format!(
                "{text}. GRANT it to the URL's user. A relay needs: GRANT SELECT, INSERT, UPDATE, \
                 DELETE ON that_database.* TO that_user; and in log mode: GRANT REPLICATION SLAVE, \
                 REPLICATION CLIENT ON *.* TO that_user"
            )),
            (ErrorKind::Denied, Dialect::Postgres) => Fault::Fatal(format!(
                "{text}. As the owner, GRANT it to the URL's user. A relay needs: \
                 GRANT USAGE ON SCHEMA commitpost TO that_user; GRANT SELECT, INSERT, UPDATE, \
                 DELETE ON ALL TABLES IN SCHEMA commitpost TO that_user"
            )),
            (ErrorKind::Denied, Dialect::Sqlite) => Fault::Fatal(format!(
                "{text}. Give this user write access to the file and its folder"
            )),
            (ErrorKind::Missing | ErrorKind::Statement | ErrorKind::Data, _) => Fault::Fatal(text),
        }
    }

    /// Closes the idle connections, which may have died with one that has just failed.
    pub fn forget_idle(&self) {
        self.0.idle.lock().clear();
    }

    pub(crate) async fn connect_or_create(&self, create: bool) -> Result<Conn, Error> {
        let idle = std::iter::from_fn(|| self.0.idle.lock().pop()).find(Backend::is_open);
        if let Some(backend) = idle {
            return Ok(Conn::new(self.0.idle.clone(), backend));
        }
        // The future of a login is large. Inline, it would be part of that of every caller.
        Box::pin(self.open(create)).await
    }

    async fn open(&self, create: bool) -> Result<Conn, Error> {
        let open = async {
            match &self.0.place {
                Address::Mysql(target) => target.connect().await.map(Backend::Mysql),
                Address::Postgres(target) => {
                    target.connect().await.map(Box::new).map(Backend::Postgres)
                }
                Address::Sqlite(path) => sqlite::Session::open(path, create)
                    .await
                    .map(Backend::Sqlite),
            }
        };
        let silent = |_| Error::new(ErrorKind::Unavailable, "no answer while connecting");
        let backend = tokio::time::timeout(CONNECT_DEADLINE, open)
            .await
            .map_err(silent)??;
        self.0.reached.store(true, Ordering::Relaxed);
        let mut conn = Conn::new(self.0.idle.clone(), backend);
        if let Err(refusal) = policies::check_bookkeeping(&mut conn).await {
            drop(conn);
            // Otherwise the next caller would get this connection, unchecked.
            self.forget_idle();
            return Err(refusal);
        }
        Ok(conn)
    }

    pub(crate) fn mysql(&self) -> Option<&mysql::Target> {
        match &self.0.place {
            Address::Mysql(target) => Some(target),
            Address::Postgres(_) | Address::Sqlite(_) => None,
        }
    }

    pub(crate) fn postgres(&self) -> Option<&postgres::Target> {
        match &self.0.place {
            Address::Postgres(target) => Some(target),
            Address::Mysql(_) | Address::Sqlite(_) => None,
        }
    }
}

/// Whether PostgreSQL or MySQL refused a write because it takes none.
fn is_read_only(error: &Error) -> bool {
    matches!(
        error.code.as_deref(),
        Some("25006" | "1036" | "1290" | "1792" | "1836")
    )
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.url.fmt(f)
    }
}
