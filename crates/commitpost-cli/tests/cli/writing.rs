//! `init`, and what a plain `INSERT` into the outbox does.

use commitpost_testkit::Process;

use crate::{
    db::Db,
    support::{OUT, Project, each},
};

const ID: &str = "00000000-0000-4000-8000-000000000001";

/// An insert for the key `a` with further columns.
fn insert(db: &Db, columns: &str, values: &str) -> String {
    format!(
        "INSERT INTO {} (aggregate_type, aggregate_id, event_type, {columns}) \
         VALUES ('order', 'a', 'OrderChanged', {values})",
        db.table("outbox")
    )
}

/// Each delivered event as `previous>version`.
async fn chain(db: &Db) -> Vec<String> {
    let project = Project::to_file(&db.source());
    project.drain().await;
    let events = project.events(OUT);
    let versions = each(&events, "aggregateversion");
    let links = each(&events, "previousversion").into_iter().zip(versions);
    links.map(|(from, to)| format!("{from}>{to}")).collect()
}

on!(mysql, postgres, sqlite: init_is_safe_to_repeat_and_to_race);
async fn init_is_safe_to_repeat_and_to_race(db: Db) {
    let project = Project::to_file(&db.source());
    let racers = [(); 4].map(|()| Process::spawn(&mut project.command(&["init", &db.url()])));
    for mut racer in racers {
        racer.wait().await.ok();
    }
    db.emit("a", "1").await;
    project.drain().await;
    db.emit("a", "2").await;
    db.init().await;
    project.drain().await;

    let events = project.events(OUT);
    assert_eq!(each(&events, "aggregateversion"), ["1", "2"]);
    assert_eq!(events[0]["source"], events[1]["source"]);
}

on!(mysql, postgres, sqlite: printed_sql_does_what_init_does);
async fn printed_sql_does_what_init_does(db: Db) {
    let project = Project::to_file(&db.source());
    let printed = project.run(&["init", "--print", &db.url()]).await.ok();
    let scheme = format!("{}://", db.url().split_once(':').unwrap().0);
    let by_scheme = project.run(&["init", "--print", &scheme]).await.ok();
    assert_eq!(by_scheme.stdout, printed.stdout);
    let untouched = db.session().await.attempt(&db.insert("a", "1")).await;
    assert!(untouched.is_err(), "--print changed the database");

    // `DELIMITER` is for the tool that splits the script, and no part of SQL.
    let script = printed.stdout.replace("END//\nDELIMITER ;", "END;");
    db.exec(&script.replace("DELIMITER //", "")).await;
    db.emit("a", "1").await;
    assert_eq!(chain(&db).await, ["0>1"]);
    db.init().await;
}

on!(mysql, postgres, sqlite: rollbacks_and_skipped_inserts_burn_no_version);
async fn rollbacks_and_skipped_inserts_burn_no_version(db: Db) {
    db.init().await;
    let skip = match db.is_mysql() {
        true => " ON DUPLICATE KEY UPDATE event_id = event_id;",
        false => " ON CONFLICT DO NOTHING;",
    };
    let repeatable = insert(&db, "event_id", &format!("'{ID}'")) + skip;
    let plain = db.insert("a", "{}");
    db.exec(&repeatable).await;
    db.exec(&repeatable).await;
    db.exec(&format!("BEGIN; {plain} ROLLBACK")).await;
    db.exec(&format!(
        "BEGIN; {plain} SAVEPOINT s; {plain} ROLLBACK TO s; {repeatable} {plain} COMMIT"
    ))
    .await;
    db.exec(&plain).await;
    assert_eq!(chain(&db).await, ["0>1", "1>2", "2>3", "3>4"]);
}

on!(mysql, postgres, sqlite: one_statement_numbers_its_rows_in_order);
async fn one_statement_numbers_its_rows_in_order(db: Db) {
    db.init().await;
    let more = ", ('order', 'a', 'OrderChanged', '2'), ('order', 'a', 'OrderChanged', '3')";
    db.exec(&(insert(&db, "payload", "'1'") + more)).await;
    db.emit("a", "4").await;
    let project = Project::to_file(&db.source());
    project.drain().await;
    let events = project.events(OUT);
    assert_eq!(each(&events, "aggregateversion"), ["1", "2", "3", "4"]);
    assert_eq!(each(&events, "data"), ["1", "2", "3", "4"]);
}

on!(mysql, postgres, sqlite: a_supplied_version_may_skip_but_never_go_back);
async fn a_supplied_version_may_skip_but_never_go_back(db: Db) {
    db.init().await;
    let session = db.session().await;
    let versioned = |version| insert(&db, "aggregate_version", version);
    session.exec(&versioned("17")).await;
    for stale in ["17", "3", "0", "-1"] {
        let error = session.attempt(&versioned(stale)).await.unwrap_err();
        assert!(error.contains("version conflict"), "{error}");
    }
    db.emit("a", "{}").await;
    session.exec(&versioned("9007199254740993")).await;
    assert_eq!(chain(&db).await, ["0>17", "17>18", "18>9007199254740993"]);
}

on!(mysql, postgres, sqlite: an_event_cannot_be_changed);
async fn an_event_cannot_be_changed(db: Db) {
    db.init().await;
    db.emit("a", "1").await;
    let update = format!("UPDATE {} SET payload = '2'", db.table("outbox"));
    let error = db.session().await.attempt(&update).await.unwrap_err();
    assert!(error.contains("cannot be changed"), "{error}");
}

