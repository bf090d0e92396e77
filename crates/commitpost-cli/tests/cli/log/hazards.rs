//! Changes to a table that the log does not show, and that make a publication refuse writes.

use super::{
    CHECK, DEBEZIUM_TABLE, DRAIN, assert_says, complaint, named, row, server, server_of, streaming,
    until,
};
use crate::{
    db::Db,
    support::{OUT, Project, each},
};

const PUBLISHED: &str = "SELECT tablename FROM pg_publication_tables ORDER BY 1";
const WRITE: &str = "INSERT INTO t VALUES (9); UPDATE t SET id = id; DELETE FROM t WHERE id = 9";

/// A pipeline that tails the table and one that captures it, both started once.
async fn both(db: &Db, table: &str, settings: &str) -> [Project; 2] {
    let source = format!("{}heartbeat = '200ms'\n{settings}\n", db.source());
    let tail = named("tail", &format!("{source}table = '{table}'"));
    let capture = named("capture", &format!("{source}capture = ['{table}']"));
    tail.drain().await;
    capture.drain().await;
    [tail, capture]
}

/// Does what the refusals of each kind of source say, after which `status` must pass.
async fn repair([tail, capture]: &[Project; 2]) {
    tail.run(&["drop", "tail"]).await.ok();
    capture.run(&["rebuild"]).await.ok();
    for project in [tail, capture] {
        project.drain().await;
    }
    for project in [tail, capture] {
        project.run(CHECK).await.ok();
    }
}

#[tokio::test]
async fn an_heir_that_is_added_while_the_relay_runs_is_noticed() {
    let db = server(&[]).await;
    db.exec(DEBEZIUM_TABLE).await;
    let [tail, capture] = both(&db, "outboxevent", "").await;
    let own = named("own", &db.source());
    let projects = [tail, capture, own];
    let mut relays = Vec::new();
    for project in &projects {
        relays.push(streaming(project).await);
    }
    db.exec("CREATE TABLE heir () INHERITS (outboxevent); CREATE TABLE second () INHERITS (commitpost.outbox)")
        .await;
    for project in &projects {
        assert_says(&complaint(project, CHECK).await, &["inherit"]);
    }
    db.emit("a", "{}").await;
    for relay in &mut relays {
        relay.wait().await.fails_with(&["inherit"]);
    }
    db.exec("DROP TABLE heir, second").await;
    for project in &projects {
        project.drain().await;
    }
    for project in &projects {
        project.run(CHECK).await.ok();
    }
}

#[tokio::test]
async fn a_table_that_was_swapped_or_unpublished_fails_status_with_no_relay_until_repaired() {
    let db = server(&[]).await;
    db.exec(DEBEZIUM_TABLE).await;
    let projects = both(&db, "outboxevent", "").await;
    let unpublish = "DO $$ DECLARE p name; BEGIN FOR p IN SELECT pubname FROM pg_publication LOOP \
        EXECUTE format('ALTER PUBLICATION %I DROP TABLE outboxevent', p); END LOOP; END $$";
    let swap = "CREATE TABLE new (LIKE outboxevent INCLUDING ALL); \
        ALTER TABLE outboxevent RENAME TO old; ALTER TABLE new RENAME TO outboxevent";
    for (number, change) in [(1, unpublish), (2, swap)] {
        db.exec(&format!("{change}; {}", row(number))).await;
        for (project, fix) in projects.iter().zip(["drop tail", "rebuild capture"]) {
            for command in [CHECK, DRAIN, CHECK] {
                assert_says(&complaint(project, command).await, &[fix]);
            }
        }
        repair(&projects).await;
    }
    assert_eq!(each(&projects[0].events(OUT), "data"), ["1", "2"]);
    assert_eq!(db.rows(PUBLISHED).await.concat(), ["outboxevent"; 2]);
}

