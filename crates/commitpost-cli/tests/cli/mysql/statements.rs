//! Writes that are logged as statements, without their rows.

use super::{binlog::TABLE, drained, either, started};
use crate::{
    db::Db,
    support::{Project, url},
};

const STATED: &str = "SET binlog_format = STATEMENT;";

/// What pt-table-checksum sends for one chunk.
const CHECKSUM: &str = "REPLACE INTO `percona`.`checksums` (db, tbl, this_cnt, this_crc) \
    SELECT 'app', 'mail', COUNT(*) AS cnt, COALESCE(LOWER(CONV(BIT_XOR(CAST(CRC32(CONCAT_WS('#', \
    `id`, convert(`payload` using utf8mb4), CONCAT(ISNULL(`payload`)))) AS UNSIGNED)), 10, 16)), 0) \
    FROM `app`.`mail` FORCE INDEX(`PRIMARY`) WHERE ((`id` >= '1')) /*checksum chunk*/;
    UPDATE `percona`.`checksums` SET this_cnt = 0 WHERE db = 'app' AND tbl = 'mail';";

async fn server() -> Db {
    let db = Db::mysql_log().await;
    db.exec(&format!(
        "{TABLE}; CREATE TABLE plain (n int); CREATE DATABASE percona; CREATE DATABASE other;
         CREATE TABLE percona.checksums (db char(9), tbl char(9), this_cnt int, this_crc char(40));
         CREATE TABLE other.logged (n int); CREATE TABLE other.posting (n int);
         CREATE TRIGGER other.logs AFTER INSERT ON other.logged FOR EACH ROW
             INSERT INTO app.plain VALUES (NEW.n);
         CREATE TRIGGER other.posts AFTER INSERT ON other.posting FOR EACH ROW
             INSERT INTO app.mail VALUES (NEW.n, 'k', '0', NULL);
         CREATE VIEW other.post AS SELECT * FROM app.mail;
         CREATE VIEW harmless AS SELECT * FROM plain;
         CREATE FUNCTION twice(n int) RETURNS int DETERMINISTIC RETURN 2 * n;
         CREATE FUNCTION other.send(n int) RETURNS int DETERMINISTIC
             BEGIN INSERT INTO other.posting VALUES (n); RETURN n; END;
         CREATE VIEW other.sending AS SELECT other.send(15) n"
    ))
    .await;
    db
}

#[tokio::test]
async fn a_statement_stops_an_outbox_only_if_it_can_have_inserted_there() {
    let db = server().await;
    let project = started(&db, "table = 'mail'\nsnapshot = 'never'").await;
    db.exec(&format!(
        "INSERT INTO mail VALUES (1, 'k', '1', NULL); {STATED} {CHECKSUM}
         INSERT INTO plain VALUES (twice(1)); INSERT INTO other.logged VALUES (1);
         UPDATE harmless SET n = 3; DELETE FROM other.posting; DELETE FROM mail;
         SET binlog_format = ROW; INSERT INTO mail VALUES (2, 'k', '2', NULL)"
    ))
    .await;
    assert_eq!(drained(&project).await, ["1", "2"]);

    for (statement, words) in [
        ("INSERT INTO posting VALUES (11)", "writes to app.mail"),
        ("INSERT INTO post (id) VALUES (12)", "writes to app.mail"),
        ("SELECT send(13)", "writes to app.mail"),
        ("INSERT INTO logged VALUES (send(14))", "writes to app.mail"),
        (
            "INSERT INTO logged SELECT n FROM sending",
            "writes to app.mail",
        ),
        (
            "INSERT INTO posting VALUES (16); DROP TRIGGER posts",
            "no longer shows",
        ),
    ] {
        db.exec(&format!("USE other; {STATED} {statement}")).await;
        let stop = project.run(&["run", "--drain"]).await;
        stop.fails_with(&[words, "binlog_format = ROW"]);
        project.run(&["drop", "orders"]).await.ok();
        project.drain().await;
    }
}

#[tokio::test]
async fn a_statement_stops_capture_only_if_it_or_its_cascade_can_have_changed_a_table() {
    let db = server().await;
    db.exec(
        "CREATE TABLE other.top (id int PRIMARY KEY);
         CREATE TABLE middle (id int PRIMARY KEY, FOREIGN KEY (id) REFERENCES other.top (id) ON DELETE CASCADE);
         CREATE TABLE t (id int PRIMARY KEY, FOREIGN KEY (id) REFERENCES middle (id) ON DELETE CASCADE)",
    )
    .await;
    let project = started(&db, "capture = ['t', 'mail']").await;
    db.exec(&format!(
        "{STATED} {CHECKSUM} INSERT INTO other.top VALUES (1); INSERT INTO middle VALUES (1);
         SET binlog_format = ROW; INSERT INTO t VALUES (1)"
    ))
    .await;
    assert_eq!(drained(&project).await.len(), 1);
    for (statement, words) in [
        ("UPDATE plain p JOIN t ON 1 SET t.id = 1", "writes to app.t"),
        ("USE other; DELETE FROM top", "cascade from other.top"),
    ] {
        db.exec(&format!(
            "INSERT INTO plain VALUES (1); {STATED} {statement}"
        ))
        .await;
        project.run(&["run", "--drain"]).await.fails_with(&[words]);
        project.run(&["rebuild"]).await.ok();
        project.drain().await;
    }
}

#[tokio::test]
async fn a_statement_on_a_hidden_table_waits_for_the_right_to_see_its_triggers() {
    let mut db = server().await;
    db.init().await;
    db.exec(
        "CREATE USER relay@'127.0.0.1' IDENTIFIED BY 'secret';
         GRANT SELECT, INSERT, UPDATE, DELETE ON app.* TO relay@'127.0.0.1';
         GRANT SELECT ON percona.* TO relay@'127.0.0.1';
         GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO relay@'127.0.0.1'",
    )
    .await;
    let source = url(&db.my().url_as("relay", "secret")) + "mode = 'log'\ntable = 'mail'";
    let project = Project::to_file(&source);
    project.drain().await;
    // MariaDB shows a table's triggers to its writers. Another application needs no right.
    let unrelated = either("INSERT INTO plain VALUES (1);", "");
    let elsewhere = "USE other; INSERT INTO quiet VALUES (1); CREATE TABLE scratch (n int);
        INSERT INTO scratch VALUES (1); DROP TABLE scratch; USE app;";
    db.exec("CREATE TABLE other.quiet (n int); CREATE TABLE mysql.heartbeat (n int)")
        .await;
    db.exec(&format!(
        "{STATED} {unrelated} {elsewhere} INSERT INTO mysql.heartbeat VALUES (1); {CHECKSUM}
         SET binlog_format = ROW; INSERT INTO mail VALUES (1, 'k', '1', NULL)"
    ))
    .await;
    let grant = "GRANT TRIGGER ON `percona`.*";
    project.run(&["run", "--drain"]).await.fails_with(&[grant]);
    db.exec(&format!("{grant} TO relay@'127.0.0.1'")).await;
    assert_eq!(drained(&project).await, ["1"]);

    db.exec(&format!(
        "{STATED} INSERT INTO percona.checksums (this_cnt) SELECT twice(n) FROM plain"
    ))
    .await;
    let stop = project.run(&["run", "--drain"]).await;
    stop.fails_with(&["app.twice, a routine that is gone or hidden"]);
}
