//! Writes events in the transaction that changes your data.
//!
//! An event is delivered if and only if its transaction commits. Writing one locks its aggregate
//! until then, which is what puts one aggregate's events in order.
//!
//! ```
//! use commitpost::outbox::{self, NewEvent};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let pool = sqlx::SqlitePool::connect("sqlite::memory:").await?;
//! # sqlx::raw_sql(sqlx::AssertSqlSafe(commitpost::testing::sqlite_schema())).execute(&pool).await?;
//! # sqlx::raw_sql("CREATE TABLE orders (id, amount)").execute(&pool).await?;
//! let mut tx = pool.begin().await?;
//! sqlx::query("INSERT INTO orders VALUES (42, 1200)").execute(&mut *tx).await?;
//! let placed = NewEvent::new("order", "42", "OrderPlaced")
//!     .json(&serde_json::json!({ "amount": 1200 }))?
//!     .version(1);
//! outbox::enqueue(&mut tx, placed.clone()).await?;
//! tx.commit().await?;
//!
//! // A second writer who also read version 0 loses.
//! let late = outbox::enqueue(&mut pool.begin().await?, placed).await;
//! assert!(matches!(late, Err(commitpost::Error::VersionConflict)));
//! # Ok(()) }
//! ```

use std::collections::BTreeMap;

use serde::Serialize;
use uuid::Uuid;

pub use crate::scheduled::{Due, cancel, schedule};
use crate::{
    Error, Transaction, params,
    sql::{Dialect, Value},
};

/// Each with its PostgreSQL type, since some drivers bind text as text and nothing else.
const COLUMNS: [(&str, &str); 11] = [
    ("aggregate_type", "text"),
    ("aggregate_id", "text"),
    ("event_type", "text"),
    ("event_id", "uuid"),
    ("aggregate_version", "bigint"),
    ("schema_version", "integer"),
    ("tombstone", "integer::boolean"),
    ("headers", "json"),
    ("payload", "json"),
    ("payload_bytes", "bytea"),
    ("content_type", "text"),
];

/// One statement's limits, which keep it far below any server's.
const STATEMENT_ROWS: usize = 500;
const STATEMENT_BYTES: usize = 4 << 20;

/// An event that is yet to be written.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewEvent {
    aggregate: (String, String),
    event_type: String,
    id: Option<Uuid>,
    version: Option<i64>,
    schema_version: Option<u32>,
    tombstone: bool,
    headers: BTreeMap<String, String>,
    payload: Payload,
}

#[derive(Clone, Debug)]
enum Payload {
    None,
    Json(String),
    Bytes(String, Vec<u8>),
}

impl NewEvent {
    /// An event with no payload. The two types take 1 to 255 bytes, and the id up to 1024.
    pub fn new(
        aggregate_type: impl Into<String>,
        aggregate_id: impl Into<String>,
        event_type: impl Into<String>,
    ) -> Self {
        Self {
            aggregate: (aggregate_type.into(), aggregate_id.into()),
            event_type: event_type.into(),
            id: None,
            version: None,
            schema_version: None,
            tombstone: false,
            headers: BTreeMap::new(),
            payload: Payload::None,
        }
    }

    /// Sets a JSON payload. For JSON that is text already, pass a `serde_json::value::RawValue`.
    pub fn json(mut self, payload: &(impl Serialize + ?Sized)) -> Result<Self, Error> {
        let invalid = |error| Error::Invalid(format!("the payload cannot be JSON: {error}"));
        self.payload = Payload::Json(serde_json::to_string(payload).map_err(invalid)?);
        Ok(self)
    }

    /// Sets a payload of any other kind, such as `application/protobuf`.
    pub fn bytes(mut self, content_type: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        self.payload = Payload::Bytes(content_type.into(), payload.into());
        self
    }

    /// Sets the event's id, which must be unique. Otherwise it is random.
    pub fn id(mut self, id: Uuid) -> Self {
        self.id = Some(id);
        self
    }

