//! What a database sink needs of its database, and what happens where it lacks that.

use commitpost_testkit::Process;

use crate::{
    db::{Db, Server},
    inbox::{event, publish, sink},
    support::{Project, pipeline, url},
};

const INBOX: [&str; 4] = [
    "inbox_ids",
    "inbox_aggregates",
    "inbox_horizons",
    "inbox_parked",
];

/// Makes the user `sink` with the rights that docs/consuming.md lists, and gives its URL.
pub async fn least_user(db: &Db) -> String {
    let address = match &db.server {
        Server::Mysql(server) => {
            db.exec("CREATE USER sink IDENTIFIED BY 'pw'; DROP USER IF EXISTS ''@localhost")
                .await;
            server.url_as("sink", "pw")
        }
        Server::Postgres(server) => {
            db.exec("CREATE USER sink PASSWORD 'pw'; GRANT USAGE ON SCHEMA commitpost TO sink")
                .await;
            server.url_as("sink", "pw")
        }
        Server::Sqlite(_) => unreachable!("SQLite has no users"),
    };
    let read = ["migrations", "identity"].map(|table| ("SELECT", table));
    let write = INBOX.map(|table| ("SELECT, INSERT, UPDATE, DELETE", table));
    for (rights, table) in read.into_iter().chain(write) {
        db.exec(&format!("GRANT {rights} ON {} TO sink", db.table(table)))
            .await;
    }
    address
}

fn consumer(address: &str, policy: &str, handler: &str) -> Project {
    let (state, source) = ("state = 'sqlite://state.db'", url("file://in.jsonl"));
    let project = Project::new(&pipeline(
        policy,
        state,
        &source,
        &[&sink(address, policy, handler)],
    ));
    publish(&project, [event("a", 1)]);
    project
}

async fn doctor_fails(project: &Project, with: &str) {
    let output = project.run(&["doctor"]).await;
    let mut failures = output.stdout.lines().filter(|line| line.contains("FAIL"));
    assert!(
        failures.any(|line| line.contains(with)),
        "{with}: {output:?}"
    );
}

on!(mysql, postgres: doctor_passes_only_if_the_handler_and_the_inbox_can_write);
async fn doctor_passes_only_if_the_handler_and_the_inbox_can_write(db: Db) {
    db.init().await;
    db.exec("CREATE TABLE seen (n serial, id text); CREATE TABLE totals (n int)")
        .await;
    db.exec(match db.is_mysql() {
        true => "CREATE PROCEDURE note(x text) BEGIN END",
        false => "CREATE PROCEDURE note(x text) LANGUAGE sql AS ''; REVOKE ALL ON PROCEDURE note FROM PUBLIC",
    }).await;
    let handler =
        "INSERT INTO seen (id) VALUES (:id); /* next */ UPDATE totals SET n = 1; CALL note(:id)";
    let project = consumer(&least_user(&db).await, "ordered", handler);
    for (named, grant) in [
        ("seen", "INSERT ON seen"),
        ("seen_n_seq", "USAGE ON seen_n_seq"),
        ("totals", "UPDATE ON totals"),
        ("note", "EXECUTE ON PROCEDURE note"),
    ] {
        if !(db.is_mysql() && named.ends_with("seq")) {
            doctor_fails(&project, named).await;
            db.exec(&format!("GRANT {grant} TO sink")).await;
        }
    }
    project.run(&["doctor"]).await.ok();
    for (right, table) in [
        ("INSERT", "inbox_ids"),
        ("DELETE", "inbox_ids"),
        ("UPDATE", "inbox_aggregates"),
        ("INSERT", "inbox_horizons"),
        ("INSERT", "inbox_parked"),
        ("DELETE", "inbox_parked"),
    ] {
        let name = db.table(table);
        db.exec(&format!("REVOKE {right} ON {name} FROM sink"))
            .await;
        doctor_fails(&project, table).await;
        db.exec(&format!("GRANT {right} ON {name} TO sink")).await;
    }
    let (freeze, thaw) = match db.is_mysql() {
        true => ("SET GLOBAL read_only = 1", "SET GLOBAL read_only = 0"),
        false => (
            "ALTER USER sink SET default_transaction_read_only = on",
            "ALTER USER sink RESET ALL",
        ),
    };
    db.exec(freeze).await;
    doctor_fails(&project, "read-only").await;
    db.exec(thaw).await;
    if !db.is_mysql() {
        for table in ["totals", "commitpost.inbox_ids"] {
            db.exec(&format!("ALTER TABLE {table} ENABLE ROW LEVEL SECURITY"))
                .await;
            doctor_fails(&project, "BYPASSRLS").await;
            db.exec(&format!("CREATE POLICY every ON {table} USING (true)"))
                .await;
        }
    }
    project.run(&["doctor"]).await.ok();
    for table in INBOX
        .map(|table| db.table(table))
        .into_iter()
        .chain(["seen".to_owned()])
    {
        assert_eq!(db.number(&format!("SELECT count(*) FROM {table}")).await, 0);
    }

    publish(&project, [event("a", 3), event("a", 2)]);
    project.drain().await;
    assert_eq!(db.number("SELECT count(*) FROM seen").await, 3);
    project.run(&["status", "--check"]).await.ok();
}

on!(postgres, sqlite: an_inbox_record_that_is_swallowed_loses_no_event);
async fn an_inbox_record_that_is_swallowed_loses_no_event(db: Db) {
    db.init().await;
    db.exec("CREATE TABLE seen (id text)").await;
    let is_sqlite = matches!(db.server, Server::Sqlite(_));
    if !is_sqlite {
        db.exec("CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'").await;
    }
    for (policy, verb, table, applied) in [
        ("dedupe", "INSERT", "inbox_ids", 3),
        ("latest", "UPDATE", "inbox_aggregates", 2),
        ("ordered", "INSERT", "inbox_parked", 3),
    ] {
        let name = db.table(table);
        let (action, on) = match is_sqlite {
            true => ("BEGIN SELECT RAISE(IGNORE); END", String::new()),
            false => ("EXECUTE FUNCTION nothing()", format!("ON {name}")),
        };
        db.exec(&format!(
            "DELETE FROM seen; CREATE TRIGGER thief BEFORE {verb} ON {name} FOR EACH ROW {action}"
        ))
        .await;
        let project = consumer(&db.url(), policy, "INSERT INTO seen VALUES (:id)");
        publish(&project, [event("a", 3), event("a", 2)]);
        let mut relay = Process::spawn(&mut project.command(&["run", "--drain"]));
        relay.until_logged(&format!("{table} had no effect")).await;
        doctor_fails(&project, table).await;
        db.exec(&format!("DROP TRIGGER thief {on}")).await;
        relay.wait().await.ok();
        assert_eq!(db.number("SELECT count(*) FROM seen").await, applied);
    }
}
