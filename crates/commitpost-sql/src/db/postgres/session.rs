//! A connection for ordinary statements, with the settings that ours rely on.
//!
//! A database's or role's defaults are meant for the application: its time limits would end our
//! work again and again, and its forms of dates and numbers would change our events. On a connection
//! of our own they are replaced once. Behind a pooler the server's session is the application's too,
//! so there each statement travels inside a transaction that replaces them only for itself. The
//! three are sent together, and cost one round trip.

use commitpost::sql::{self, Error, Row, Value};
use futures_util::future::join3;
use postgres_protocol::escape::escape_literal;
use tokio::{io::AsyncReadExt, task::AbortHandle};
use tokio_postgres::Client;

use crate::db::{
    net::{Meter, Negotiated, Wire},
    surplus::FirstRows,
};

/// Lifts the time limits. Notices are switched off, or our own deadline would take them for an answer.
const LIMITS: &str = include_str!("limits.sql");

/// Makes a value's text the same on every connection.
const FORMS: &str = include_str!("forms.sql");

/// As `DISCARD ALL`, but it leaves the statements that the driver has prepared for itself.
const RESET: &str = include_str!("reset.sql");

/// For a connection that reads the log or a snapshot. A policy that would hide rows is an error there.
pub(crate) const PINNED_SETTINGS: &str = concat!(
    include_str!("limits.sql"),
    include_str!("forms.sql"),
    "SET default_transaction_isolation = 'read committed'; SET TimeZone = UTC; SET row_security = off"
);

const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;";

/// The server ends a transaction whose relay has frozen, or its locks would block a takeover.
const NO_IDLING: &str = "SET LOCAL idle_in_transaction_session_timeout = '3s';";

/// Our deadline only closes the connection. With no time limit, the statement would go on, and keep
/// its locks. The server can notice that from version 14 on, but not on every system.
const END_WITH_US: &str = "SELECT set_config('client_connection_check_interval', '1s', true) \
    WHERE current_setting('client_connection_check_interval', true) IS NOT NULL;";

/// What we commit must survive a crash, whatever the server's default.
const DURABLE: &str = "SELECT set_config('synchronous_commit', 'on', true) \
    WHERE current_setting('synchronous_commit') = 'off'";

/// How a database can store text that it cannot send as UTF-8.
#[derive(Clone, Copy, Debug)]
pub(crate) enum UncheckedText {
    /// `SQL_ASCII` takes any bytes.
    Any,
    /// A code page also takes the bytes that it leaves undefined, here as a pattern's escapes.
    Undefined(&'static str),
}

impl UncheckedText {
    pub(crate) fn of(encoding: &str) -> Option<Self> {
        Some(Self::Undefined(match encoding {
            "SQL_ASCII" => return Some(Self::Any),
            "WIN1250" => r"\x81\x83\x88\x90\x98",
            "WIN1251" => r"\x98",
            "WIN1252" => r"\x81\x8d\x8f\x90\x9d",
            "WIN1254" => r"\x81\x8d\x8e\x8f\x90\x9d\x9e",
            "WIN1257" => r"\x81\x83\x88\x8a\x8c\x90\x98\x9a\x9c\x9f\xa1\xa5",
            _ => return None,
        }))
    }

    /// The SQL for a value's text in UTF-8 or, if the server cannot convert it, as it is stored.
    pub(crate) fn bytes(self, value: &str) -> String {
        let stored = format!("convert_to({value}::text, 'SQL_ASCII')");
        match self {
            Self::Any => stored,
            Self::Undefined(bytes) => format!(
                "(CASE WHEN {value}::text COLLATE \"C\" ~ E'[{}]' THEN {stored} \
                 ELSE convert_to({value}::text, 'UTF8') END)",
                bytes.replace('\\', r"\\")
            ),
        }
    }
}

/// It closes when dropped, even in the middle of a statement.
pub(crate) struct Session {
    pub(crate) client: Client,
    pub(crate) meter: Meter,
    pub(crate) unchecked_text: Option<UncheckedText>,
    task: AbortHandle,
    begin: String,
    /// Behind a pooler, what comes before a statement that is in no transaction.
    preface: Option<String>,
    /// On a connection of our own, what makes its session as new.
    reset: Option<String>,
}

impl Session {
    pub(crate) fn new(
        client: Client,
        task: AbortHandle,
        meter: Meter,
        unchecked_text: Option<UncheckedText>,
    ) -> Self {
        Self {
            client,
            meter,
            unchecked_text,
            task,
            begin: BEGIN.to_owned(),
            preface: None,
            reset: None,
        }
    }

