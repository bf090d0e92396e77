//! Users' own tables, and an outbox with no table.

use serde_json::Value;

use super::{DEBEZIUM_TABLE, DROP_SLOT, once_free, row, server, streaming, tailing};
use crate::support::{OUT, Project, each, pipeline, url};

const TABLE: &str = "table = 'outboxevent'\n";

#[tokio::test]
async fn debeziums_table_gives_its_old_rows_in_order_and_then_rows_that_never_stayed() {
    let db = server(&[]).await;
    db.exec(DEBEZIUM_TABLE).await;
    db.exec(&(1..=1200).map(row).collect::<String>()).await;
    db.exec(&row(1201)).await;
    let project = tailing(&db, TABLE).await;
    db.exec(&(row(1202) + "DELETE FROM outboxevent")).await;
    project.drain().await;

    let events = project.events(OUT);
    let numbers: Vec<_> = (1..=1202).map(|n| n.to_string()).collect();
    assert_eq!(each(&events, "data"), numbers);
    let attributes = ["aggregatetype", "subject", "type"].map(|name| &events[1201][name]);
    assert_eq!(attributes, ["order", "k", "Set"]);
}

#[tokio::test]
async fn an_event_is_the_same_from_the_stream_from_a_backlog_and_from_polling() {
    let db = server(&[
        "datestyle = 'SQL, DMY'",
        "timezone = 'Asia/Tokyo'",
        "bytea_output = escape",
    ])
    .await;
    let exact = r#"{"n": 9007199254740993, "wide": 1234567890123456789012345678901234567890.5}"#;
    db.exec(
        "CREATE TABLE theirs (id bigint PRIMARY KEY, aggregate_id char(8), payload jsonb, \
         payload_bytes bytea, headers json, tombstone bool, created_at timestamptz, published bool)",
    )
    .await;
    let insert = format!(
        r#"INSERT INTO theirs VALUES
             (9007199254740993, 'k', '{exact}', NULL, '{{"a": "b"}}', true, now(), false),
             (9007199254740994, 'k', NULL, '\x00ff5c', NULL, false, '2001-02-03 04:05:06.7', false);
           INSERT INTO commitpost.outbox (aggregate_type, aggregate_id, event_type, payload,
             payload_bytes, headers, tombstone, schema_version) VALUES
             ('t', 'ü', 'E', '{exact}', NULL, '{{"a": "b"}}', true, 3),
             ('t', 'ü', 'E', NULL, '\x00ff5c', NULL, false, NULL)"#
    );
    let project = |name: &str, mode: &str, table: &str| {
        let source = format!("{}mode = {mode:?}\ntable = {table:?}", url(&db.url()));
        let name = format!("{name}_{}", table.len());
        Project::new(&pipeline(&name, "", &source, &[&url("stdout:")]))
    };
    let tables = ["theirs", "commitpost.outbox"];
    for table in tables {
        project("stream", "log", table).drain().await;
    }
    db.exec(&insert).await;
    for table in tables {
        let streamed = project("stream", "log", table).drain().await.stdout;
        assert!(
            streamed.contains(exact) && streamed.contains("AP9c"),
            "{streamed}"
        );
        assert_eq!(
            project("backlog", "log", table).drain().await.stdout,
            streamed
        );
        assert_eq!(
            project("poll", "poll", table).drain().await.stdout,
            streamed
        );
    }
}

#[tokio::test]
async fn rows_on_each_side_of_an_altered_or_partitioned_table_are_read_rightly() {
    let db = server(&[]).await;
    db.exec(
        "CREATE TABLE t (spare int, id int, aggregate text, payload json) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (2)",
    )
    .await;
    let project = tailing(&db, "table = 't'").await;
    db.exec("INSERT INTO t VALUES (0, 1, 'k', '1')").await;
    db.exec("ALTER TABLE t DROP spare; CREATE TABLE high PARTITION OF t DEFAULT")
        .await;
    db.exec("INSERT INTO t VALUES (2, 'k', '2')").await;
    let mut relay = streaming(&project).await;
    project.until_events(OUT, 2).await;
    db.exec("ALTER TABLE t ADD type text; INSERT INTO t VALUES (3, 'k', '3', 'New')")
        .await;
    project.until_events(OUT, 3).await;
    relay.terminate().await.ok();
    db.exec("INSERT INTO t VALUES (4, 'k', '4', 'New')").await;
    db.exec("ALTER TABLE t RENAME aggregate TO aggregate_id")
        .await;
    project.drain().await;

    let events = project.events(OUT);
    assert_eq!(each(&events, "data"), ["1", "2", "3", "4"]);
    assert_eq!(each(&events, "subject"), ["k"; 4]);
    assert_eq!(each(&events, "type"), ["event", "event", "New", "New"]);
}