    /// Sets the aggregate's version after this event. Unless that is above the aggregate's last,
    /// writing fails with [`Error::VersionConflict`]. Otherwise the event takes the next version.
    pub fn version(mut self, version: i64) -> Self {
        self.version = Some(version);
        self
    }

    /// Sets the version of the payload's contract.
    pub fn schema_version(mut self, version: u32) -> Self {
        self.schema_version = Some(version);
        self
    }

    /// Adds a header, such as `traceparent`.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// Marks the event as its aggregate's deletion.
    pub fn tombstone(mut self) -> Self {
        self.tombstone = true;
        self
    }

    /// In the order of [`COLUMNS`]. Unless it `needs_id`, a missing id is left to the database.
    pub(crate) fn values(self, needs_id: bool) -> Result<[Value; COLUMNS.len()], Error> {
        let (kind, key) = self.aggregate;
        if [&kind, &key, &self.event_type]
            .iter()
            .any(|text| text.contains('\0'))
        {
            let text = "an aggregate type, aggregate id or event type cannot hold a NUL";
            return Err(Error::Invalid(text.to_owned()));
        }
        let id = self.id.or_else(|| needs_id.then(Uuid::new_v4));
        let headers = Some(&self.headers).filter(|headers| !headers.is_empty());
        let (json, content_type, bytes) = match self.payload {
            Payload::None => (None, None, None),
            Payload::Json(json) => (Some(json), None, None),
            Payload::Bytes(content_type, bytes) => (None, Some(content_type), Some(bytes)),
        };
        Ok(params![
            kind,
            key,
            self.event_type,
            id.map(|id| id.to_string()),
            self.version,
            self.schema_version,
            self.tombstone,
            headers.map(|headers| serde_json::json!(headers).to_string()),
            json,
            bytes,
            content_type,
        ])
    }
}

/// Writes one event.
pub async fn enqueue(tx: &mut impl Transaction, event: NewEvent) -> Result<(), Error> {
    enqueue_all(tx, [event]).await
}

/// Writes many events in few statements. One aggregate's events keep their order. Aggregates are
/// locked in sorted order, so two transactions that each make one such call cannot deadlock on them.
pub async fn enqueue_all(
    tx: &mut impl Transaction,
    events: impl IntoIterator<Item = NewEvent>,
) -> Result<(), Error> {
    let mut events = Vec::from_iter(events);
    events.sort_by(|a, b| a.aggregate.cmp(&b.aggregate));
    let mut events = events.into_iter();
    while events.len() > 0 {
        let (mut values, mut rows, mut bytes) = (Vec::new(), 0, 0);
        while rows < STATEMENT_ROWS
            && bytes < STATEMENT_BYTES
            && let Some(event) = events.next()
        {
            // PostgreSQL's trigger has a shorter path for an id that it draws itself.
            let row = event.values(tx.dialect() != Dialect::Postgres)?;
            (rows, bytes) = (rows + 1, bytes + row.iter().map(Value::len).sum::<usize>());
            values.extend(row);
        }
        tx.execute(&insert(tx.dialect(), rows), &values).await?;
    }
    Ok(())
}

fn insert(dialect: Dialect, rows: usize) -> String {
    let tuple = |row: usize| {
        let params = COLUMNS.iter().zip(row * COLUMNS.len() + 1..);
        let params = params.map(|((_, kind), number)| match dialect == Dialect::Postgres {
            true => format!("${number}::{kind}"),
            false => dialect.param(number),
        });
        format!("({})", Vec::from_iter(params).join(", "))
    };
    format!(
        "INSERT INTO {} ({}) VALUES {}",
        dialect.render("commitpost.outbox"),
        COLUMNS.map(|(name, _)| name).join(", "),
        Vec::from_iter((0..rows).map(tuple)).join(", ")
    )
}
