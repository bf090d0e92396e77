//! One connection to any database, on which no statement can hang for ever.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use commitpost::sql::{self, Dialect, Error, ErrorKind, Executor, Row, Statements, Value};

use super::{
    Calls, mysql, postgres,
    savepoint::{RELEASE, SAVEPOINT, unreleased},
    sqlite, within,
};

const DEADLINE: Duration = Duration::from_secs(30);

pub(crate) enum Backend {
    Mysql(mysql::Session),
    Postgres(Box<postgres::Session>),
    Sqlite(sqlite::Session),
}

impl Backend {
    pub(crate) fn is_open(&self) -> bool {
        match self {
            Self::Mysql(session) => session.is_open(),
            Self::Postgres(session) => !session.client.is_closed(),
            Self::Sqlite(_) => true,
        }
    }
}

/// The connections to one database that nobody is using.
#[derive(Clone, Default)]
pub(crate) struct IdleConnections(Arc<Mutex<Vec<Backend>>>);

impl IdleConnections {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Vec<Backend>> {
        self.0.lock().expect("no holder panics")
    }
}

enum SqlRequest<'a> {
    Query(&'a [Value], usize),
    Execute(&'a [Value]),
    Script,
    Calls(Calls),
}

/// Dropping it in a transaction closes it, which rolls the transaction back.
pub struct Conn {
    /// How long one statement may take.
    pub deadline: Duration,
    idle: IdleConnections,
    backend: Option<Backend>,
    in_transaction: bool,
    reusable: bool,
}

impl Conn {
    pub(crate) fn new(idle: IdleConnections, backend: Backend) -> Self {
        Self {
            deadline: DEADLINE,
            idle,
            backend: Some(backend),
            in_transaction: false,
            reusable: true,
        }
    }

    /// Starts a transaction that will write. It must not wait on anything but this connection.
    pub async fn begin(&mut self) -> Result<(), Error> {
        self.in_transaction = true;
        let begin = match self.backend() {
            Backend::Mysql(_) => mysql::BEGIN,
            Backend::Postgres(session) => session.begin(),
            Backend::Sqlite(_) => "BEGIN IMMEDIATE",
        };
        let begin = begin.to_owned();
        self.script(&begin).await
    }

    fn backend(&self) -> &Backend {
        self.backend.as_ref().expect("taken only on drop")
    }

    /// Set if this is a PostgreSQL database that cannot send all the text that it stores.
    pub(crate) fn unchecked_text(&self) -> Option<postgres::UncheckedText> {
        match self.backend() {
            Backend::Postgres(session) => session.unchecked_text,
            Backend::Mysql(_) | Backend::Sqlite(_) => None,
        }
    }

    /// Lets the open transaction wait this long between statements, for an application's code.
    pub async fn allow_idle(&mut self, limit: Duration) -> Result<(), Error> {
        if self.dialect() == Dialect::Sqlite {
            return Ok(());
        }
        let millis = limit.as_millis().min(i32::MAX as u128);
        if self.dialect() == Dialect::Mysql {
            let seconds = millis.div_ceil(1000).max(3);
            return self.script(&format!("SET wait_timeout = {seconds}")).await;
        }
        let set = format!("SET LOCAL idle_in_transaction_session_timeout = {millis}");
        self.script(&set).await
    }

    pub async fn commit(&mut self) -> Result<(), Error> {
        self.end("COMMIT").await
    }

    pub async fn rollback(&mut self) -> Result<(), Error> {
        self.end("ROLLBACK").await
    }

    async fn end(&mut self, how: &str) -> Result<(), Error> {
        match self.dialect() {
            Dialect::Mysql => self.script(&format!("{how}; {}", mysql::ENDED)).await?,
            Dialect::Postgres | Dialect::Sqlite => self.script(how).await?,
        }
        self.in_transaction = false;
        Ok(())
    }

    /// Runs statements that have no parameters and whose results do not matter.
    pub async fn script(&mut self, sql: &str) -> Result<(), Error> {
        self.send(sql, SqlRequest::Script).await.map(drop)
    }

    /// On MySQL, the rows of statements that cannot be prepared, as text.
    pub(crate) async fn script_rows(&mut self, sql: &str) -> Result<Vec<Row>, Error> {
        Ok(self.send(sql, SqlRequest::Script).await?.0)
    }

    /// Runs many statements in order without waiting for each, in the open transaction.
    pub async fn call_all(&mut self, calls: Calls) -> Result<(), Error> {
        self.send("", SqlRequest::Calls(calls)).await.map(drop)
    }

    /// Comes before statements of a user's, which may end the open transaction.
    pub async fn mark_transaction(&mut self) -> Result<(), Error> {
        self.script(SAVEPOINT).await
    }

    /// Fails if the transaction has ended or failed since its mark. A `COMMIT` would not say so.
    pub async fn confirm_transaction(&mut self) -> Result<(), Error> {
        self.script(RELEASE).await.map_err(unreleased)
    }

    /// What to report for an effect that failed since the mark. On MySQL it may have committed first.
    pub async fn explain(&mut self, failure: Error) -> Error {
        match self.mysql() {
            Some(session) => session.explain(failure).await,
            None => failure,
        }
    }

    /// The driver's own connection, if this is PostgreSQL.
    pub fn postgres(&self) -> Option<&tokio_postgres::Client> {
        match self.backend.as_ref()? {
            Backend::Postgres(session) => Some(&session.client),
            Backend::Mysql(_) | Backend::Sqlite(_) => None,
        }
    }

    pub(crate) fn mysql(&self) -> Option<&mysql::Session> {
        match self.backend.as_ref()? {
            Backend::Mysql(session) => Some(session),
            Backend::Postgres(_) | Backend::Sqlite(_) => None,
        }
    }

    /// The first rows of a result, up to and including the one that reaches `max_bytes`.
    pub async fn query_bounded(
        &mut self,
        sql: &str,
        params: &[Value],
        max_bytes: usize,
    ) -> Result<Vec<Row>, Error> {
        Ok(self
            .send(sql, SqlRequest::Query(params, max_bytes))
            .await?
            .0)
    }

    /// The rows of a named statement.
    pub async fn rows(
        &mut self,
        file: Statements,
        name: &str,
        params: &[Value],
    ) -> Result<Vec<Row>, Error> {
        self.query(&file.get(self.dialect(), name), params).await
    }

    /// The row of a named statement that always yields one.
    pub async fn row(
        &mut self,
        file: Statements,
        name: &str,
        params: &[Value],
    ) -> Result<Row, Error> {
        let none = || {
            Error::new(
                ErrorKind::Statement,
                format!("the query `{name}` found no row"),
            )
        };
        self.rows(file, name, params).await?.pop().ok_or_else(none)
    }

    /// The number of rows that a named statement changes.
    pub async fn run(
        &mut self,
        file: Statements,
        name: &str,
        params: &[Value],
    ) -> Result<u64, Error> {
        self.execute(&file.get(self.dialect(), name), params).await
    }

    async fn send(&mut self, sql: &str, request: SqlRequest<'_>) -> Result<(Vec<Row>, u64), Error> {
        let work = async {
            match self.backend.as_ref().expect("taken only on drop") {
                Backend::Mysql(session) => match request {
                    SqlRequest::Query(params, max) => session.run(sql, params, max).await,
                    SqlRequest::Execute(params) => session.run(sql, params, 0).await,
                    SqlRequest::Calls(calls) => session.call_all(&calls).await,
                    SqlRequest::Script => session.script(sql).await,
                },
                Backend::Postgres(session) => Ok(match request {
                    SqlRequest::Query(params, max) => {
                        let query = sql::postgres::query(&session.client, sql, params, max);
                        (session.run(self.in_transaction, query).await?, 0)
                    }
                    SqlRequest::Execute(params) => {
                        let execute = sql::postgres::execute(&session.client, sql, params);
                        (Vec::new(), session.run(self.in_transaction, execute).await?)
                    }
                    SqlRequest::Calls(calls) => {
                        (Vec::new(), calls.on_postgres(&session.client).await?)
                    }
                    SqlRequest::Script => session
                        .client
                        .batch_execute(sql)
                        .await
                        .map(|()| (Vec::new(), 0))?,
                }),
                Backend::Sqlite(session) => {
                    let sql = sql.to_owned();
                    match request {
                        SqlRequest::Query(params, max) => {
                            let params = params.to_vec();
                            session
                                .call(move |c| Ok((sql::sqlite::query(c, &sql, &params, max)?, 0)))
                                .await
                        }
                        SqlRequest::Execute(params) => {
                            let params = params.to_vec();
                            session
                                .call(move |c| {
                                    Ok((Vec::new(), sql::sqlite::execute(c, &sql, &params)?))
                                })
                                .await
                        }
                        SqlRequest::Calls(calls) => {
                            session
                                .call(move |c| Ok((Vec::new(), calls.on_sqlite(c)?)))
                                .await
                        }
                        SqlRequest::Script => {
                            session
                                .call(move |c| {
                                    Ok(c.execute_batch(&sql).map(|()| (Vec::new(), 0))?)
                                })
                                .await
                        }
                    }
                }
            }
        };
        // Stays false if this future is dropped half-way.
        let was_reusable = std::mem::replace(&mut self.reusable, false);
        let result = within(self.deadline, Box::pin(work)).await;
        match &result {
            Err(error) if error.kind == ErrorKind::Unavailable => self.idle.lock().clear(),
            _ => self.reusable = was_reusable,
        }
        result
    }
}

impl Executor for Conn {
    fn dialect(&self) -> Dialect {
        match self.backend() {
            Backend::Mysql(_) => Dialect::Mysql,
            Backend::Postgres(_) => Dialect::Postgres,
            Backend::Sqlite(_) => Dialect::Sqlite,
        }
    }

    async fn query(&mut self, sql: &str, params: &[Value]) -> Result<Vec<Row>, Error> {
        self.query_bounded(sql, params, usize::MAX).await
    }

    async fn execute(&mut self, sql: &str, params: &[Value]) -> Result<u64, Error> {
        Ok(self.send(sql, SqlRequest::Execute(params)).await?.1)
    }
}

impl Drop for Conn {
    fn drop(&mut self) {
        if self.reusable && !self.in_transaction {
            self.idle.lock().extend(self.backend.take());
        }
    }
}
