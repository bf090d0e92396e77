//! Databases whose encoding is not UTF-8.

use super::{named, server};
use crate::{
    db::Session,
    support::{OUT, Project, each, url},
};

/// The lines of a source for a new database with this encoding, and a session in it.
async fn database(server_url: &str, encoding: &str) -> (String, Session) {
    let create = format!("CREATE DATABASE \"{encoding}\" ENCODING '{encoding}' TEMPLATE template0");
    Session::open(server_url).await.unwrap().exec(&create).await;
    let address = format!("{}/{encoding}", server_url.rsplit_once('/').unwrap().0);
    Project::empty().run(&["init", &address]).await.ok();
    let session = Session::open(&address).await.unwrap();
    (url(&address) + "mode = 'log'\n", session)
}

async fn dead_letters(session: &Session, pipeline: &str) -> usize {
    let letters = format!(
        "SELECT 1 FROM commitpost.parked WHERE scope = '{pipeline}' AND error LIKE '%UTF-8%'"
    );
    session.rows(&letters).await.len()
}

#[tokio::test]
async fn an_outbox_row_that_is_not_utf8_is_parked_alone() {
    let db = server(&[]).await;
    let (source, session) = database(&db.url(), "SQL_ASCII").await;
    session
        .exec("CREATE TABLE t (id serial, aggregate text, payload text, tombstone bool, note text)")
        .await;
    let sources = [source.clone(), source + "table = 't'"];
    let projects = |path: &str| {
        [0, 1].map(|n| {
            (
                format!("{path}{n}"),
                named(&format!("{path}{n}"), &sources[n]),
            )
        })
    };
    let (streams, backlogs) = (projects("stream"), projects("backlog"));
    for (_, project) in &streams {
        project.drain().await;
    }
    let rows = r#"(VALUES ('a', '"Müller"'), ('b', E'"M\xfcller"'), ('c', '3')) v (key, payload)"#;
    session
        .exec(&format!(
            "INSERT INTO commitpost.outbox (aggregate_type, aggregate_id, event_type, payload)
             SELECT 'order', key, 'Set', payload::json FROM {rows};
             INSERT INTO t (aggregate, payload, tombstone, note) SELECT key, payload, false, E'\\xfc' FROM {rows}"
        ))
        .await;
    for (name, project) in streams.iter().chain(&backlogs) {
        project.run(&["run", "--drain"]).await;
        assert_eq!(
            each(&project.events(OUT), "data"),
            ["Müller", "3"],
            "{name}"
        );
        assert_eq!(dead_letters(&session, name).await, 1, "{name}");
    }
    for ((_, stream), (_, backlog)) in streams.iter().zip(&backlogs) {
        assert_eq!(stream.events(OUT), backlog.events(OUT));
    }
}

#[tokio::test]
async fn a_captured_row_that_is_not_utf8_is_parked_alone() {
    let db = server(&[]).await;
    let (source, session) = database(&db.url(), "SQL_ASCII").await;
    // The first chunk of a snapshot ends at the 128th row, whose key is not UTF-8.
    session
        .exec(
            r"CREATE TABLE t (id text PRIMARY KEY, v text, hidden text);
              INSERT INTO t SELECT to_char(n, 'FM000') || CASE n WHEN 128 THEN E'\xfc' ELSE '' END, 'ü'
              FROM generate_series(1, 130) n",
        )
        .await;
    let project = named(
        "p",
        &(source + "capture = ['t']\nexclude_columns = ['t.hidden']"),
    );
    project.run(&["run", "--drain"]).await;
    assert_eq!(project.events(OUT).len(), 129);
    project.run(&["snapshot", "t"]).await.ok();
    project.run(&["run", "--drain"]).await;
    assert_eq!(project.events(OUT).len(), 258);

    session
        .exec(r"INSERT INTO t VALUES ('bad', E'\xfc', NULL), ('good', 'ü', E'\xfc')")
        .await;
    project.run(&["run", "--drain"]).await;
    let events = project.events(OUT).split_off(258);
    assert_eq!(each(&events, "subject"), ["good"]);
    assert_eq!(events[0]["data"]["after"]["v"], "ü");
    assert_eq!(dead_letters(&session, "p").await, 2);
}

#[tokio::test]
async fn a_message_is_read_in_the_databases_encoding_or_as_utf8_bytes() {
    let db = server(&[]).await;
    for (encoding, names) in [("LATIN1", ["Müller", "Åsa"]), ("WIN1252", ["5 €", "Š"])] {
        let (source, session) = database(&db.url(), encoding).await;
        let project = named("p", &(source + "message_prefix = 'outbox'"));
        project.drain().await;
        for (name, form) in names.into_iter().zip(["", ", 'UTF8'"]) {
            let convert = if form.is_empty() { "" } else { "convert_to" };
            session
                .exec(&format!(
                    "SELECT pg_logical_emit_message(true, 'outbox', {convert}(json_build_object('aggregate_type', \
                     'user', 'aggregate_id', 1, 'event_type', 'Named', 'payload', '{name}')::text{form}))"
                ))
                .await;
        }
        project.run(&["run", "--drain"]).await;
        assert_eq!(each(&project.events(OUT), "data"), names);
    }
}