#[tokio::test]
async fn a_key_that_the_log_leaves_out_stops_the_pipeline() {
    let db = server(&[]).await;
    db.exec(
        "CREATE TABLE t (id int, payload json, \
         aggregate text GENERATED ALWAYS AS (payload ->> 'key') STORED)",
    )
    .await;
    let project = tailing(&db, "table = 't'").await;
    db.exec(r#"INSERT INTO t VALUES (1, '{"key": "k"}')"#).await;
    project
        .run(&["run"])
        .await
        .fails_with(&["\"aggregate\"", "generated"]);
    assert_eq!(project.events(OUT).len(), 0);
}

#[tokio::test]
async fn a_generated_type_is_not_replaced_by_the_default() {
    let db = server(&[]).await;
    db.exec(
        "CREATE TABLE t (id int, aggregate text, payload json, \
         type text GENERATED ALWAYS AS (payload ->> 'type') STORED)",
    )
    .await;
    let project = tailing(&db, "table = 't'").await;
    db.exec(r#"INSERT INTO t VALUES (1, 'k', '{"type": "Paid"}')"#)
        .await;
    let refusal = project.run(&["run", "--drain"]).await;
    refusal.fails_with(&["\"type\"", "generated"]);
    assert_eq!(project.events(OUT).len(), 0);
}

#[tokio::test]
async fn a_table_whose_heirs_would_be_missed_is_refused() {
    let db = server(&[]).await;
    db.exec(&format!(
        "{DEBEZIUM_TABLE} CREATE TABLE heir () INHERITS (outboxevent)"
    ))
    .await;
    let project = Project::to_file(&(db.source() + TABLE));
    project
        .run(&["run"])
        .await
        .fails_with(&["inherit", "PARTITION BY"]);
}

#[tokio::test]
async fn committed_messages_are_events_and_what_is_not_one_is_parked() {
    let db = server(&[]).await;
    let project = tailing(&db, "message_prefix = 'outbox'\nslot = 's'").await;
    db.exec("SELECT pg_copy_logical_replication_slot('s', 'copy')")
        .await;
    let position = "SELECT value FROM commitpost.state WHERE name = 'postgres.position'";
    let position = crate::db::quote(&db.rows(position).await[0][0]);
    let emit = |transactional: bool, prefix: &str, content: &str| {
        format!("SELECT pg_logical_emit_message({transactional}, '{prefix}', '{content}');")
    };
    let ours = r#"{"aggregate_type": "order", "aggregate_id": 7, "event_type": "Placed",
        "aggregate_version": 4, "headers": {"tenant": "a"}, "payload": {"n": 9007199254740993}}"#;
    let theirs = r#"{"id": "e2", "aggregatetype": "order", "aggregateid": "7", "type": "Paid"}"#;
    db.exec(&format!("BEGIN; {} ROLLBACK", emit(true, "outbox", ours)))
        .await;
    let messages = [
        emit(true, "outbox", ours),
        emit(true, "other", ours),
        emit(true, "outbox", "not JSON"),
        emit(false, "outbox", ours),
        emit(true, "outbox", theirs),
    ];
    db.exec(&messages.concat()).await;
    project.drain().await;

    let events = project.events(OUT);
    assert_eq!(each(&events, "type"), ["Placed", "Paid"]);
    assert_eq!(each(&events, "subject"), ["7", "7"]);
    assert_eq!(each(&events, "previousversion"), ["3", "null"]);
    assert_eq!(
        events[0]["data"]["n"],
        Value::from(9_007_199_254_740_993_u64)
    );
    assert_eq!([&events[0]["tenant"], &events[1]["id"]], ["a", "e2"]);
    let parked = "SELECT error FROM commitpost.parked ORDER BY error LIKE '%transactional%'";
    let errors = db.rows(parked).await.concat();
    assert!(
        errors.len() == 2 && errors[1].contains("not transactional"),
        "{errors:?}"
    );

    // A second reading gives the very same events.
    once_free(&db, &format!("{DROP_SLOT} WHERE slot_name = 's'")).await;
    db.exec("SELECT pg_copy_logical_replication_slot('copy', 's')")
        .await;
    db.exec(&format!(
        "UPDATE commitpost.state SET value = {position} WHERE name LIKE 'postgres.%'"
    ))
    .await;
    project.drain().await;
    assert_eq!(project.events(OUT), [events.clone(), events].concat());
    assert_eq!(db.rows(parked).await.len(), 2);
}
