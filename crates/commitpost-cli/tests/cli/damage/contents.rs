//! Seeds, counters and versions that are gone or behind.

use super::{init, is_refused, is_repaired, is_reported, is_whole, started};
use crate::{
    db::{Db, Server},
    support::{OUT, each},
};

/// As a test suite does.
async fn truncate(db: &Db, tables: &[&str]) {
    for table in tables.iter().map(|table| db.table(table)) {
        db.exec(&match db.server {
            Server::Postgres(_) => format!("TRUNCATE {table} RESTART IDENTITY"),
            Server::Mysql(_) => format!("TRUNCATE {table}"),
            Server::Sqlite(_) => format!("DELETE FROM {table}"),
        })
        .await;
    }
}

on!(mysql, mysql_log, postgres, postgres_log, sqlite: truncating_every_table_stops_a_relay_until_init);
async fn truncating_every_table_stops_a_relay_until_init(db: Db) {
    let project = started(&db).await;
    let mut relay = project.relay();
    relay.until_logged("delivering").await;
    let mut tables = vec![
        "migrations",
        "identity",
        "outbox",
        "aggregates",
        "outbox_readers",
    ];
    tables.extend(db.is_mysql().then_some("tickets"));
    tables.extend(["state", "parked", "relays", "leases"]);
    truncate(&db, &tables).await;
    relay.wait().await.fails_with(&["commitpost init"]);
    is_refused(&project, "migrations is missing").await;
    is_repaired(&db, &project, "identity is missing").await;
    let delivered = each(&project.events(OUT), "id");
    for event in db.committed().await {
        assert!(delivered.contains(&event.id), "{}", event.id);
    }
}

on!(mysql, postgres, sqlite: forgotten_versions_are_taken_from_the_outbox);
async fn forgotten_versions_are_taken_from_the_outbox(db: Db) {
    let project = started(&db).await;
    truncate(&db, &["aggregates"]).await;
    is_refused(&project, "aggregates is behind").await;
    is_repaired(&db, &project, "aggregates is behind").await;
    is_whole(&db, &project).await;

    truncate(&db, &["aggregates"]).await;
    db.emit("k0", "1").await;
    let said = init(&db).await.ok().stderr;
    assert!(said.contains("more than one event for 1 version"), "{said}");
}

on!(sqlite: damage_stops_a_relay_that_still_has_its_lease);
async fn damage_stops_a_relay_that_still_has_its_lease(db: Db) {
    let project = started(&db).await;
    let mut relay = project.relay();
    relay.until_logged("delivering").await;
    truncate(&db, &["aggregates"]).await;
    relay.wait().await.fails_with(&["aggregates is behind"]);
}

async fn rewind(db: &Db) {
    match db.is_mysql() {
        true => truncate(db, &["tickets"]).await,
        false => {
            db.exec("ALTER SEQUENCE commitpost.outbox_id_seq RESTART")
                .await
        }
    }
}

on!(mysql, mysql_log, postgres, postgres_log: events_with_reused_ids_are_delivered_in_order);
async fn events_with_reused_ids_are_delivered_in_order(db: Db) {
    let project = started(&db).await;
    let (mut committed, outbox) = (db.committed().await, db.table("outbox"));
    db.exec(&format!("DELETE FROM {outbox}")).await;
    db.emit_many(2, 2).await;
    rewind(&db).await;
    db.emit_many(3, 3).await;
    match db.mode {
        "poll" => is_refused(&project, "is behind").await,
        _ => is_reported(&project, "is behind").await,
    }
    is_repaired(&db, &project, "is behind").await;
    committed.extend(db.committed().await);
    commitpost_testkit::oracle::judge(&committed, &project.events(OUT)).assert_clean();

    // Only the reader remembers the ids now.
    if db.mode == "log" {
        let readers = db.table("outbox_readers");
        db.exec(&format!(
            "DELETE FROM {outbox}; UPDATE {readers} SET settled_id = 99"
        ))
        .await;
        is_reported(&project, "ids up to 99").await;
        is_repaired(&db, &project, "is behind").await;
        assert_eq!(
            db.number(&format!("SELECT min(id) FROM {outbox}")).await,
            100
        );
    }
}

on!(postgres: reused_ids_on_both_sides_of_an_older_event_are_put_in_order);
async fn reused_ids_on_both_sides_of_an_older_event_are_put_in_order(db: Db) {
    db.init().await;
    for (id, key) in [(5, "a"), (20, "b"), (1, "a"), (6, "a")] {
        let restart = format!("ALTER SEQUENCE commitpost.outbox_id_seq RESTART {id}");
        db.exec(&restart).await;
        db.emit(key, "1").await;
    }
    init(&db).await.ok();
    let versions = "SELECT aggregate_version FROM commitpost.outbox \
                    WHERE aggregate_id = 'a' ORDER BY id";
    assert_eq!(db.rows(versions).await.concat(), ["1", "2", "3"]);
}