    pub(crate) async fn set_up(&mut self, search_path: Option<&str>) -> Result<(), Error> {
        let path = |local: bool| {
            let set = |path| format!("SELECT set_config('search_path', {path}, {local});");
            search_path.map(escape_literal).map(set).unwrap_or_default()
        };
        let end_with_us = match self.client.batch_execute(END_WITH_US).await {
            Ok(()) => END_WITH_US,
            Err(_) => "",
        };
        // A transaction may run a user's handler, which keeps the database's own forms.
        if self.is_direct().await? {
            let isolation = "SET default_transaction_isolation = 'read committed';";
            let settings = [LIMITS, FORMS, isolation, &path(false)].concat();
            self.client.batch_execute(&settings).await?;
            self.reset = Some([RESET, &settings].concat());
            let names = FORMS.lines().filter_map(|line| line.split(' ').nth(1));
            let restored =
                String::from_iter(names.map(|name| format!("SET LOCAL {name} TO DEFAULT;")));
            self.begin = [BEGIN, &restored, NO_IDLING, end_with_us, DURABLE].concat();
        } else {
            let start = [BEGIN, &local(LIMITS), &path(true), NO_IDLING].concat();
            self.preface = Some(format!("{start}{}", local(FORMS)));
            self.begin = start + end_with_us + DURABLE;
        }
        Ok(())
    }

    /// Whether the server's process is the one that greeted us. A pooler greets with a number of its
    /// own. The driver gives that number away only in a request to cancel, so one is written to memory.
    async fn is_direct(&self) -> Result<bool, Error> {
        let (near, mut far) = tokio::io::duplex(1024);
        let token = self.client.cancel_token();
        token
            .cancel_query_raw(Wire::new(near, None), Negotiated)
            .await?;
        let (_length_and_code, greeted) = (far.read_u64().await, far.read_i32().await);
        let ask = "SELECT pg_catalog.pg_backend_pid()";
        let rows = sql::postgres::query(&self.client, ask, &[], usize::MAX).await?;
        Ok(greeted.is_ok_and(|process| rows == [Row(vec![Value::from(process)])]))
    }

    pub(crate) fn hang_up(&self) {
        self.task.abort();
    }

    /// False if that failed, or if the session is a pooler's.
    pub(crate) async fn reset(&self) -> bool {
        match &self.reset {
            Some(script) => self.client.batch_execute(script).await.is_ok(),
            None => false,
        }
    }

    pub(crate) async fn first_rows(
        &self,
        sql: &str,
        params: &[Value],
        first: &FirstRows,
    ) -> Result<(), Error> {
        sql::postgres::each_row(&self.client, sql, params, |row| first.offer(row)).await
    }

    /// The script that starts a transaction.
    pub(crate) fn begin(&self) -> &str {
        &self.begin
    }

    /// Runs one statement under our settings. It must be sent when it is first polled.
    pub(crate) async fn run<T>(
        &self,
        in_transaction: bool,
        statement: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let Some(preface) = self.preface.as_ref().filter(|_| !in_transaction) else {
            return statement.await;
        };
        // After a failure, `COMMIT` rolls back.
        let [begin, commit] =
            [preface.as_str(), "COMMIT"].map(|sql| self.client.batch_execute(sql));
        let (begun, result, committed) = join3(begin, statement, commit).await;
        begun?;
        let result = result?;
        Ok(committed.map(|()| result)?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.hang_up();
    }
}

/// The same settings, for the open transaction only.
fn local(settings: &str) -> String {
    settings
        .replace("SET ", "SET LOCAL ")
        .replace(", false)", ", true)")
}
