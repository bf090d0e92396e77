//! A connection for ordinary statements, with the settings that ours rely on.

use commitpost::sql::{Error, ErrorKind, Value, mysql::positional};
use futures_util::FutureExt;
use tokio::sync::Mutex;

use super::{
    Target,
    client::{Client, QueryResult},
};
use crate::db::{
    CallKind, Calls, Reply,
    net::Meter,
    savepoint::{RELEASE, SAVEPOINT, unreleased},
    surplus::FirstRows,
};

/// `READ COMMITTED` locks no gaps, so a relay never stalls the application's inserts. Waits for a
/// lock end before our own deadline does. Limits that are meant for the application are lifted.
const SETTINGS: &str = "SET sql_big_selects = 1, wait_timeout = 28800, net_read_timeout = 60, \
        net_write_timeout = 60 /*!50708 , max_execution_time = 0 */ \
        /*M! , max_statement_time = 0, idle_transaction_timeout = 0, \
        idle_readonly_transaction_timeout = 0, idle_write_transaction_timeout = 0 */; \
    SET NAMES utf8mb4; \
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; \
    SET autocommit = 1, time_zone = '+00:00', sql_safe_updates = 0, foreign_key_checks = 1, \
        sql_select_limit = 18446744073709551615, completion_type = 0, \
        unique_checks = 1, sql_auto_is_null = 0, sql_quote_show_create = 1, \
        group_concat_max_len = 1073741824, \
        sql_mode = 'STRICT_ALL_TABLES,ERROR_FOR_DIVISION_BY_ZERO,NO_ENGINE_SUBSTITUTION', \
        innodb_lock_wait_timeout = 20, lock_wait_timeout = 20 \
        /*M! , in_predicate_conversion_threshold = 0 */; \
    SELECT @@max_allowed_packet";

/// A deadlock rolls the transaction back and lets later statements run, so they must not commit by
/// themselves. And the server hangs up on a relay that has frozen, or its locks would block a takeover.
pub(crate) const BEGIN: &str =
    "SET autocommit = 0, wait_timeout = 3, net_read_timeout = 3, net_write_timeout = 3";
pub(crate) const ENDED: &str =
    "SET autocommit = 1, wait_timeout = 28800, net_read_timeout = 60, net_write_timeout = 60";

pub(crate) struct Session {
    client: Box<Mutex<Option<Client>>>,
    pub(crate) meter: Meter,
}

impl Target {
    pub(crate) async fn connect(&self) -> Result<Session, Error> {
        let client = self.client().await?;
        Ok(Session {
            meter: client.meter.clone(),
            client: Box::new(Mutex::new(Some(client))),
        })
    }

    /// For a result that is read only as fast as a sink takes it.
    pub(crate) async fn patient_client(&self) -> Result<Client, Error> {
        let work = async {
            let mut client = self.client().await?;
            let patience = "SET net_write_timeout = 31536000, wait_timeout = 31536000";
            client.script(patience).await.map(|_| client)
        };
        let silent = |_| Error::new(ErrorKind::Unavailable, "no answer while connecting");
        let limit = std::time::Duration::from_secs(10);
        tokio::time::timeout(limit, work).await.map_err(silent)?
    }

    pub(crate) async fn client(&self) -> Result<Client, Error> {
        let mut client = self.open().await?;
        for row in client.script(SETTINGS).await? {
            client.longest = row.text(0)?.parse().unwrap_or(usize::MAX);
        }
        Ok(client)
    }
}

impl Session {
    /// A server says nothing unasked, except that it is hanging up.
    pub(crate) fn is_open(&self) -> bool {
        let quiet = |client: &mut Client| client.incoming.next().now_or_never().is_none();
        self.client
            .try_lock()
            .is_ok_and(|mut slot| slot.as_mut().is_some_and(quiet))
    }

    /// If `work` is cancelled the connection closes with it, since an answer may be half read.
    async fn with<T, F>(&self, work: impl FnOnce(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = (Result<T, Error>, Client)>,
    {
        let mut slot = self.client.lock().await;
        let abandoned = || Error::new(ErrorKind::Unavailable, "an earlier statement was abandoned");
        let (result, client) = work(slot.take().ok_or_else(abandoned)?).await;
        *slot = Some(client);
        result
    }

    pub(crate) async fn reset(&self) -> Result<(), Error> {
        let work = |mut client: Client| async { (client.reset().await, client) };
        self.with(work).await?;
        self.script(SETTINGS).await.map(drop)
    }

    pub(crate) async fn first_rows(
        &self,
        sql: &str,
        params: &[Value],
        first: &FirstRows,
    ) -> Result<(), Error> {
        let work = |mut client: Client| async move {
            let read = async {
                let mut rows = client.stream(sql, params).await?;
                while let Some(row) = rows.next(&mut client).await? {
                    first.offer(row);
                }
                Ok::<_, Error>(())
            };
            let result = read.await;
            (result, client)
        };
        self.with(work).await
    }

    pub(crate) async fn script(&self, sql: &str) -> Result<QueryResult, Error> {
        if sql.is_empty() {
            return Ok(QueryResult::default());
        }
        let work = |mut client: Client| async { (client.script(sql).await, client) };
        Ok((self.with(work).await?, 0))
    }

    pub(crate) async fn run(
        &self,
        sql: &str,
        params: &[Value],
        max_bytes: usize,
    ) -> Result<QueryResult, Error> {
        let calls = &[(CallKind::Query, sql, params)];
        let work = |mut client: Client| async { (client.run(calls, max_bytes).await, client) };
        let answer = self.with(work).await?.pop();
        answer.expect("each call has an answer")
    }

    /// Has the server check a statement with this many parameters, without running it.
    pub(crate) async fn check(&self, sql: &str, params: usize) -> Result<(), Error> {
        let (sql, _) = positional(sql, &vec![Value::Null; params]);
        let work = |mut client: Client| async { (client.prepare(sql).await, client) };
        self.with(work).await.map(drop)
    }

    pub(crate) async fn call_each(&self, calls: &Calls) -> Result<Vec<Reply>, Error> {
        let mut all = Vec::with_capacity(calls.list.len());
        for call in &calls.list {
            all.push((call.kind, &*call.sql, &call.params[..]));
        }
        let work = |mut client: Client| async { (client.run(&all, usize::MAX).await, client) };
        let answers = self.with(work).await?.into_iter();
        Ok(answers.map(|answer| Ok(answer?.0)).collect())
    }

    /// A procedure can end its caller's transaction. The savepoint shows whether one has.
    pub(crate) async fn call_all(&self, calls: &Calls) -> Result<QueryResult, Error> {
        self.script(SAVEPOINT).await?;
        let replies = self.call_each(calls).await?;
        match replies.into_iter().find_map(Result::err) {
            None => self.script(RELEASE).await.map_err(unreleased),
            Some(failure) => Err(self.explain(failure).await),
        }
    }

    /// An event is to blame for a failure only if all that went before it can still be undone.
    pub(crate) async fn explain(&self, failure: Error) -> Error {
        if failure.kind != ErrorKind::Data {
            return failure;
        }
        match self.script(RELEASE).await.map_err(unreleased) {
            Ok(_) => failure,
            Err(ended) => Error::new(ended.kind, format!("{ended}. It also failed: {failure}")),
        }
    }
}
