//! Events that enter the outbox at a set time. [`outbox`](crate::outbox) exports them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::{
    Error, Transaction,
    outbox::NewEvent,
    params,
    sql::{Dialect, Statements, Value},
};

const SQL: Statements = Statements(include_str!("scheduled.sql"));

/// When a scheduled event is due, by the database's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// At this time. One in the past is due at once.
    At(SystemTime),
    /// This long after the call.
    After(Duration),
}

/// Writes an event that a relay moves into the outbox when it is due. It takes its version then, so
/// it must have none. A `name` lets you [`cancel`] it: up to 255 bytes that no other scheduled
/// event has.
///
/// ```
/// use std::time::Duration;
///
/// use commitpost::outbox::{self, Due, NewEvent};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let pool = sqlx::SqlitePool::connect("sqlite::memory:").await?;
/// # sqlx::raw_sql(sqlx::AssertSqlSafe(commitpost::testing::sqlite_schema())).execute(&pool).await?;
/// let mut tx = pool.begin().await?;
/// let expired = NewEvent::new("order", "42", "PaymentExpired");
/// let due = Due::After(Duration::from_secs(1800));
/// outbox::schedule(&mut tx, expired, due, Some("expire-42")).await?;
///
/// assert!(outbox::cancel(&mut tx, "expire-42").await?);
/// # Ok(()) }
/// ```
pub async fn schedule(
    tx: &mut impl Transaction,
    event: NewEvent,
    due: Due,
    name: Option<&str>,
) -> Result<(), Error> {
    let invalid = |text: &str| Error::Invalid(text.to_owned());
    let dialect = tx.dialect();
    let [kind, key, event_type, id, version, rest @ ..] =
        event.values(dialect == Dialect::Sqlite)?;
    if version != Value::Null {
        return Err(invalid(
            "a scheduled event takes its version when it is due",
        ));
    }
    if name.is_some_and(|name| name.contains('\0')) {
        return Err(invalid("a name cannot hold a NUL"));
    }
    let (is_relative, span) = match due {
        Due::At(time) => (false, time.duration_since(UNIX_EPOCH).unwrap_or_default()),
        Due::After(wait) => (true, wait),
    };
    // MySQL's times start a second after 1970. Rounding up keeps an event from being early.
    let least = if is_relative { 0 } else { 1000 };
    let millis = i64::try_from(span.as_nanos().div_ceil(1_000_000).max(least));
    let millis = millis.ok().filter(|&millis| millis < 1 << 47);
    let millis = millis.ok_or_else(|| invalid("the time is too far away"))?;
    let mut values = Vec::from(params![is_relative, millis, name]);
    values.extend([kind, key, event_type, id].into_iter().chain(rest));
    tx.execute(&SQL.get(dialect, "schedule"), &values).await?;
    Ok(())
}

/// Deletes the scheduled event of this name. If that gives true and the transaction commits, the
/// event is never sent. False means that it is in the outbox already, or was never there.
pub async fn cancel(tx: &mut impl Transaction, name: &str) -> Result<bool, Error> {
    if name.contains('\0') {
        return Ok(false);
    }
    let sql = SQL.get(tx.dialect(), "cancel");
    Ok(tx.execute(&sql, &params![name]).await? > 0)
}
