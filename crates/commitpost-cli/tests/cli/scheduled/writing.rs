//! What the table takes and refuses.

use super::{after, schedule};
use crate::db::{Db, Server, quote};

on!(mysql, postgres, sqlite: what_the_outbox_would_refuse_is_refused_at_once);
async fn what_the_outbox_would_refuse_is_refused_at_once(db: Db) {
    db.init().await;
    db.emit("a", "1").await;
    let (table, session) = (db.table("scheduled"), db.session().await);
    let (due, taken) = (after(&db, 60), quote(&db.committed().await[0].id));
    session.exec(&schedule(&db, &due, "good", "a")).await;
    let (insert, bytes, never) = match db.server {
        Server::Mysql(_) => ("INSERT IGNORE", "x'00'", "'0000-00-00'"),
        Server::Postgres(_) => ("INSERT", "'\\x00'", "'infinity'"),
        Server::Sqlite(_) => ("INSERT OR IGNORE", "x'00'", "'now'"),
    };
    let long = quote(&"x".repeat(1025));
    for (column, value) in [
        ("due_at", "NULL"),
        ("due_at", "'soon'"),
        ("due_at", never),
        ("name", &long),
        ("aggregate_type", "''"),
        ("aggregate_id", "NULL"),
        ("aggregate_id", &long),
        ("event_type", &long),
        ("payload", "'{a: 1}'"),
        ("payload_bytes", bytes),
        ("headers", "'[]'"),
        ("schema_version", "-1"),
        ("event_id", &taken),
    ] {
        let mut row = vec![
            ("due_at", &*due),
            ("aggregate_type", "'order'"),
            ("aggregate_id", "'a'"),
            ("event_type", "'T'"),
            ("payload", "'1'"),
        ];
        row.retain(|(other, _)| *other != column);
        row.push((column, value));
        let (columns, values): (Vec<_>, Vec<_>) = row.into_iter().unzip();
        let (columns, values) = (columns.join(", "), values.join(", "));
        for sql in [
            format!("{insert} INTO {table} ({columns}) VALUES ({values})"),
            format!("UPDATE {table} SET {column} = {value}"),
        ] {
            assert!(session.attempt(&sql).await.is_err(), "{sql}");
        }
    }
    let twin = session.attempt(&schedule(&db, &due, "good", "b")).await;
    assert!(twin.is_err());
    let postpone = format!("UPDATE {table} SET due_at = {}", after(&db, 90));
    session.exec(&postpone).await;
    assert_eq!(db.number(&format!("SELECT count(*) FROM {table}")).await, 1);
}

#[tokio::test]
async fn sqlite_reads_each_usual_form_of_time_and_no_other() {
    let db = Db::sqlite().await;
    db.init().await;
    let session = db.session().await;
    session.exec("PRAGMA trusted_schema = OFF").await;
    for form in [
        "'2030-01-31 09:30:00'",
        "'2030-01-31 09:30'",
        "'2030-01-31T09:30:00.000000Z'",
        "'2030-01-31T10:30:00+01:00'",
        "'2030-01-31 04:30:00-05:00'",
        "1896082200",
        "'1896082200'",
        "1896082200.0",
        "1896082200000",
        "julianday('2030-01-31 09:30')",
    ] {
        session.exec(&schedule(&db, form, "n", "a")).await;
        let read = "DELETE FROM commitpost_scheduled RETURNING due_ms";
        assert_eq!(session.rows(read).await, [["1896082200000"]], "{form}");
    }
    for form in [
        "'31/01/2030'",
        "'2030-02-31'",
        "'09:30'",
        "'2030-01-31 09:30 CET'",
        "'+30 minutes'",
        "''",
        "1800",
        "20300131",
        "20300131093000",
        "1896082200000000",
        "datetime('now', '30 minuets')",
    ] {
        let refusal = session.attempt(&schedule(&db, form, "n", "a")).await;
        assert!(refusal.unwrap_err().contains("due_at must be"), "{form}");
    }
}
