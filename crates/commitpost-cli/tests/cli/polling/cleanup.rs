//! What keeps the server from cleaning up after polling.

use commitpost_testkit::{Mysql, Postgres, eventually};
use serde_json::Value;

use super::mail;
use crate::{
    db::{Db, Server, Session},
    support::{Project, url},
};

fn watching(address: &str) -> Project {
    Project::to_file(&(url(address) + "table = 'mail'"))
}

/// The cause in `status`, which must pass.
async fn cause(project: &Project) -> Option<String> {
    let status = project
        .run(&["status", "--check", "--json"])
        .await
        .ok()
        .stdout;
    assert!(!status.contains("hunter2"), "{status}");
    let status: Value = serde_json::from_str(&status).unwrap();
    let cause = status["pipelines"][0]["source"]["slowed_by"].as_str();
    cause.map(str::to_owned)
}

async fn until_named(project: &Project, words: &str) {
    eventually(&format!("status names {words:?}"), async || {
        cause(project)
            .await
            .is_some_and(|text| text.contains(words))
    })
    .await;
    let doctor = project.run(&["doctor"]).await.ok().stdout;
    let warns = |line: &str| line.contains("warn  polling is slowed") && line.contains(words);
    assert!(
        doctor.lines().any(warns) && !doctor.contains("hunter2"),
        "{doctor}"
    );
}

/// Leaves 12,000 dead rows, and gives a project that looks as a user with no special right.
async fn churned(db: &mut Db) -> Project {
    db.exec(
        "CREATE ROLE relay LOGIN PASSWORD 'pw'; GRANT USAGE ON SCHEMA commitpost TO relay; \
         GRANT ALL ON ALL TABLES IN SCHEMA commitpost, public TO relay; \
         INSERT INTO mail SELECT generate_series(1, 12000), 'k', '1', false; \
         UPDATE mail SET published = true",
    )
    .await;
    watching(&db.pg().url_as("relay", "pw"))
}

async fn postgres(settings: &[&str]) -> Db {
    let server = Postgres::with(&[settings, &["autovacuum = off"]].concat()).await;
    let db = Db::polled(Server::Postgres(server));
    db.init().await;
    mail(&db, 0).await;
    db
}

#[tokio::test]
async fn an_open_or_prepared_transaction_is_named_to_any_user() {
    let mut db = postgres(&["max_prepared_transactions = 1"]).await;
    let (old, project) = (db.session().await, watching(&db.url()));
    let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_backend_pid(), 'hunter2'";
    let remedy = format!("pg_terminate_backend({})", old.rows(begin).await[0][0]);
    let restricted = churned(&mut db).await;
    until_named(&restricted, &remedy).await;
    until_named(&project, &remedy).await;

    old.exec("SELECT pg_current_xact_id(); PREPARE TRANSACTION 'it''s'")
        .await;
    until_named(&restricted, "ROLLBACK PREPARED 'it''s'").await;
    old.exec("ROLLBACK PREPARED 'it''s'").await;
    assert_eq!(cause(&restricted).await, None);
}

#[tokio::test]
async fn a_standby_and_the_slot_that_it_leaves_are_named() {
    let mut db = postgres(&[]).await;
    db.exec("SELECT pg_create_physical_replication_slot('copy')")
        .await;
    let settings = [
        "hot_standby_feedback = on",
        "wal_receiver_status_interval = 1",
        "primary_slot_name = 'copy'",
    ];
    let mut standby = db.pg().standby(&settings).await;
    let old = Session::open(&standby.url()).await.unwrap();
    old.exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        .await;
    let restricted = churned(&mut db).await;
    until_named(&restricted, "the standby of the replication slot copy").await;
    standby.crash();
    until_named(&restricted, "pg_drop_replication_slot('copy')").await;
}

#[tokio::test]
async fn a_transaction_that_holds_back_purge_is_named_to_a_user_who_may_see_it() {
    let mut db = Db::mysql().await;
    db.init().await;
    mail(&db, 0).await;
    db.exec(
        "INSERT INTO mail VALUES (1, 'k', '0', true); \
         CREATE USER relay@'127.0.0.1' IDENTIFIED BY 'pw'; GRANT ALL ON app.* TO relay@'127.0.0.1'",
    )
    .await;
    let (project, restricted) = (
        watching(&db.url()),
        watching(&db.my().url_as("relay", "pw")),
    );
    let old = db.session().await;
    let id = &old
        .rows("BEGIN; SELECT connection_id(), 'hunter2' FROM mail")
        .await[0][0];
    let churn = "UPDATE mail SET payload = payload + 1;";
    db.exec(&churn.repeat(200)).await;
    until_named(&project, &format!("KILL {id} ")).await;

    assert_eq!(cause(&restricted).await, None);
    let doctor = restricted.run(&["doctor"]).await.ok().stdout;
    assert!(doctor.contains("GRANT PROCESS"), "{doctor}");
    if Mysql::is_mariadb() {
        db.exec(&churn.repeat(10_000)).await;
        until_named(&restricted, "wait for purge").await;
    }
    old.exec("COMMIT").await;
    eventually("it is no longer named", async || {
        cause(&project).await.is_none()
    })
    .await;
}
