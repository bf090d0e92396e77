//! Scheduling and cancelling with each driver.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use commitpost::{
    Error, Event, Transaction, blocking,
    outbox::{self, Due, NewEvent},
    testing,
};
use commitpost_testkit::Postgres;
use sqlx::{Connection, MySqlConnection, PgConnection, SqliteConnection};

use crate::consumer::Database;

const HOUR: Duration = Duration::from_secs(3600);
const AT: Duration = Duration::from_millis(2_100_000_000_123);
const NAME: &str = "é'\"$1?";

fn expired() -> NewEvent {
    NewEvent::new("order", "42", "Expired")
}

fn due_time(event: &Event) -> SystemTime {
    UNIX_EPOCH + event.time.unwrap().as_duration().unsigned_abs()
}

/// Ends with an error, so the caller's transaction must roll back.
async fn exercise(tx: &mut impl Transaction) {
    let bytes = expired().bytes("application/protobuf", *b"\0\xff");
    let json = expired().json(&[1]).unwrap().header("traceparent", "00-1");
    let before = SystemTime::now();
    for (event, due, name) in [
        (bytes.schema_version(2), Due::At(UNIX_EPOCH + AT), None),
        (json, Due::After(HOUR), Some(NAME)),
        (expired().tombstone(), Due::At(UNIX_EPOCH), None),
    ] {
        outbox::schedule(tx, event, due, name).await.unwrap();
    }
    let rows = testing::scheduled(tx).await.unwrap();
    let [(None, past), (Some(name), json), (None, bytes)] = &rows[..] else {
        panic!("{rows:?}");
    };
    assert!(past.tombstone && past.version.is_none());
    assert_eq!((&**name, &*json.data), (NAME, &b"[1]"[..]));
    assert_eq!(json.extension("traceparent"), Some("00-1"));
    let due = due_time(json) - HOUR + Duration::from_millis(2);
    assert!(before < due && due < before + HOUR / 4, "{json:?}");
    assert_eq!(due_time(bytes), UNIX_EPOCH + AT);
    assert_eq!(
        (&*bytes.data, bytes.schema_version),
        (&b"\0\xff"[..], Some(2))
    );
    assert_eq!(testing::enqueued(tx).await.unwrap(), []);

    assert!(outbox::cancel(tx, NAME).await.unwrap());
    assert!(!outbox::cancel(tx, NAME).await.unwrap());
    assert_eq!(testing::scheduled(tx).await.unwrap().len(), 2);
    for (event, due) in [
        (expired().version(1), HOUR),
        (expired(), Duration::MAX),
        (NewEvent::new("", "42", "Expired"), HOUR),
    ] {
        let refusal = outbox::schedule(tx, event, Due::After(due), None).await;
        assert!(matches!(refusal, Err(Error::Invalid(_))), "{refusal:?}");
    }
}

#[tokio::test]
async fn postgres_drivers_schedule_and_cancel() {
    let database = Database::postgres().await;
    let mut client = Postgres::connect(&database.url()).await.unwrap();
    exercise(&mut client.transaction().await.unwrap()).await;
    let mut connection = PgConnection::connect(&database.url()).await.unwrap();
    exercise(&mut connection.begin().await.unwrap()).await;
}

#[tokio::test]
async fn sqlx_schedules_on_mysql_in_any_time_zone() {
    let database = Database::mysql().await;
    let mut connection = MySqlConnection::connect(&database.url()).await.unwrap();
    let zone = sqlx::raw_sql("SET time_zone = '+05:30'");
    zone.execute(&mut connection).await.unwrap();
    exercise(&mut connection.begin().await.unwrap()).await;
}

#[tokio::test]
async fn sqlite_drivers_schedule_and_cancel() {
    let database = Database::sqlite();
    let mut connection = SqliteConnection::connect(&database.url()).await.unwrap();
    let mut tx = connection.begin().await.unwrap();
    exercise(&mut tx).await;
    tx.rollback().await.unwrap();

    let mut connection = database.rusqlite();
    let tx = connection.transaction().unwrap();
    blocking::schedule(&tx, expired(), Due::After(HOUR), Some(NAME)).unwrap();
    assert_eq!(blocking::scheduled(&tx).unwrap().len(), 1);
    assert!(blocking::cancel(&tx, NAME).unwrap());
    assert_eq!(blocking::scheduled(&tx).unwrap(), []);
}
