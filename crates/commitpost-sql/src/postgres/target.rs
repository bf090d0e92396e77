//! Where a PostgreSQL server is, and how to log in to it.

use commitpost::sql::Error;
use commitpost_core::{Endpoint, Fault, describe};
use tokio::task::AbortHandle;
use tokio_postgres::{Client, Config, NoTls};

pub(crate) struct Target {
    config: Config,
}

/// A connection that closes when dropped, even in the middle of a statement.
pub(crate) struct Session {
    pub(crate) client: Client,
    task: AbortHandle,
}

impl Target {
    pub(crate) fn new(url: &Endpoint) -> Result<Self, Fault> {
        let wrong = |error| Fault::fatal(format!("the URL {url}: {}", describe(&error)));
        let config = url.expose().parse::<Config>().map_err(wrong)?;
        Ok(Self { config })
    }

    pub(crate) async fn connect(&self) -> Result<Session, Error> {
        let (client, connection) = self.config.connect(NoTls).await?;
        let task = tokio::spawn(connection).abort_handle();
        Ok(Session { client, task })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.task.abort();
    }
}
