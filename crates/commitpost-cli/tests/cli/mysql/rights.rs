//! Users with no more rights than the manual lists, and with fewer.

use serde_json::json;

use super::{check_passes, drained};
use crate::{
    db::Db,
    support::{OUT, Project, pipeline, url},
};

const MANUAL: &str = include_str!("../../../../../docs/mysql.md");

const USER: &str = "relay@'127.0.0.1'";

/// The manual's `GRANT`s under each of these comments.
fn listed(headings: &[&str]) -> Vec<String> {
    let mut grants = Vec::new();
    for heading in headings {
        let (_, rest) = MANUAL.split_once(&format!("-- {heading}\n")).unwrap();
        let lines = rest.lines().take_while(|line| line.starts_with("GRANT"));
        grants.extend(lines.map(|line| line.replace("shop.", "app.").replace("TO relay;", "")));
    }
    grants
}

/// Makes the user anew, and gives its URL.
async fn user(db: &mut Db, grants: &[String]) -> String {
    let grants = String::from_iter(grants.iter().map(|grant| format!("; {grant} TO {USER}")));
    db.exec(&format!(
        "DROP USER IF EXISTS {USER}; CREATE USER {USER} IDENTIFIED BY 'secret' {grants}"
    ))
    .await;
    db.my().url_as("relay", "secret")
}

async fn works(project: &Project, events: usize) {
    project.run(&["doctor"]).await.ok();
    assert_eq!(drained(project).await.len(), events);
    check_passes(project).await;
}

#[tokio::test]
async fn the_manuals_rights_are_enough_and_doctor_misses_none_for_the_log() {
    let mut db = Db::mysql_log().await;
    db.init().await;
    db.exec("CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1)")
        .await;
    let outbox = "Reading commitpost's outbox";
    for (headings, settings) in [
        (&[outbox][..], "retention = '0s'"),
        (&[outbox, "Log mode"], "mode = 'log'\nretention = '0s'"),
        (
            &["Log mode", "Capture"],
            "mode = 'log'\ncapture = ['orders']",
        ),
    ] {
        let (general, own) = (listed(&["Every relay"]), listed(headings));
        let all = [general, own.clone()].concat();
        let project = Project::to_file(&(url(&user(&mut db, &all).await) + settings));
        // Without each right in turn.
        for grant in own.iter().filter(|_| settings.contains("log")) {
            let (rights, object) = grant["GRANT ".len()..].split_once(" ON ").unwrap();
            for right in rights.split(", ") {
                db.exec(&format!("REVOKE {right} ON {object} FROM {USER}"))
                    .await;
                let doctor = project.run(&["doctor"]).await;
                let is_for_polling = (right, object.trim()) == ("UPDATE", "app.commitpost_outbox");
                assert!(
                    is_for_polling || !doctor.status.success(),
                    "{right} {object}"
                );
                db.exec(&format!("GRANT {right} ON {object} TO {USER}"))
                    .await;
            }
        }
        db.emit("a", "1").await;
        works(&project, 1).await;
        db.exec("INSERT INTO orders SELECT max(id) + 1 FROM orders")
            .await;
        db.emit("a", "2").await;
        works(&project, 2).await;
        db.exec("DELETE FROM orders WHERE id > 1; DELETE FROM commitpost_outbox")
            .await;
        project.run(&["drop", "orders"]).await.ok();
    }
}

#[tokio::test]
async fn the_manuals_rights_are_enough_for_a_sink() {
    let (source, mut db) = (Db::sqlite().await, Db::mysql().await);
    source.init().await;
    db.init().await;
    db.exec("CREATE TABLE bills (id text)").await;
    let sink = url(&user(&mut db, &listed(&["A sink"])).await)
        + "inbox = 'ordered'\nhandler = 'INSERT INTO bills VALUES (:subject)'";
    let project = Project::new(&pipeline("orders", "", &source.source(), &[&sink]));
    source.emit_many(4, 2).await;
    project.run(&["doctor"]).await.ok();
    project.drain().await;
    check_passes(&project).await;
    assert_eq!(db.number("SELECT count(*) FROM bills").await, 4);
}

#[tokio::test]
async fn a_column_that_the_user_may_not_read_can_be_excluded_and_is_never_sent() {
    let mut db = Db::mysql_log().await;
    db.init().await;
    db.exec("CREATE TABLE t (id int PRIMARY KEY, n int, secret int)")
        .await;
    let base = listed(&["Every relay", "Log mode"]);
    let with = |rights: &str| [base.clone(), vec![format!("GRANT {rights} ON app.t")]].concat();
    let source = |address: &str| url(address) + "mode = 'log'\ncapture = ['t']\n";
    for (rights, settings) in [
        ("SELECT (id, n)", ""),
        ("SELECT (id, n)", "exclude_columns = ['t.secret']"),
        ("SELECT (id, n), INSERT", ""),
    ] {
        let project = Project::to_file(&(source(&user(&mut db, &with(rights)).await) + settings));
        db.exec("DELETE FROM t; INSERT INTO t VALUES (1, 2, 3)")
            .await;
        project.drain().await;
        db.exec("UPDATE t SET n = 4; ALTER TABLE t ADD passing int; UPDATE t SET n = 5; ALTER TABLE t DROP passing")
            .await;
        project.drain().await;
        let events = project.events(OUT);
        let rows = Vec::from_iter(events.iter().map(|event| event["data"]["after"].clone()));
        assert_eq!(
            rows,
            [2, 4, 5].map(|n| json!({"id": 1, "n": n})),
            "{rights}"
        );
        let doctor = project.run(&["doctor"]).await.ok();
        assert!(doctor.stdout.contains("only some columns"));
        project.run(&["drop", "orders"]).await.ok();
    }
    let keyless = Project::to_file(&source(&user(&mut db, &with("SELECT (n)")).await));
    keyless.run(&["doctor"]).await.fails_with(&[]);
    let refusal = keyless.run(&["run"]).await;
    refusal.fails_with(&["GRANT SELECT on the key's columns"]);
}

#[tokio::test]
async fn a_refused_start_leaves_nothing() {
    let mut db = Db::mysql_log().await;
    db.init().await;
    let grant = "GRANT SELECT, INSERT, UPDATE, DELETE ON app.*".to_owned();
    let address = user(&mut db, &[grant, "GRANT REPLICATION CLIENT ON *.*".into()]).await;
    let refused = Project::to_file(&(url(&address) + "mode = 'log'"));
    refused
        .run(&["run"])
        .await
        .fails_with(&["REPLICATION SLAVE"]);
    let left = "SELECT (SELECT count(*) FROM commitpost_outbox_readers) \
        + (SELECT count(*) FROM commitpost_watermarks)";
    assert_eq!(db.number(left).await, 0);

    db.exec("CREATE TABLE t (id int PRIMARY KEY)").await;
    Project::to_file(&(db.source() + "capture = ['t']"))
        .drain()
        .await;
    let changed = Project::to_file(&db.source());
    changed.run(&["doctor"]).await.fails_with(&[]);
    changed
        .run(&["run"])
        .await
        .fails_with(&["has been reading"]);
    assert!(
        db.rows("SELECT 1 FROM commitpost_outbox_readers")
            .await
            .is_empty()
    );
}
