//! Objects that are missing, disabled or altered.

use commitpost_testkit::{Process, command, conda};

use super::{doctor_names, init, is_refused, is_repaired, is_whole, started};
use crate::{
    db::{Db, Server},
    formats,
    support::Project,
};

/// Each line has whether a relay `stops` or `goes` on, what is said, and the damage.
const CASES: &str = include_str!("definitions.txt");

on!(mysql, postgres, sqlite: each_kind_of_damage_is_named_and_repaired);
async fn each_kind_of_damage_is_named_and_repaired(db: Db) {
    let project = started(&db).await;
    let heading = format!("[{}]\n", db.url().split_once(':').unwrap().0);
    let cases = CASES.split_once(&heading).unwrap().1.lines();
    for case in cases.take_while(|line| !line.is_empty()) {
        let [relay, words, damage] = case.splitn(3, " | ").collect::<Vec<_>>()[..] else {
            panic!("{case}");
        };
        db.exec(damage).await;
        if relay == "stops" {
            is_refused(&project, words).await;
        } else {
            doctor_names(&project, words).await;
            project.drain().await;
        }
        is_repaired(&db, &project, words).await;
    }
    is_whole(&db, &project).await;
}

on!(mysql, postgres, sqlite: what_others_have_added_is_left_alone);
async fn what_others_have_added_is_left_alone(db: Db) {
    let project = started(&db).await;
    let (outbox, later) = (db.table("outbox"), db.table("later"));
    let (rewrite, read) = match db.server {
        Server::Postgres(_) => (
            "CREATE OR REPLACE FUNCTION commitpost.outbox_refuse_update() RETURNS trigger \
             LANGUAGE plpgsql AS $$ BEGIN /* revision_99 */ RAISE 'no'; END $$; \
             CREATE OR REPLACE TRIGGER refuse_update BEFORE UPDATE OF note ON commitpost.outbox \
             EXECUTE FUNCTION commitpost.outbox_refuse_update()",
            "SELECT prosrc FROM pg_proc",
        ),
        Server::Mysql(_) => (
            "DROP TRIGGER commitpost_outbox_refuse_update; \
             CREATE TRIGGER commitpost_outbox_refuse_update BEFORE UPDATE ON commitpost_outbox \
             FOR EACH ROW revision_99: BEGIN END",
            "SELECT action_statement FROM information_schema.triggers",
        ),
        Server::Sqlite(_) => (
            "DROP TRIGGER commitpost_outbox_refuse_update; \
             CREATE TRIGGER commitpost_outbox_refuse_update BEFORE UPDATE ON commitpost_outbox \
             BEGIN /* revision_99 */ SELECT 1; END",
            "SELECT sql FROM sqlite_master",
        ),
    };
    db.exec(&format!(
        "CREATE INDEX mine ON {outbox} (created_at); ALTER TABLE {outbox} ADD note integer; \
         CREATE TABLE {later} (id integer PRIMARY KEY); {rewrite}"
    ))
    .await;
    project.run(&["doctor"]).await.ok();
    let said = init(&db).await.ok().stderr;
    assert!(said.contains("are up to date"), "{said}");
    assert!(
        db.rows(read)
            .await
            .concat()
            .concat()
            .contains("revision_99")
    );
    db.emit_many(2, 2).await;
    project.drain().await;
    is_whole(&db, &project).await;
}

on!(mysql, postgres: what_would_lose_data_is_named_and_the_rest_is_repaired);
async fn what_would_lose_data_is_named_and_the_rest_is_repaired(db: Db) {
    let project = started(&db).await;
    let (state, leases, relays) = (db.table("state"), db.table("leases"), db.table("relays"));
    let key = if db.is_mysql() {
        "PRIMARY KEY"
    } else {
        "CONSTRAINT state_pkey"
    };
    db.exec(&format!(
        "ALTER TABLE {state} DROP {key}; INSERT INTO {state} VALUES ('s', 'n', '1'), ('s', 'n', '2'); \
         ALTER TABLE {relays} DROP note; INSERT INTO {relays} VALUES ('s', 'o', 0); DROP TABLE {leases}"
    ))
    .await;
    let words = [
        "repaired",
        "leases",
        "cannot repair",
        "relays.note",
        "state is missing",
    ];
    init(&db).await.fails_with(&words);
    let kept = format!("SELECT count(*) FROM {state} WHERE scope = 's'");
    assert_eq!(db.number(&kept).await, 2);
    db.exec(&format!(
        "DELETE FROM {state} WHERE scope = 's'; DELETE FROM {relays}"
    ))
    .await;
    is_repaired(&db, &project, "relays.note").await;
}

