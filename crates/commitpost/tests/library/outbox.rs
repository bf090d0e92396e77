//! Enqueueing with each driver.

use commitpost::{
    Error, Event, Transaction, Uuid, Version, blocking,
    outbox::{self, NewEvent},
    testing,
};
use commitpost_testkit::{PgBouncer, Postgres};
use serde_json::value::RawValue;
use sqlx::{Connection, MySqlConnection, PgConnection, SqliteConnection};

use crate::consumer::Database;

const KEY: &str = "é'\"\n$1?";
const JSON: &str = r#"{"z": 9007199254740993,  "a": "\u0000"}"#;

fn order(key: &str) -> NewEvent {
    NewEvent::new("order", key, "Changed")
}

fn varied() -> Vec<NewEvent> {
    let json = RawValue::from_string(JSON.into()).unwrap();
    vec![
        order(KEY)
            .json(&json)
            .unwrap()
            .header("traceparent", "00-1"),
        order(KEY)
            .bytes("application/protobuf", *b"\0\xff\\")
            .version(17)
            .schema_version(2),
        NewEvent::new("order", KEY, "Deleted")
            .tombstone()
            .id(Uuid::max()),
    ]
}

fn assert_varied(events: &[Event]) {
    let [json, bytes, delete] = events else {
        panic!("{events:?}");
    };
    let versions: Vec<_> = events
        .iter()
        .map(|e| (e.previous.unwrap().0, e.version.unwrap().0))
        .collect();
    assert_eq!(versions, [(0, 1), (1, 17), (17, 18)]);
    assert_eq!(
        (json.subject.as_deref(), &json.data[..]),
        (Some(KEY), JSON.as_bytes())
    );
    assert_eq!(json.extension("traceparent"), Some("00-1"));
    assert!(json.time.is_some() && !json.tombstone);
    assert_eq!(
        (&bytes.data[..], bytes.schema_version),
        (&b"\0\xff\\"[..], Some(2))
    );
    assert_eq!(bytes.content_type.as_deref(), Some("application/protobuf"));
    assert!(delete.tombstone && delete.data.is_empty());
    assert_eq!(delete.id, Uuid::max().to_string());
}

/// Ends with an error, so the caller's transaction must roll back.
async fn exercise(tx: &mut impl Transaction) {
    assert_eq!(testing::enqueued(tx).await.unwrap(), []);
    for event in varied() {
        outbox::enqueue(tx, event).await.unwrap();
    }
    assert_varied(&testing::enqueued(tx).await.unwrap());
    assert!(testing::assert_enqueued(tx, KEY, "Deleted").await.tombstone);

    let many = (0..1200).map(|n| order(["y", "x"][n % 2]).json(&(n / 2 + 1)).unwrap());
    outbox::enqueue_all(tx, many.collect::<Vec<_>>())
        .await
        .unwrap();
    let events = testing::enqueued(tx).await.unwrap();
    assert_eq!(events.len(), 1203);
    for event in &events[3..] {
        assert_eq!(
            event.version,
            Some(Version(serde_json::from_slice(&event.data).unwrap()))
        );
    }
    let conflict = outbox::enqueue(tx, order(KEY).version(18)).await;
    assert!(
        matches!(conflict, Err(Error::VersionConflict)),
        "{conflict:?}"
    );
}

#[tokio::test]
async fn postgres_drivers_enqueue_in_the_callers_transaction_behind_a_pool() {
    let database = Database::postgres().await;
    let Database::Postgres(server) = &*database else {
        unreachable!();
    };
    let pool = PgBouncer::new(server, 2).await;
    let url = pool.url();
    let work = async move {
        let mut client = Postgres::connect(&url).await.unwrap();
        exercise(&mut client.transaction().await.unwrap()).await;
        let mut tx = client.transaction().await.unwrap();
        let invalid = outbox::enqueue(&mut tx, order(&"k".repeat(1025))).await;
        assert!(matches!(invalid, Err(Error::Invalid(_))), "{invalid:?}");

        let options: sqlx::postgres::PgConnectOptions = url.parse().unwrap();
        let options = options.extra_float_digits(None);
        let mut connection = PgConnection::connect_with(&options).await.unwrap();
        exercise(&mut connection.begin().await.unwrap()).await;
    };
    tokio::spawn(work).await.unwrap();
}

#[tokio::test]
async fn sqlx_enqueues_in_the_callers_mysql_transaction() {
    let database = Database::mysql().await;
    let mut connection = MySqlConnection::connect(&database.url()).await.unwrap();
    let mut tx = connection.begin().await.unwrap();
    exercise(&mut tx).await;
    let invalid = outbox::enqueue(&mut tx, order(&"k".repeat(1025))).await;
    assert!(matches!(invalid, Err(Error::Invalid(_))), "{invalid:?}");
}

#[tokio::test]
async fn sqlite_drivers_enqueue_in_the_callers_transaction() {
    let database = Database::sqlite();
    let mut connection = SqliteConnection::connect(&database.url()).await.unwrap();
    let mut tx = connection.begin().await.unwrap();
    exercise(&mut tx).await;
    tx.rollback().await.unwrap();

    let mut connection = database.rusqlite();
    let tx = connection.transaction().unwrap();
    blocking::enqueue_all(&tx, varied()).unwrap();
    assert_varied(&blocking::enqueued(&tx).unwrap());
    let conflict = blocking::enqueue(&tx, order(KEY).version(2));
    assert!(
        matches!(conflict, Err(Error::VersionConflict)),
        "{conflict:?}"
    );
    for key in ["k".repeat(1025), "\0".to_owned()] {
        let invalid = blocking::enqueue(&tx, order(&key));
        assert!(matches!(invalid, Err(Error::Invalid(_))), "{invalid:?}");
    }
}

#[tokio::test]
async fn batches_in_opposite_orders_do_not_deadlock() {
    let database = Database::postgres().await;
    let write = async |keys: Vec<u32>| {
        let mut client = database.client().await;
        for _ in 0..10 {
            let mut tx = client.transaction().await.unwrap();
            let events = keys.iter().map(|key| order(&key.to_string()));
            outbox::enqueue_all(&mut tx, events).await.unwrap();
            tx.commit().await.unwrap();
        }
    };
    tokio::join!(write((0..200).collect()), write((0..200).rev().collect()));
    let versions = database
        .texts("SELECT DISTINCT version FROM commitpost.aggregates")
        .await;
    assert_eq!(versions, ["20"]);
}

#[test]
fn missing_tables_name_the_command() {
    let mut connection = rusqlite::Connection::open_in_memory().unwrap();
    let error = blocking::enqueue(&connection.transaction().unwrap(), order("1")).unwrap_err();
    assert!(error.to_string().contains("commitpost init"), "{error}");
}

#[test]
#[should_panic = r#"expected one Placed for "1" and found 0. The outbox has [("1", "Changed")]"#]
fn a_failed_assertion_lists_the_outbox() {
    let mut connection = rusqlite::Connection::open_in_memory().unwrap();
    connection.execute_batch(&testing::sqlite_schema()).unwrap();
    let tx = connection.transaction().unwrap();
    blocking::enqueue(&tx, order("1")).unwrap();
    blocking::assert_enqueued(&tx, "1", "Placed");
}