#[tokio::test]
async fn partitions_fail_status_only_when_rows_come_or_go_unlogged() {
    let db = server(&[]).await;
    db.exec(
        "CREATE TABLE t (id int PRIMARY KEY, aggregate text DEFAULT 'k', payload json DEFAULT '1')
             PARTITION BY LIST (id);
         CREATE TABLE p1 PARTITION OF t FOR VALUES IN (1)",
    )
    .await;
    let projects = both(&db, "t", "").await;
    let [tail, capture] = &projects;
    db.exec("CREATE TABLE p2 PARTITION OF t FOR VALUES IN (2); INSERT INTO t VALUES (1), (2)")
        .await;
    db.exec("CREATE TABLE p3 (LIKE t INCLUDING ALL); ALTER TABLE t ATTACH PARTITION p3 FOR VALUES IN (3)")
        .await;
    db.exec("INSERT INTO t VALUES (3)").await;
    for project in &projects {
        project.run(CHECK).await.ok();
        project.drain().await;
    }

    db.exec(
        "CREATE TABLE p4 (LIKE t INCLUDING ALL); INSERT INTO p4 VALUES (4);
         ALTER TABLE t ATTACH PARTITION p4 FOR VALUES IN (4)",
    )
    .await;
    for project in &projects {
        assert_says(&complaint(project, CHECK).await, &["p4 was attached"]);
        project.drain().await;
        assert_says(&complaint(project, CHECK).await, &["p4 was attached"]);
    }
    repair(&projects).await;
    assert!(each(&tail.events(OUT), "id").contains(&"4".to_owned()));

    db.exec("ALTER TABLE t DETACH PARTITION p1").await;
    tail.run(CHECK).await.ok();
    assert_says(
        &complaint(capture, CHECK).await,
        &["p1 was detached", "rebuild"],
    );
    repair(&projects).await;

    db.exec("ALTER TABLE p2 SET UNLOGGED").await;
    for project in &projects {
        for command in [CHECK, DRAIN] {
            assert_says(
                &complaint(project, command).await,
                &["ALTER TABLE p2 SET LOGGED"],
            );
        }
    }
    db.exec("ALTER TABLE p2 SET LOGGED").await;
    for project in &projects {
        assert_says(
            &complaint(project, DRAIN).await,
            &["changes may be missing"],
        );
    }
    repair(&projects).await;
}

#[tokio::test]
async fn generated_columns_under_full_identity_do_not_break_the_applications_writes() {
    let db = server_of("18", &[]).await;
    db.exec(
        "CREATE TABLE t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED);
         CREATE TABLE v (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) VIRTUAL);
         ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE v REPLICA IDENTITY FULL",
    )
    .await;
    let stored = named(
        "stored",
        &(db.source() + "capture = ['t']\npublication = 'p'"),
    );
    stored.drain().await;
    db.exec(WRITE).await;
    // As an earlier release or pg_upgrade leaves it.
    db.exec("ALTER PUBLICATION p SET (publish_generated_columns = none)")
        .await;
    assert_says(
        &complaint(&stored, CHECK).await,
        &["publish_generated_columns"],
    );
    stored.run(&["doctor"]).await.ok();
    stored.drain().await;
    db.exec(WRITE).await;
    let events = stored.events(OUT);
    assert_eq!(events[1]["data"]["before"].to_string(), r#"{"id":9}"#);
    assert_eq!(events[1]["data"]["after"].to_string(), r#"{"id":9}"#);

    let computed = named("virtual", &(db.source() + "capture = ['v']"));
    for command in [DRAIN, &["doctor"]] {
        assert_says(
            &complaint(&computed, command).await,
            &["virtual", "IDENTITY DEFAULT"],
        );
    }
    assert_eq!(db.rows(PUBLISHED).await.concat(), ["t"]);
    db.exec("ALTER TABLE v REPLICA IDENTITY DEFAULT").await;
    computed.drain().await;
    db.exec("INSERT INTO v VALUES (1); UPDATE v SET id = 2")
        .await;
}

#[tokio::test]
async fn a_table_that_loses_its_key_or_its_reader_leaves_our_publication() {
    let db = server(&[]).await;
    db.exec("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE spare (id int PRIMARY KEY)")
        .await;
    let source = db.source() + "heartbeat = '200ms'\n";
    named("p", &format!("{source}capture = ['t', 'spare']"))
        .drain()
        .await;
    let project = named("p", &format!("{source}capture = ['t']"));
    let mut relay = streaming(&project).await;
    assert_eq!(db.rows(PUBLISHED).await.concat(), ["t"]);

    db.exec("ALTER TABLE t DROP CONSTRAINT t_pkey").await;
    until(&db, "SELECT count(*) = 0 FROM pg_publication_tables").await;
    db.exec(WRITE).await;
    relay.wait().await.fails_with(&["no primary key"]);
    db.exec("ALTER TABLE t ADD PRIMARY KEY (id)").await;
    assert_says(&complaint(&project, DRAIN).await, &["commitpost rebuild p"]);
}

#[tokio::test]
async fn a_shared_publication_is_not_widened_over_a_table_with_no_key() {
    let db = server(&[]).await;
    db.exec("CREATE TABLE t (id int, aggregate text, payload json); CREATE TABLE keyed (id int PRIMARY KEY)")
        .await;
    let source = db.source() + "publication = 'shared'\n";
    named("tail", &format!("{source}table = 't'")).drain().await;
    let capture = named("capture", &format!("{source}capture = ['keyed']"));
    for command in [DRAIN, &["doctor"]] {
        assert_says(
            &complaint(&capture, command).await,
            &["no usable replica identity"],
        );
    }
    db.exec(WRITE).await;
}