on!(mysql, mysql_log, postgres_log: a_repair_lets_writers_through_and_loses_nothing);
async fn a_repair_lets_writers_through_and_loses_nothing(db: Db) {
    let project = started(&db).await;
    // Triggers that are not ours to the letter, and work all the same.
    db.exec(match db.is_mysql() {
        true => {
            "DROP TRIGGER commitpost_outbox_advance; \
             CREATE TRIGGER commitpost_outbox_advance AFTER INSERT ON commitpost_outbox FOR EACH ROW \
             UPDATE commitpost_aggregates SET version = NEW.aggregate_version \
             WHERE aggregate_type = 'order' AND aggregate_id = CAST(NEW.aggregate_id AS BINARY)"
        }
        false => {
            "CREATE OR REPLACE TRIGGER advance AFTER INSERT ON commitpost.outbox FOR EACH ROW \
             EXECUTE FUNCTION commitpost.outbox_advance(); DROP INDEX commitpost.outbox_pending"
        }
    })
    .await;
    let (open, writer) = (db.session().await, db.session().await);
    open.exec(&format!("BEGIN; {}", db.insert("open", "1")))
        .await;
    let mut init = Process::spawn(&mut project.command(&["init", &db.url()]));
    let waiting = match db.is_mysql() {
        true => {
            "SELECT count(*) FROM information_schema.processlist WHERE state LIKE '%metadata lock'"
        }
        false => "SELECT count(*) FROM pg_locks WHERE NOT granted",
    };
    init.until("init waits", async || db.number(waiting).await > 0)
        .await;
    writer.exec(&db.insert("k0", "1")).await;
    open.exec("COMMIT").await;
    for _ in 0..5000 {
        writer.exec(&db.insert("k0", "1")).await;
        if !init.is_running() {
            break;
        }
    }
    assert!(init.wait().await.ok().stderr.contains("repaired"));
    project.drain().await;
    project.run(&["doctor"]).await.ok();
    is_whole(&db, &project).await;
}

/// SQLite 3.40 counts `json_valid()` as unsafe.
#[tokio::test]
async fn a_writer_that_distrusts_the_schema_can_insert_once_init_has_upgraded_it() {
    let db = Db::sqlite().await;
    let released = format!("{}/1/sqlite.db", formats::FOLDER);
    formats::restore(&db, released.as_ref()).await;
    let sqlite = conda("sqlite", "3.40.0").await.join("bin/sqlite3");
    let insert = async |payload| {
        let sql = format!("PRAGMA trusted_schema = OFF; {}", db.insert("new", payload));
        let file = db.url().replace("sqlite://", "");
        Process::run(command(&sqlite).args([file, sql])).await
    };
    insert("{}")
        .await
        .fails_with(&["unsafe use of json_valid()"]);
    let project = Project::to_file(&db.source());
    db.exec("DELETE FROM commitpost_parked").await;
    let said = project.run(&["doctor"]).await.ok().stdout;
    assert!(said.contains("earlier release"), "{said}");

    assert!(init(&db).await.ok().stderr.contains("upgraded"));
    insert(" {\"a b\":\n[1, 2.50]}").await.ok();
    for wrong in [
        "",
        "nope",
        "{\"a\":}",
        "{a: 1}",
        "[1,]",
        "\"a\", \"b\"",
        ".5",
    ] {
        insert(wrong).await.fails_with(&["JSON"]);
        let ours = db.session().await.attempt(&db.insert("new", wrong)).await;
        assert!(ours.unwrap_err().contains("JSON"), "{wrong}");
    }
    let last = db.committed().await.pop().unwrap();
    assert_eq!((&*last.key, last.version), ("order/new", 1));
}