on!(mysql, postgres, sqlite: optional_columns_become_attributes);
async fn optional_columns_become_attributes(db: Db) {
    db.init().await;
    let columns = "event_id, schema_version, tombstone, headers, payload_bytes, content_type";
    let values = format!(r#"'{ID}', 3, true, '{{"tenant": "acme"}}', 'abc', 'application/avro'"#);
    db.exec(&insert(&db, columns, &values)).await;
    let project = Project::to_file(&db.source());
    project.drain().await;

    let mut event = project.events(OUT).remove(0);
    let event = event.as_object_mut().unwrap();
    let time = event.remove("time").unwrap();
    let time: jiff::Timestamp = time.as_str().unwrap().parse().unwrap();
    assert!(jiff::Timestamp::now().duration_since(time).as_mins() == 0);
    assert!(event.remove("source").unwrap().is_string());
    let expected = serde_json::json!({
        "specversion": "1.0", "id": ID, "type": "OrderChanged", "subject": "a",
        "aggregatetype": "order", "aggregateversion": "1", "previousversion": "0",
        "partitionkey": "a", "schemaversion": 3, "tombstone": true, "tenant": "acme",
        "datacontenttype": "application/avro", "data_base64": "YWJj",
    });
    assert_eq!(event, expected.as_object().unwrap());
}

on!(postgres: an_insert_does_not_read_the_history_of_its_aggregate);
async fn an_insert_does_not_read_the_history_of_its_aggregate(db: Db) {
    db.init().await;
    // Statistics of an empty table make the planner careless, and the trigger keeps its plans.
    db.exec("VACUUM ANALYZE").await;
    let inserts = db.insert("a", "{}").repeat(500);
    let read = "SELECT pg_stat_get_xact_tuples_returned('commitpost.outbox_late'::regclass)";
    let entries = db.number(&format!("BEGIN; {inserts} {read}; COMMIT")).await;
    assert!(entries < 2500, "500 inserts read {entries} index entries");
}

/// Makes a failing twin of every operator on the trigger's types, and of every function and type that
/// it names.
const DECOYS: &str = r"
    CREATE SCHEMA decoy;
    CREATE DOMAIN decoy.text AS int; CREATE DOMAIN decoy.uuid AS int; CREATE DOMAIN decoy.int4range AS int;
    DO $$ DECLARE it record; BEGIN
        FOR it IN
            SELECT proname, oidvectortypes(proargtypes) AS arguments, prorettype::regtype AS result
            FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace AND oidvectortypes(proargtypes) !~ 'any'
              AND (SELECT prosrc FROM pg_proc WHERE proname = 'outbox_stamp') ~ ('\m' || proname || '\(')
        LOOP
            EXECUTE format('CREATE FUNCTION decoy.%I(%s) RETURNS %s LANGUAGE plpgsql AS %L',
                           it.proname, it.arguments, it.result, 'BEGIN RAISE ''decoy''; END');
        END LOOP;
        FOR it IN
            SELECT oid, oprname, oprleft::regtype AS one, oprright::regtype AS other, oprresult::regtype AS result
            FROM pg_operator WHERE ARRAY[oprleft, oprright]::regtype[] <@ '{int4,int8,float8,text,uuid,xid8}'
        LOOP
            EXECUTE format('CREATE FUNCTION decoy.f%s(%s, %s) RETURNS %s LANGUAGE plpgsql AS %L',
                           it.oid, it.one, it.other, it.result, 'BEGIN RAISE ''decoy''; END');
            EXECUTE format('CREATE OPERATOR decoy.%s (LEFTARG = %s, RIGHTARG = %s, FUNCTION = decoy.f%s)',
                           it.oprname, it.one, it.other, it.oid);
        END LOOP;
    END $$";

on!(postgres: the_trigger_neither_uses_nor_changes_the_writers_settings);
async fn the_trigger_neither_uses_nor_changes_the_writers_settings(db: Db) {
    db.init().await;
    db.exec(DECOYS).await;
    let writer = db.session().await;
    writer.exec("SET search_path = decoy, pg_catalog").await;
    let decoy = writer.attempt("SELECT 1 + 1").await.unwrap_err();
    assert!(decoy.contains("decoy"), "{decoy}");

    let plain = db.insert("a", "{}");
    let full = insert(
        &db,
        "event_id, headers, schema_version",
        &format!("'{ID}', '{{}}', 1"),
    );
    let all = format!("BEGIN; {plain} {plain} {full}; SHOW enable_seqscan; COMMIT");
    assert_eq!(writer.rows(&all).await, [["on"]]);
    writer.exec(&plain).await;
    for (column, value, words) in [
        ("aggregate_version", "2", "version conflict"),
        ("schema_version", "-1", "negative"),
        ("headers", "'[]'", "JSON object"),
        ("payload, payload_bytes", "'1', ''", "not both"),
    ] {
        let refusal = writer
            .attempt(&insert(&db, column, value))
            .await
            .unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }

    db.exec("ALTER FUNCTION commitpost.outbox_stamp SET search_path = ''")
        .await;
    db.exec(&plain).await;
    assert_eq!(chain(&db).await, ["0>1", "1>2", "2>3", "3>4", "4>5"]);
}
