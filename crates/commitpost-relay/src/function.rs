//! A Rust function as the handler of a database sink.

use std::{fmt, panic::AssertUnwindSafe, pin::Pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use commitpost::sql::{self, Dialect, ErrorKind, Executor, Row, Value};
use commitpost_core::{Event, describe};
use commitpost_sql::{
    Conn,
    sink::inbox::{Effect, check_statement},
};
use futures_util::FutureExt;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What a handler or a sink returns: `Box::pin(async move { .. })`.
pub type Handling<'a> = Pin<Box<dyn Future<Output = Result<(), BoxError>> + Send + 'a>>;

/// The transaction that holds the inbox's record of the event. Only the relay can commit it.
///
/// Once a statement has failed the event has failed, whatever the handler goes on to return. The
/// `commitpost` crate takes this as a transaction too, so a handler can enqueue further events.
pub struct Transaction<'a> {
    conn: &'a mut Conn,
    failure: &'a mut Option<sql::Error>,
}

impl Transaction<'_> {
    /// Runs one statement, with the database's own placeholders, and returns how many rows it
    /// changed. PostgreSQL reads text and numbers as it would literals in their place.
    pub async fn execute(&mut self, sql: &str, params: &[Value]) -> Result<u64, commitpost::Error> {
        Executor::execute(self, sql, params).await.map_err(public)
    }

    /// Runs one query. Cast a result that is not text, an integer or bytes to text.
    pub async fn query(
        &mut self,
        sql: &str,
        params: &[Value],
    ) -> Result<Vec<Vec<Value>>, commitpost::Error> {
        let rows = Executor::query(self, sql, params).await.map_err(public)?;
        Ok(rows.into_iter().map(|Row(values)| values).collect())
    }

    /// SQLite may have rolled back by itself, and would commit a further statement on its own.
    fn check(&mut self, sql: &str) -> Result<(), sql::Error> {
        if self.failure.is_none()
            && let Err(refusal) = check_statement(self.conn.dialect(), sql)
        {
            let text = format!("the handler is refused: {refusal}");
            self.note(&sql::Error::new(ErrorKind::Statement, text));
        }
        let again = |error: &sql::Error| Err(sql::Error::new(error.kind, error));
        self.failure.as_ref().map_or(Ok(()), again)
    }

    fn note(&mut self, error: &sql::Error) {
        let mut copy = sql::Error::new(error.kind, error);
        copy.code.clone_from(&error.code);
        *self.failure = Some(copy);
    }
}

fn public(error: sql::Error) -> commitpost::Error {
    commitpost::Error::Database(error.cause.unwrap_or_else(|| error.message.into()))
}

impl commitpost::Transaction for Transaction<'_> {}

#[doc(hidden)]
impl Executor for Transaction<'_> {
    fn dialect(&self) -> Dialect {
        self.conn.dialect()
    }

    async fn query(&mut self, sql: &str, params: &[Value]) -> Result<Vec<Row>, sql::Error> {
        self.check(sql)?;
        let result = self.conn.query(sql, params).await;
        result.inspect_err(|error| self.note(error))
    }

    async fn execute(&mut self, sql: &str, params: &[Value]) -> Result<u64, sql::Error> {
        self.check(sql)?;
        let result = self.conn.execute(sql, params).await;
        result.inspect_err(|error| self.note(error))
    }
}

/// The error for a handler or a sink to return when the event is not at fault, such as when a service that it
/// needs is down. The event is then tried again for ever, and never becomes a dead letter.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unavailable {}

pub(crate) fn panic_text(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied())
        .unwrap_or_default()
}

pub(crate) type Handler = dyn for<'a> Fn(Transaction<'a>, &'a Event) -> Handling<'a> + Send + Sync;

pub(crate) struct Function {
    pub handler: Arc<Handler>,
    /// The sink's `timeout`.
    pub patience: Duration,
}

#[async_trait]
impl Effect for Function {
    async fn apply(&self, conn: &mut Conn, events: &[Arc<Event>]) -> Result<(), sql::Error> {
        conn.allow_idle(self.patience).await?;
        conn.mark_transaction().await?;
        for event in events {
            let mut failed = None;
            let failure = &mut failed;
            let call = async { (self.handler)(Transaction { conn, failure }, event).await };
            let call = tokio::time::timeout(self.patience, AssertUnwindSafe(call).catch_unwind());
            let verdict = match call.await {
                Ok(Ok(Ok(()))) => None,
                Ok(Ok(Err(error))) if error.is::<Unavailable>() => {
                    Some((ErrorKind::Unavailable, error.to_string()))
                }
                Ok(Ok(Err(error))) => Some((ErrorKind::Data, describe(&*error))),
                Ok(Err(panic)) => {
                    let text = format!("the handler panicked: {}", panic_text(&*panic));
                    Some((ErrorKind::Data, text))
                }
                Err(_) => {
                    let text =
                        format!("the handler took over {:?}. Raise `timeout`", self.patience);
                    Some((ErrorKind::Unavailable, text))
                }
            };
            let verdict = verdict.map(|(kind, text)| sql::Error::new(kind, text));
            if let Some(failure) = failed.or(verdict) {
                return Err(conn.explain(failure).await);
            }
        }
        // A MySQL procedure can roll back, and a handler can abandon a statement that then fails
        // unseen.
        conn.confirm_transaction().await
    }
}
