//! `import` and `format = "debezium"`, against the records of Debezium's MySQL connector.
//!
//! Each `recorded/*.jsonl` is what `bench/debezium/run` wrote on MySQL 8.4 with the `.properties` of
//! its name: it started after `setup.sql`, and `changes.sql` ran once it was streaming.

use std::fs;

use serde_json::Value;

use crate::{
    db::Db,
    support::{OUT, Project, json_lines},
};

const RECORDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/mysql/recorded");

fn recorded(name: &str) -> String {
    fs::read_to_string(format!("{RECORDED}/{name}")).unwrap()
}

/// Blanks what differs from run to run, and takes out the documented differences.
fn comparable(value: &mut Value) {
    let varying = [
        "ts_ms",
        "ts_us",
        "ts_ns",
        "server_id",
        "gtid",
        "file",
        "pos",
        "row",
        "thread",
        "__debezium.context.runId",
    ];
    match value {
        Value::Object(members) => {
            for (name, value) in members {
                match (name.as_str(), &*value) {
                    (name, _) if varying.contains(&name) => *value = Value::Null,
                    ("snapshot", last) if last == "last" => *value = "true".into(),
                    ("ts3", short) if short == "2024-02-29T12:00:00.12Z" => {
                        *value = "2024-02-29T12:00:00.120Z".into()
                    }
                    ("default", doubled) if doubled == "it''s" => *value = "it's".into(),
                    ("y", year) if year == 1900 => *value = 0.into(),
                    _ => comparable(value),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(comparable),
        _ => {}
    }
}

#[tokio::test]
async fn imported_connectors_deliver_what_debezium_did() {
    let mut db = Db::mysql().await;
    db.init().await;
    db.exec(&recorded("setup.sql")).await;
    let mut projects = Vec::new();
    for name in ["outbox", "strings", "schemas"] {
        let project = Project::empty();
        let settings = recorded(&format!("{name}.properties"));
        let settings = format!("{settings}name={name}\ndatabase.port={}\n", db.my().port());
        fs::write(project.path("connector.properties"), settings).unwrap();
        let import = [
            "import",
            "connector.properties",
            "--to",
            &format!("file://{OUT}"),
        ];
        let imported = project.run(&import).await.ok();
        assert!(
            imported.stderr.contains("before you stop Debezium"),
            "{imported:?}"
        );
        project.configure(&imported.stdout);
        project.drain().await;
        projects.push((name, project));
    }
    db.exec(&recorded("changes.sql")).await;
    for (name, project) in projects {
        project.drain().await;
        let (mut ours, mut theirs) = (
            project.events(OUT),
            json_lines(&recorded(&format!("{name}.jsonl"))),
        );
        ours.iter_mut().chain(&mut theirs).for_each(comparable);
        for (ours, theirs) in ours.iter().zip(&theirs) {
            let [ours, theirs] = [ours, theirs].map(|line| format!("{line:#}"));
            let lines = Vec::from_iter(ours.lines().zip(theirs.lines()));
            let differs = lines.iter().position(|(ours, theirs)| ours != theirs);
            let around = differs.map(|at| &lines[at.saturating_sub(6)..=at]);
            assert_eq!(around, None, "{name}: ours, then Debezium's");
        }
        assert_eq!(ours.len(), theirs.len(), "{name}");
    }
}
