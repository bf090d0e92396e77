//! Databases that were restored or set up in part.

use std::fs;

use commitpost_testkit::{Mysql, Process, command};

use super::{is_refused, is_repaired, is_whole, started};
use crate::{
    db::{Db, Server},
    formats::restore,
    support::Project,
};

#[tokio::test]
async fn a_dump_without_triggers_gets_them_back() {
    let mut db = Db::mysql().await;
    let project = started(&db).await;
    let mut dump = command("mariadb-dump");
    dump.args([
        "--no-defaults",
        "-uroot",
        "--skip-triggers",
        "--hex-blob",
        "app",
        "-S",
    ]);
    let dump = Process::run(dump.arg(db.my().socket())).await.ok().stdout;
    fs::write(project.path("dump.sql"), dump).unwrap();
    restore(&db, &project.path("dump.sql")).await;

    is_refused(&project, "stamp of commitpost_outbox is missing").await;
    is_repaired(&db, &project, "stamp").await;
    is_whole(&db, &project).await;
}

#[tokio::test]
async fn a_dump_of_the_definitions_alone_gets_its_rows() {
    let mut db = Db::postgres().await;
    let project = started(&db).await;
    let (url, mut dump) = (db.url(), db.pg().tool("pg_dump"));
    let dump = Process::run(dump.args(["-s", &url])).await.ok().stdout;
    db.exec("DROP SCHEMA commitpost CASCADE").await;
    // Lines for psql itself are no SQL.
    let lines = dump
        .split_inclusive('\n')
        .filter(|line| !line.starts_with('\\'));
    db.exec(&lines.collect::<String>()).await;

    is_refused(&project, "row of commitpost.identity is missing").await;
    is_repaired(&db, &project, "row of commitpost.migrations").await;
}

on!(mysql, postgres, sqlite: half_a_schema_is_finished);
async fn half_a_schema_is_finished(db: Db) {
    let project = Project::to_file(&db.source());
    let script = project
        .run(&["init", "--print", &db.url()])
        .await
        .ok()
        .stdout;
    // Up to the second trigger.
    let script = script
        .replace("END//\nDELIMITER ;", "END;")
        .replace("DELIMITER //", "");
    let (end, _) = script.match_indices("CREATE TRIGGER").nth(1).unwrap();
    db.exec(&script[..script[..end].rfind(';').unwrap()]).await;

    is_refused(&project, "leases is missing").await;
    is_repaired(&db, &project, "leases").await;
    is_whole(&db, &project).await;
}

/// It has no `CREATE TRIGGER IF NOT EXISTS`.
#[tokio::test]
async fn half_a_schema_is_finished_on_mysql_8_0() {
    let server = Mysql::version("8.0.28", &[]).await;
    half_a_schema_is_finished(Db::polled(Server::Mysql(server))).await;
}
