//! What the stream makes of each kind of change.

use std::collections::HashSet;

use commitpost_testkit::eventually;
use serde_json::json;

use super::{FILE, Rig, story, version};
use crate::support::each;

#[tokio::test]
async fn each_kind_of_change_is_a_versioned_event() {
    let rig = Rig::to_file(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (7, 'old')",
    )
    .await;
    let mut events = rig.drain().await;
    rig.db
        .exec(
            "INSERT INTO t VALUES (1, 'a'); UPDATE t SET v = NULL WHERE id = 1; \
             UPDATE t SET id = 2 WHERE id = 1; DELETE FROM t WHERE id = 7; TRUNCATE t",
        )
        .await;
    rig.db
        .exec("BEGIN; INSERT INTO t VALUES (9, 'undone'); ROLLBACK")
        .await;
    events.extend(rig.drain().await);

    let expected = [
        "snapshot 7",
        "insert 1",
        "update 1",
        "delete 1",
        "insert 2",
        "delete 7",
        "truncate",
    ];
    assert_eq!(story(&events), expected);
    let update = json!({"op": "update", "before": null, "after": {"id": 1, "v": null}});
    assert_eq!(events[2]["data"], update);
    assert_eq!(
        events[3]["data"],
        json!({"op": "delete", "before": {"id": 1}, "after": null})
    );
    assert_eq!(events[3]["tombstone"], true);
    assert_eq!(each(&events, "aggregatetype"), ["public.t"; 7]);
    assert_eq!(HashSet::<String>::from_iter(each(&events, "id")).len(), 7);
    let ordinals = Vec::from_iter(events.iter().map(|event| version(event) as u32));
    assert_eq!(ordinals, [0, 1, 2, 3, 3, 4, 5]);
    assert!(events.is_sorted_by_key(version));
    assert_eq!(rig.drain().await.len(), 0);
}

#[tokio::test]
async fn a_second_reading_of_a_large_transaction_gives_the_same_events() {
    let rig = Rig::new(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 30000)",
    )
    .await;
    rig.configure(
        "capture = ['t']\nsnapshot = 'never'\nslot = 'read'",
        &[FILE],
    );
    rig.drain().await;
    // Several times what the relay's buffer holds.
    rig.db.exec("DELETE FROM t").await;
    let keep = "SELECT pg_copy_logical_replication_slot('read', 'kept');
        CREATE TABLE kept AS TABLE commitpost.state";
    rig.db.exec(keep).await;
    let events = rig.drain().await;
    assert_eq!(events.len(), 30_000);

    // As if the relay had died before it stored any progress.
    let active = "SELECT 1 FROM pg_replication_slots WHERE active";
    let is_free = async || rig.db.rows(active).await.is_empty();
    eventually("the slot is free", is_free).await;
    let rewind = "SELECT pg_drop_replication_slot('read');
        SELECT pg_copy_logical_replication_slot('kept', 'read');
        TRUNCATE commitpost.state;
        INSERT INTO commitpost.state TABLE kept";
    rig.db.exec(rewind).await;
    assert!(events == rig.drain().await);
}

