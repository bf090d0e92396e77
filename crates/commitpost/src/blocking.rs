//! The same calls for rusqlite, with no async runtime.
//!
//! Begin with [`TransactionBehavior::Immediate`](rusqlite::TransactionBehavior): SQLite fails a
//! transaction that reads and then finds another writer ahead of it.
//!
//! ```
//! use commitpost::{blocking, inbox::{Inbox, Policy}, outbox::NewEvent};
//!
//! let mut db = rusqlite::Connection::open_in_memory()?;
//! db.execute_batch(&commitpost::testing::sqlite_schema())?;
//! let tx = db.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
//! blocking::enqueue(&tx, NewEvent::new("order", "42", "OrderPlaced"))?;
//! let event = blocking::assert_enqueued(&tx, "42", "OrderPlaced");
//!
//! let inbox = Inbox::new("billing", Policy::Dedupe);
//! assert_eq!(blocking::accept(&inbox, &tx, &event)?.len(), 1);
//! assert_eq!(blocking::accept(&inbox, &tx, &event)?.len(), 0);
//! tx.commit()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::time::Duration;

use futures_util::FutureExt;
use rusqlite::Transaction;

use crate::{
    Error, Event,
    inbox::Inbox,
    outbox::{self, Due, NewEvent},
    sql::{self, Dialect, Executor, Row, Value},
    testing,
};

/// See [`outbox::enqueue`].
pub fn enqueue(tx: &Transaction<'_>, event: NewEvent) -> Result<(), Error> {
    now(outbox::enqueue(&mut OpenConnection(tx), event))
}

/// See [`outbox::enqueue_all`].
pub fn enqueue_all(
    tx: &Transaction<'_>,
    events: impl IntoIterator<Item = NewEvent>,
) -> Result<(), Error> {
    now(outbox::enqueue_all(&mut OpenConnection(tx), events))
}

/// See [`outbox::schedule`].
pub fn schedule(
    tx: &Transaction<'_>,
    event: NewEvent,
    due: Due,
    name: Option<&str>,
) -> Result<(), Error> {
    now(outbox::schedule(&mut OpenConnection(tx), event, due, name))
}

/// See [`outbox::cancel`].
pub fn cancel(tx: &Transaction<'_>, name: &str) -> Result<bool, Error> {
    now(outbox::cancel(&mut OpenConnection(tx), name))
}

/// See [`Inbox::accept`].
pub fn accept(inbox: &Inbox, tx: &Transaction<'_>, event: &Event) -> Result<Vec<Event>, Error> {
    now(inbox.accept(&mut OpenConnection(tx), event))
}

/// See [`Inbox::ready`].
pub fn ready(inbox: &Inbox, tx: &Transaction<'_>) -> Result<Vec<Event>, Error> {
    now(inbox.ready(&mut OpenConnection(tx)))
}

/// See [`Inbox::reject`].
pub fn reject(
    inbox: &Inbox,
    tx: &Transaction<'_>,
    event: &Event,
    cause: &str,
) -> Result<(), Error> {
    now(inbox.reject(&mut OpenConnection(tx), event, cause))
}

/// See [`Inbox::prune`].
pub fn prune(inbox: &Inbox, tx: &Transaction<'_>, horizon: Duration) -> Result<u64, Error> {
    now(inbox.prune(&mut OpenConnection(tx), horizon))
}

/// See [`testing::enqueued`].
pub fn enqueued(tx: &Transaction<'_>) -> Result<Vec<Event>, Error> {
    now(testing::enqueued(&mut OpenConnection(tx)))
}

/// See [`testing::scheduled`].
pub fn scheduled(tx: &Transaction<'_>) -> Result<Vec<(Option<String>, Event)>, Error> {
    now(testing::scheduled(&mut OpenConnection(tx)))
}

/// See [`testing::assert_enqueued`].
pub fn assert_enqueued(tx: &Transaction<'_>, aggregate_id: &str, event_type: &str) -> Event {
    now(testing::assert_enqueued(
        &mut OpenConnection(tx),
        aggregate_id,
        event_type,
    ))
}

fn now<T>(call: impl Future<Output = T>) -> T {
    call.now_or_never().expect("rusqlite never yields")
}

struct OpenConnection<'a>(&'a rusqlite::Connection);

impl crate::Transaction for OpenConnection<'_> {}

impl Executor for OpenConnection<'_> {
    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    async fn query(&mut self, sql: &str, params: &[Value]) -> Result<Vec<Row>, sql::Error> {
        sql::sqlite::query(self.0, sql, params, usize::MAX)
    }

    async fn execute(&mut self, sql: &str, params: &[Value]) -> Result<u64, sql::Error> {
        sql::sqlite::execute(self.0, sql, params)
    }
}
