//! A server's address and a session with it, whichever kind of database it is.

use std::{path::PathBuf, time::Duration};

use commitpost::sql::{Error, ErrorKind};
use tokio::time::timeout;

use super::{mysql, net::Meter, postgres, sqlite};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) enum Address {
    Mysql(Box<mysql::Target>),
    Postgres(Box<postgres::Target>),
    Sqlite(PathBuf),
}

pub(crate) enum Backend {
    Mysql(mysql::Session),
    Postgres(Box<postgres::Session>),
    Sqlite(sqlite::Session),
}

impl Address {
    /// Only SQLite can `create` a database.
    pub(crate) async fn open(&self, create: bool) -> Result<Backend, Error> {
        let open = async {
            match self {
                Self::Mysql(target) => target.connect().await.map(Backend::Mysql),
                Self::Postgres(target) => {
                    target.connect().await.map(Box::new).map(Backend::Postgres)
                }
                Self::Sqlite(path) => sqlite::Session::open(path, create)
                    .await
                    .map(Backend::Sqlite),
            }
        };
        let silent = |_| Error::new(ErrorKind::Unavailable, "no answer while connecting");
        // The future of a login is large. Inline, it would be part of that of every caller.
        let opened = timeout(CONNECT_DEADLINE, Box::pin(open)).await;
        opened.map_err(silent)?
    }
}

impl Backend {
    /// Whether it is open, and not still running a statement that was given to the driver directly.
    pub(crate) fn is_ready(&self) -> bool {
        match self {
            Self::Mysql(session) => session.is_open(),
            Self::Postgres(session) => {
                !session.client.is_closed() && !session.meter.is_unanswered()
            }
            Self::Sqlite(_) => true,
        }
    }

    pub(crate) fn meter(&self) -> Meter {
        match self {
            Self::Mysql(session) => session.meter.clone(),
            Self::Postgres(session) => session.meter.clone(),
            Self::Sqlite(_) => Meter::default(),
        }
    }

    /// Rids the session of the settings, locks and temporary tables that a user's code left in it.
    /// False if it has to be closed instead.
    pub(crate) async fn reset(&self) -> bool {
        let reset = async {
            match self {
                Self::Mysql(session) => session.reset().await.is_ok(),
                Self::Postgres(session) => session.reset().await,
                Self::Sqlite(_) => false,
            }
        };
        timeout(CONNECT_DEADLINE, Box::pin(reset)).await == Ok(true)
    }
}
