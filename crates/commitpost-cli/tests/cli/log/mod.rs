//! What is particular to `mode = "log"` on PostgreSQL. The other modules' tests run in it too.

mod failover;
mod guard;
mod handoff;
mod login;
mod publications;
mod slots;
mod stream;
mod tables;

use std::fs;

use commitpost_testkit::{Postgres, Process, eventually, oracle::judge};
use serde_json::Value;

use crate::{
    db::{Db, Server},
    support::{OUT, Project},
};

const DROP_SLOT: &str = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots";

const DEBEZIUM_TABLE: &str = "CREATE TABLE outboxevent (id uuid PRIMARY KEY, \
    aggregatetype varchar(255), aggregateid varchar(255), type varchar(255), payload jsonb);";

/// A server with these settings and commitpost's tables.
async fn server(settings: &[&str]) -> Db {
    let db = logged(Postgres::with(settings).await);
    db.init().await;
    db
}

fn logged(postgres: Postgres) -> Db {
    let (server, mode) = (Server::Postgres(postgres), "log");
    Db { server, mode }
}

/// Another cluster, filled from a dump of this one.
pub async fn restored(old: &mut Db) -> Db {
    let dump = Process::run(old.pg().tool("pg_dump").arg(old.url()))
        .await
        .ok();

    // The test kit's clusters are copies of one, and so share a system id.
    let mut new = Postgres::new().await;
    new.stop().await;
    let settings = fs::read(new.data_dir().join("postgresql.conf")).unwrap();
    fs::remove_dir_all(new.data_dir()).unwrap();
    let mut initdb = new.tool("initdb");
    initdb.args(["--no-sync", "-Upostgres", "-EUTF8", "--locale=C"]);
    Process::run(initdb.arg(new.data_dir())).await.ok();
    new.put_file("postgresql.conf", settings);
    new.put_file("dump.sql", dump.stdout);
    new.start().await;
    let mut restore = new.tool("psql");
    restore.args(["-vON_ERROR_STOP=1", &new.url(), "-f"]);
    Process::run(restore.arg(new.data_dir().join("dump.sql")))
        .await
        .ok();

    logged(new)
}

/// A project whose slot exists, so that whatever is written next comes through the log.
async fn tailing(db: &Db, settings: &str) -> Project {
    let project = Project::to_file(&(db.source() + settings));
    project.drain().await;
    project
}

async fn streaming(project: &Project) -> Process {
    let mut relay = project.relay();
    relay.until_logged("delivering").await;
    relay
}

/// A row of Debezium's table with a number as its payload.
fn row(number: u32) -> String {
    format!("INSERT INTO outboxevent VALUES (gen_random_uuid(), 'order', 'k', 'Set', '{number}');")
}

/// Judges the file, and gives the number of duplicates in it.
async fn duplicates(db: &Db, project: &Project) -> usize {
    let verdict = judge(&db.committed().await, &project.events(OUT));
    verdict.assert_clean();
    verdict.duplicates
}

/// Waits until a query gives true.
async fn until(db: &Db, query: &str) {
    let session = db.session().await;
    eventually(query, async || session.rows(query).await == [["t"]]).await;
}

/// Runs statements that may fail until the server has noticed that a relay is gone.
async fn once_free(db: &Db, sql: &str) {
    until(db, "SELECT NOT bool_or(active) FROM pg_replication_slots").await;
    db.exec(sql).await;
}

async fn source_status(project: &Project) -> Value {
    let output = project.run(&["status", "--json"]).await.ok();
    serde_json::from_str::<Value>(&output.stdout).unwrap()["pipelines"][0]["source"].take()
}

/// What a command that must fail has written, on either stream.
async fn complaint(project: &Project, args: &[&str]) -> String {
    let output = project.run(args).await;
    assert!(!output.status.success(), "{}", output.stdout);
    output.stdout + &output.stderr
}

#[track_caller]
fn assert_says(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}
