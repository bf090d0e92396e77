//! Writers whose commits come late, out of order or not at all.

use commitpost_testkit::{Postgres, oracle::judge};

use crate::{
    db::{Db, Server},
    support::{OUT, Project, each},
};

/// Starts a transaction that the server counts as a writer.
fn begin_writing(db: &Db) -> &'static str {
    match db.is_mysql() {
        true => "BEGIN; INSERT INTO commitpost_inbox_horizons VALUES ('idle', 0)",
        false => "BEGIN; SELECT pg_current_xact_id()",
    }
}

on!(mysql, mysql_log, postgres, postgres_log: late_commit_is_not_skipped);
async fn late_commit_is_not_skipped(db: Db) {
    db.init().await;
    let project = Project::to_file(&db.source());
    let _relay = project.relay();
    db.emit("first", "{}").await;
    project.until_events(OUT, 1).await;

    let slow = db.session().await;
    let insert = db.insert("slow", "{}");
    slow.exec(&format!("BEGIN; {insert}")).await;
    db.emit("quick", "{}").await;
    project.until_events(OUT, 2).await;
    slow.exec("COMMIT").await;
    let events = project.until_events(OUT, 3).await;
    assert_eq!(each(&events, "subject"), ["first", "quick", "slow"]);
}

on!(mysql, mysql_log, postgres, postgres_log: an_old_open_transaction_holds_nothing_back);
async fn an_old_open_transaction_holds_nothing_back(db: Db) {
    db.init().await;
    let project = Project::to_file(&db.source());
    project.drain().await;
    let idle = db.session().await;
    idle.exec(begin_writing(&db)).await;
    let undone = db.insert("a", r#""rolled back""#);
    db.exec(&format!("BEGIN; {undone} ROLLBACK")).await;
    db.emit("a", r#""committed""#).await;
    project.drain().await;
    assert_eq!(each(&project.events(OUT), "data"), ["committed"]);
}

on!(mysql, mysql_log, postgres, postgres_log: an_older_transaction_with_a_later_version_comes_later);
async fn an_older_transaction_with_a_later_version_comes_later(db: Db) {
    db.init().await;
    let older = db.session().await;
    older.exec(begin_writing(&db)).await;
    db.emit("a", "1").await;
    older.exec(&(db.insert("a", "2") + "COMMIT")).await;
    let project = Project::to_file(&db.source());
    project.drain().await;
    assert_eq!(each(&project.events(OUT), "data"), ["1", "2"]);
}

#[tokio::test]
async fn an_asynchronous_commit_is_made_durable_before_it_is_delivered() {
    // Left alone, such a commit would stay in memory until the crash.
    let postgres = Postgres::with(&["wal_writer_delay = 10s", "autovacuum = off"]).await;
    let mut db = Db::polled(Server::Postgres(postgres));
    db.init().await;
    let hasty = "ALTER SYSTEM SET synchronous_commit = off";
    db.exec(hasty).await;
    db.pg().restart().await;

    let project = Project::to_file(&db.source());
    let mut relay = project.relay();
    for count in 1..=3 {
        db.emit("a", "{}").await;
        project.until_events(OUT, count).await;
    }
    relay.kill();
    db.crash_and_recover().await;
    db.emit("a", "{}").await;
    project.drain().await;
    judge(&db.committed().await, &project.events(OUT)).assert_clean();
}