#[tokio::test]
async fn quoted_names_composite_keys_and_column_lists_work() {
    let rig = Rig::new(
        r#"CREATE SCHEMA "My.App";
           CREATE TABLE "My.App"."Order ""Lines""" ("No" int, "Größe" text, "select" int, secret text,
               twice int GENERATED ALWAYS AS ("select" * 2) STORED, PRIMARY KEY ("Größe", "No"));
           CREATE TABLE "Mixed" (id int NOT NULL UNIQUE, a int, b int);
           ALTER TABLE "Mixed" REPLICA IDENTITY USING INDEX "Mixed_id_key";
           INSERT INTO "My.App"."Order ""Lines""" VALUES (1, 'x''"', 3, 'hush');"#,
    )
    .await;
    let lists = r#"capture = ['"My.App"."Order ""Lines"""', 'public.Mixed']
        exclude_columns = ['"Order ""Lines""".secret']
        include_columns = ['public."Mixed".b']"#;
    rig.configure(lists, &[FILE]);
    let mut events = rig.drain().await;
    let changes = r#"UPDATE "My.App"."Order ""Lines""" SET secret = 'hush!'; INSERT INTO "Mixed" VALUES (1, 2, 3)"#;
    rig.db.exec(changes).await;
    rig.project.run(&["snapshot", "\"Mixed\""]).await.ok();
    events.extend(rig.drain().await);

    let line = json!({"No": 1, "Größe": "x'\"", "select": 3});
    let rows = Vec::from_iter(events.iter().map(|event| &event["data"]["after"]));
    let mixed = json!({"id": 1, "b": 3});
    assert_eq!(rows, [&line, &line, &mixed, &mixed]);
    assert_eq!(events[1]["subject"], r#"["x'\"",1]"#);
    assert_eq!(events[1]["aggregatetype"], r#""My.App"."Order ""Lines""""#);
    assert_eq!(events[2]["aggregatetype"], "public.Mixed");
}

#[tokio::test]
async fn a_schema_change_is_announced_once_between_the_rows_on_each_side() {
    let rig = Rig::to_file(
        "CREATE TABLE t (id int PRIMARY KEY, a int); ALTER TABLE t REPLICA IDENTITY FULL",
    )
    .await;
    rig.drain().await;
    rig.db
        .exec(
            "INSERT INTO t VALUES (1, 10); ALTER TABLE t ADD b boolean; INSERT INTO t VALUES (2, 20, true); \
             ALTER TABLE t DROP a; ALTER TABLE t RENAME id TO no; INSERT INTO t VALUES (3, false); \
             ANALYZE t; CREATE INDEX ON t (b); INSERT INTO t VALUES (4, false)",
        )
        .await;
    let events = rig.drain().await;
    assert_eq!(
        story(&events),
        [
            "insert 1", "schema", "insert 2", "schema", "insert 3", "insert 4"
        ]
    );
    assert_eq!(events[0]["data"]["after"], json!({"id": 1, "a": 10}));
    assert_eq!(
        events[2]["data"]["after"],
        json!({"id": 2, "a": 20, "b": true})
    );
    assert_eq!(events[4]["data"]["after"], json!({"no": 3, "b": false}));
    let columns = json!([{"name": "no", "type": "integer"}, {"name": "b", "type": "boolean"}]);
    assert_eq!(events[3]["data"]["columns"], columns);

    rig.db.exec("DELETE FROM t WHERE no = 4").await;
    assert_eq!(story(&rig.drain().await), ["delete 4"]);
}

#[tokio::test]
async fn a_partitioned_table_has_one_name_and_a_rebuild_covers_what_the_log_omits() {
    let rig = Rig::new(
        "CREATE TABLE t (id int, zone text, v int, PRIMARY KEY (id, zone)) PARTITION BY LIST (zone);
         CREATE TABLE t_a PARTITION OF t FOR VALUES IN ('a');
         CREATE TABLE t_b (v int, zone text NOT NULL, id int NOT NULL);
         ALTER TABLE t ATTACH PARTITION t_b FOR VALUES IN ('b');
         INSERT INTO t VALUES (1, 'a', 10), (2, 'a', 20), (3, 'b', 30)",
    )
    .await;
    rig.copy()
        .await
        .exec("CREATE TABLE t (id int, zone text, v int, PRIMARY KEY (id, zone))")
        .await;
    rig.configure("capture = ['t']", &[FILE, &rig.mirror()]);
    let mut events = rig.drain().await;
    rig.db
        .exec(
            "UPDATE t SET zone = 'b' WHERE id = 1; CREATE TABLE t_c PARTITION OF t FOR VALUES IN ('c'); \
             INSERT INTO t_c VALUES (4, 'c', 40)",
        )
        .await;
    events.extend(rig.drain().await);
    assert_eq!(
        story(&events[3..]),
        [
            r#"delete [1,"a"]"#,
            r#"insert [1,"b"]"#,
            r#"insert [4,"c"]"#
        ]
    );
    assert_eq!(each(&events, "aggregatetype"), ["public.t"; 6]);
    rig.assert_mirrored("t").await;

    rig.db
        .exec("TRUNCATE t_a; ALTER TABLE t DETACH PARTITION t_b")
        .await;
    let doctor = rig.project.run(&["doctor"]).await.ok();
    assert!(doctor.stdout.contains("detached"), "{}", doctor.stdout);
    rig.project.run(&["rebuild"]).await.ok();
    assert_eq!(
        story(&rig.drain().await),
        [r#"snapshot [4,"c"]"#, "rebuild"]
    );
    rig.assert_mirrored("t").await;
}

#[tokio::test]
async fn a_table_that_cannot_be_captured_is_refused_unpublished_with_its_fix() {
    let rig = Rig::new(
        r#"CREATE TABLE "No Key" (id int); CREATE TABLE bare (v text);
           CREATE TABLE nothing (id int PRIMARY KEY); ALTER TABLE nothing REPLICA IDENTITY NOTHING;
           CREATE TABLE later (id int PRIMARY KEY DEFERRABLE);
           CREATE TABLE only_unique (id int NOT NULL UNIQUE);
           CREATE UNLOGGED TABLE fleeting (id int PRIMARY KEY);
           CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY HASH (id);
           CREATE TABLE part PARTITION OF parted FOR VALUES WITH (MODULUS 1, REMAINDER 0);
           ALTER TABLE part REPLICA IDENTITY NOTHING;
           CREATE TABLE t (id int PRIMARY KEY, v int); CREATE VIEW v AS TABLE t"#,
    )
    .await;
    let run = async |source: &str, words: &[&str]| {
        rig.configure(source, &[FILE]);
        let output = rig.project.run(&["run", "--drain"]).await.fails_with(words);
        let made = "SELECT (SELECT count(*) FROM pg_publication) + (SELECT count(*) FROM pg_replication_slots)";
        assert_eq!(rig.db.number(made).await, 0);
        output.stderr
    };
    run("capture = ['absent']", &["no table absent"]).await;
    run("capture = ['v']", &["not a table"]).await;
    run("capture = []", &["names no table"]).await;
    run("capture = ['\"t']", &["`capture`"]).await;
    run("capture = ['t']\nmode = 'poll'", &["mode = \"log\""]).await;
    run(
        "capture = ['t']\nexclude_columns = ['t.id']",
        &["t.id", "key"],
    )
    .await;
    run(
        "capture = ['t']\nexclude_columns = ['t.secrte']",
        &["t.secrte", "no column"],
    )
    .await;
    run("capture = ['parted', 'part']", &["a partition of"]).await;

    let all = "capture = ['t', 'No Key', 'bare', 'nothing', 'later', 'only_unique', 'fleeting', 'parted']";
    let refusals = run(all, &["ALTER TABLE"]).await;
    let fixes = refusals
        .lines()
        .filter_map(|line| Some(&line[line.find("ALTER TABLE")?..]));
    let fixes = Vec::from_iter(fixes);
    assert_eq!(fixes.len(), 7, "{refusals}");
    rig.db.exec(&fixes.concat()).await;
    rig.drain().await;
    rig.db
        .exec("INSERT INTO parted VALUES (1); UPDATE parted SET id = 2")
        .await;
    assert_eq!(
        story(&rig.drain().await),
        ["insert 1", "delete 1", "insert 2"]
    );
    rig.project
        .run(&["snapshot", "part"])
        .await
        .fails_with(&["no pipeline captures"]);
}
