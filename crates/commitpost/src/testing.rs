//! For an application's tests: what did this code enqueue?
//!
//! ```
//! use commitpost::{outbox::{self, NewEvent}, testing};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = sqlx::SqlitePool::connect("sqlite::memory:").await?;
//! sqlx::raw_sql(sqlx::AssertSqlSafe(testing::sqlite_schema())).execute(&pool).await?;
//!
//! let mut tx = pool.begin().await?;
//! outbox::enqueue(&mut tx, NewEvent::new("order", "42", "OrderPlaced").json(&[1, 2])?).await?;
//!
//! let event = testing::assert_enqueued(&mut tx, "42", "OrderPlaced").await;
//! assert_eq!(event.data, b"[1,2]");
//! # Ok(()) }
//! ```

use commitpost_formats::cloudevents;

use crate::{
    Error, Event, Transaction, Version, schema,
    sql::{self, Dialect, Row, Statements},
};

const SQL: Statements = Statements(include_str!("testing.sql"));

/// The statements that `commitpost init` runs on a new MySQL or MariaDB database.
pub fn mysql_schema() -> String {
    schema::script(Dialect::Mysql)
}

/// The statements that `commitpost init` runs on a new PostgreSQL database.
pub fn postgres_schema() -> String {
    schema::script(Dialect::Postgres)
}

/// The statements that `commitpost init` runs on a new SQLite database.
pub fn sqlite_schema() -> String {
    schema::script(Dialect::Sqlite)
}

/// Every event in the outbox that this transaction can see, its own included, oldest first. They
/// are as a consumer would get them, so they can go straight into an inbox.
pub async fn enqueued(tx: &mut impl Transaction) -> Result<Vec<Event>, Error> {
    let rows = tx.query(&SQL.get(tx.dialect(), "enqueued"), &[]).await?;
    Ok(rows.iter().map(event).collect::<Result<_, _>>()?)
}

/// Every scheduled event that this transaction can see, with its name, in the order in which they
/// are due. An event's `time` is when it is due, and it has no version yet.
pub async fn scheduled(tx: &mut impl Transaction) -> Result<Vec<(Option<String>, Event)>, Error> {
    let rows = tx.query(&SQL.get(tx.dialect(), "scheduled"), &[]).await?;
    let named =
        |row: &Row| Ok::<_, sql::Error>((row.opt_text(14)?.map(str::to_owned), event(row)?));
    Ok(rows.iter().map(named).collect::<Result<_, _>>()?)
}

/// The one event of this type for this aggregate.
///
/// # Panics
/// Unless there is exactly one. The message lists what is there.
pub async fn assert_enqueued(
    tx: &mut impl Transaction,
    aggregate_id: &str,
    event_type: &str,
) -> Event {
    let all = enqueued(tx).await;
    let all = all.unwrap_or_else(|error| panic!("could not read the outbox: {error}"));
    let name = |event: &Event| {
        (
            event.subject.clone().unwrap_or_default(),
            event.event_type.clone(),
        )
    };
    let wanted = (aggregate_id.to_owned(), event_type.to_owned());
    match Vec::from_iter(all.iter().filter(|event| name(event) == wanted))[..] {
        [event] => event.clone(),
        ref found => panic!(
            "expected one {event_type} for {aggregate_id:?} and found {}. The outbox has {:?}",
            found.len(),
            Vec::from_iter(all.iter().map(name))
        ),
    }
}

fn event(row: &Row) -> Result<Event, sql::Error> {
    let version = |column| Ok::<_, sql::Error>(row.int(column)?.try_into().ok().map(Version));
    let mut event = Event::new(row.text(0)?, row.text(1)?, row.text(2)?);
    event.aggregate_type = Some(row.text(3)?.to_owned());
    event.subject = Some(row.text(4)?.to_owned());
    (event.version, event.previous) = (version(5)?, version(6)?);
    event.time = row.text(7)?.parse().ok();
    event.schema_version = row.opt_int(8)?.and_then(|number| number.try_into().ok());
    event.tombstone = row.int(9)? != 0;
    event.extensions = cloudevents::extensions_from_headers(row.opt_text(10)?.unwrap_or("null"));
    let payloads = [(12, cloudevents::JSON), (13, "application/octet-stream")];
    for (column, usual_type) in payloads {
        if let Ok(data) = row.bytes(column) {
            event.data = data.to_vec();
            event.content_type = Some(row.opt_text(11)?.unwrap_or(usual_type).to_owned());
        }
    }
    Ok(event)
}
