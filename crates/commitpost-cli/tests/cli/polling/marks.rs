//! Marks and deletes that have no effect.

use commitpost_testkit::{HttpReceiver, Reply, eventually};

use super::{mail, polling, refuses};
use crate::{
    db::{Db, Server},
    support::{OUT, Project, pipeline, until_accepted, url},
};

const DELETE: &str = "after_ack = 'delete'";

on!(mysql, postgres, sqlite: a_mark_that_has_no_effect_stops_the_pipeline);
async fn a_mark_that_has_no_effect_stops_the_pipeline(db: Db) {
    db.init().await;
    let trigger = |when: &str, body: &str| {
        format!(
            "CREATE OR REPLACE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; END $$;
             CREATE TRIGGER spoil {when} ON mail FOR EACH ROW EXECUTE FUNCTION spoil()"
        )
    };
    let cases: Vec<(String, _)> = match db.server {
        Server::Postgres(_) => vec![
            ("CREATE RULE spoil AS ON UPDATE TO mail DO INSTEAD NOTHING".into(), ""),
            (trigger("BEFORE UPDATE", "RETURN OLD"), ""),
            (trigger("BEFORE DELETE", "RETURN NULL"), DELETE),
            (trigger("AFTER DELETE", "INSERT INTO mail SELECT OLD.*; RETURN NULL"), DELETE),
        ],
        Server::Mysql(_) => vec![(
            "CREATE TRIGGER spoil BEFORE UPDATE ON mail FOR EACH ROW SET NEW.published = NEW.id > 1".into(),
            "",
        )],
        Server::Sqlite(_) => vec![
            ("CREATE TRIGGER spoil BEFORE UPDATE ON mail BEGIN SELECT RAISE(IGNORE); END".into(), ""),
            (
                "CREATE TRIGGER spoil AFTER UPDATE ON mail BEGIN UPDATE mail SET published = 0; END".into(),
                "",
            ),
        ],
    };
    for (spoiler, settings) in cases {
        mail(&db, 3).await;
        db.exec(&spoiler).await;
        let project = polling(&db, &format!("table = 'mail'\n{settings}"));
        refuses(&project, &["doctor"], "has no effect").await;
        refuses(&project, &["run"], "has no effect").await;
        refuses(&project, &["status", "--check"], "has no effect").await;
        assert!(project.events(OUT).len() <= 9, "{spoiler}");
        db.exec("DROP TABLE mail").await;
    }
}

on!(mysql, postgres, sqlite: rows_that_a_user_deletes_or_resets_are_no_fault);
async fn rows_that_a_user_deletes_or_resets_are_no_fault(db: Db) {
    db.init().await;
    mail(&db, 3).await;
    let receiver = HttpReceiver::new(|_| Reply::status(503)).await;
    let (source, sink) = (db.source() + "table = 'mail'", url(&receiver.url()));
    let project = Project::new(&pipeline(
        "orders",
        "backoff_min = '5ms'",
        &source,
        &[&sink],
    ));
    let mut relay = project.relay();
    relay
        .until("the rows are read", async || {
            !receiver.requests().is_empty()
        })
        .await;
    db.exec("DELETE FROM mail WHERE id < 3").await;
    receiver.script(|_| Reply::ok());
    until_accepted(&receiver, 3).await;

    let pending = "SELECT count(*) FROM mail WHERE NOT published";
    db.exec("INSERT INTO mail VALUES (4, 'k', '4', false)")
        .await;
    eventually("all are marked", async || db.number(pending).await == 0).await;
    db.exec("UPDATE mail SET published = false WHERE id = 4")
        .await;
    relay
        .until("it is marked again", async || db.number(pending).await == 0)
        .await;
    assert_eq!(receiver.accepted().len(), 5);
    relay.terminate().await.ok();
}
