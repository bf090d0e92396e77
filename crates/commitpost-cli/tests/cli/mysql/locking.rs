//! InnoDB's locks and ids, and what MySQL would otherwise let pass.

use commitpost_testkit::oracle::judge;

use super::until_a_writer_waits;
use crate::{
    db::Db,
    inbox::{event, publish, sink},
    support::{OUT, Project, each, pipeline, url},
};

#[tokio::test]
async fn a_row_of_a_multi_row_insert_draws_its_id_after_its_lock() {
    let db = Db::mysql().await;
    db.init().await;
    let (holder, waiter) = (db.session().await, db.session().await);
    holder
        .exec(&format!("BEGIN; {}", db.insert("b", "1")))
        .await;
    let both = db
        .insert("a", "0")
        .replace(";", ", ('order', 'b', 'T', '3')");
    let overtake = async {
        until_a_writer_waits(&db).await;
        holder.exec(&(db.insert("b", "2") + "COMMIT")).await;
    };
    tokio::join!(waiter.exec(&both), overtake);
    let project = Project::to_file(&db.source());
    project.drain().await;
    let mut events = project.events(OUT);
    events.retain(|event| event["subject"] == "b");
    assert_eq!(each(&events, "data"), ["1", "2", "3"]);
}

#[tokio::test]
async fn an_open_writer_stalls_neither_another_writer_nor_a_relay() {
    let db = Db::mysql().await;
    db.init().await;
    db.exec("CREATE TABLE mail (id binary(16) PRIMARY KEY, aggregate text, aggregate_version int, payload json)").await;
    let mail =
        |n: u8| format!("INSERT INTO mail VALUES (unhex(repeat('f{n}', 16)), 'k', {n}, '{n}');");
    db.exec(&(mail(1) + &db.insert("a", "1"))).await;
    let (open, hasty) = (db.session().await, db.session().await);
    open.exec(&format!("BEGIN; {} {}", mail(2), db.insert("b", "2")))
        .await;
    let inserts = [mail(3), db.insert("c", "3"), db.insert("aa", "4")].concat();
    hasty
        .exec(&format!("SET innodb_lock_wait_timeout = 1; {inserts}"))
        .await;

    let own = Project::to_file(&(db.source() + "retention = '0s'"));
    assert!(!own.drain().await.stderr.contains("WARN"));
    assert_eq!(each(&own.events(OUT), "data"), ["1", "3", "4"]);
    assert_eq!(db.number("SELECT count(*) FROM commitpost_outbox").await, 0);
    let source = db.source() + "table = 'mail'\nafter_ack = 'delete'";
    let theirs = Project::new(&pipeline("mail", "", &source, &[&url("file://out")]));
    assert!(!theirs.drain().await.stderr.contains("WARN"));
    assert_eq!(
        each(&theirs.events("out"), "id"),
        ["f1".repeat(16), "f3".repeat(16)]
    );
    assert_eq!(db.number("SELECT count(*) FROM mail").await, 0);
}

#[tokio::test]
async fn insert_ignore_and_a_lax_mode_neither_cut_an_event_short_nor_burn_a_version() {
    let db = Db::mysql().await;
    db.init().await;
    let session = db.session().await;
    session.exec("SET sql_mode = ''").await;
    let insert = |values: &str| {
        format!(
            "INSERT IGNORE INTO commitpost_outbox (aggregate_type, event_type, aggregate_id, event_id, payload) VALUES ('order', 'T', {values})"
        )
    };
    for wrong in [
        "NULL, NULL, '1'",
        "repeat('k', 70000), NULL, '1'",
        "'k', 'one', '1'",
        "'k', NULL, '{'",
    ] {
        let error = session.attempt(&insert(wrong)).await.unwrap_err();
        assert!(error.contains("commitpost: "), "{error}");
    }
    for id in ["A", "a", "b"] {
        session
            .exec(&insert(&format!(
                "'k', '00000000-0000-4000-8000-00000000000{id}', '1'"
            )))
            .await;
    }
    let versions = db.committed().await.into_iter().map(|event| event.version);
    assert_eq!(Vec::from_iter(versions), [1, 2]);
}

#[tokio::test]
async fn an_interrupted_init_refuses_events_and_is_finished_by_the_next() {
    let db = Db::mysql().await;
    db.init().await;
    db.exec("DROP TRIGGER commitpost_outbox_stamp; DROP TABLE commitpost_parked; DELETE FROM commitpost_migrations").await;
    assert!(
        db.session()
            .await
            .attempt(&db.insert("a", "1"))
            .await
            .is_err()
    );
    let project = Project::to_file(&db.source());
    project.run(&["run"]).await.fails_with(&["commitpost init"]);
    db.init().await;
    db.emit("a", "1").await;
    project.drain().await;
    judge(&db.committed().await, &project.events(OUT)).assert_clean();
}

fn consumer(db: &Db, handler: &str) -> Project {
    let sink = sink(&db.url(), "dedupe", handler);
    Project::new(&pipeline("p", "", &url("file://in.jsonl"), &[&sink]))
}

#[tokio::test]
async fn a_consumer_frozen_in_its_transaction_loses_its_locks() {
    let db = Db::mysql().await;
    db.init().await;
    db.exec(
        "CREATE TABLE account (id int PRIMARY KEY, total int); INSERT INTO account VALUES (1, 0)",
    )
    .await;
    let blocker = db.session().await;
    blocker
        .exec("BEGIN; SELECT * FROM account FOR UPDATE")
        .await;
    let project = consumer(&db, "UPDATE account SET total = total + 10");
    publish(&project, [event("a", 1)]);
    let mut frozen = project.relay();
    let updating =
        "SELECT count(*) FROM information_schema.processlist WHERE info LIKE 'UPDATE account%'";
    frozen
        .until("the handler runs", async || db.number(updating).await == 1)
        .await;
    frozen.freeze();
    blocker.exec("COMMIT").await;
    project.drain().await;
    frozen.thaw();
    frozen.terminate().await.ok();
    assert_eq!(db.number("SELECT total FROM account").await, 10);
}

#[tokio::test]
async fn a_procedure_takes_attributes_and_must_not_end_the_transaction() {
    let db = Db::mysql().await;
    db.init().await;
    db.exec(
        "CREATE TABLE bills (subject text, at datetime(3), n int);
         CREATE PROCEDURE bill(subject text, at datetime(3), data json) BEGIN
             SELECT 'a result'; INSERT INTO bills VALUES (subject, at, json_extract(data, '$.n')); END;
         CREATE PROCEDURE hasty() COMMIT;
         CREATE PROCEDURE sorry() BEGIN COMMIT; SIGNAL SQLSTATE '45000'; END",
    )
    .await;
    let project = consumer(
        &db,
        r"CALL bill(concat(:subject, '\':x'), :time, :data) # :y",
    );
    publish(&project, [event("a", 1), event("b", 2)]);
    project.drain().await;
    let at = "2020-01-01 00:00:00.000";
    assert_eq!(
        db.rows("SELECT * FROM bills").await,
        [["a':x", at, "1"], ["b':x", at, "2"]]
    );

    project.run(&["drop", "p"]).await.ok();
    for (name, keys) in [("hasty", ["c", "d"]), ("sorry", ["e", "f"])] {
        let project = consumer(&db, &format!("CALL {name}()"));
        publish(&project, keys.map(|key| event(key, 1)));
        let mut relay = project.relay();
        relay.until_logged("ended the inbox's transaction").await;
        relay.terminate().await.ok();
        project.run(&["drop", "p"]).await.ok();
    }
}
