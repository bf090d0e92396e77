//! Mistakes get a message with the cause and the fix, and no message has a password in it.

use commitpost_testkit::{Output, Process, free_port};

use crate::{
    db::Db,
    support::{OUT, Project, pipeline, url},
};

const SECRET: &str = "hunter2";

#[track_caller]
fn discreet(output: Output) -> Output {
    let text = format!("{}{}", output.stdout, output.stderr);
    assert!(!text.contains(SECRET), "{text}");
    output
}

const GOOD: &str = r#"
[pipelines.orders]
max_attempts = 5

[pipelines.orders.source]
url = "postgres://app:hunter2@127.0.0.1:1/shop"
mode = "poll"

[[pipelines.orders.sinks]]
url = "stdout:"
"#;

#[tokio::test]
async fn a_mistake_in_the_config_is_named_before_anything_connects() {
    let cases: &[(&str, &str, &[&str])] = &[
        (
            "max_attempts",
            "max_atempts",
            &["max_atempts", "`max_attempts`"],
        ),
        ("= 5", "= 0", &["orders", "max_attempts"]),
        ("= 5", "= 'many'", &["max_attempts", "whole number"]),
        ("= 5", "= 5\non_poison = 'drop'", &["on_poison", "hold"]),
        ("\"poll\"", "'pull'", &["mode", "poll", "log"]),
        ("mode =", "mdoe =", &["mdoe", "`mode`"]),
        ("stdout:", "carrier://pigeon", &["carrier", "nats://"]),
        ("\"stdout:\"", "'stdout:'\ntopics = 1", &["topics"]),
        ("postgres://", "postgress://", &["postgress", "postgres://"]),
        ("postgres://", "", &["scheme"]),
        ("hunter2@", "hunter2/x@", &["%2F"]),
        (
            "/shop\"",
            "/shop\"\nslot = 's'",
            &["`slot` needs mode = \"log\""],
        ),
        (":1/shop", ":port/shop", &["port"]),
        (
            "/shop",
            "/${COMMITPOST_TEST_UNSET}",
            &["COMMITPOST_TEST_UNSET"],
        ),
        ("/shop\"", "/shop", &["commitpost.toml", "line 6"]),
        (
            "[[pipelines.orders.sinks]]",
            "[pipelines.orders.sinks]",
            &["double brackets"],
        ),
        ("orders.sinks", "orders.sink", &["`sinks`"]),
        ("[pipelines.orders]", "[pipeline.orders]", &["`pipelines`"]),
        (GOOD, "", &["pipelines"]),
    ];
    for (right, wrong, words) in cases {
        let project = Project::new(&GOOD.replacen(right, wrong, 1));
        for command in ["run", "status", "doctor"] {
            discreet(project.run(&[command]).await).fails_with(words);
        }
    }
}

#[tokio::test]
async fn a_missing_config_file_says_what_to_do() {
    let project = Project::empty();
    let output = project.run(&["run"]).await;
    output.fails_with(&["commitpost.toml", "--from"]);
    let output = project.run(&["run", "-c", "other.toml"]).await;
    output.fails_with(&["other.toml"]);
}

on!(sqlite: a_config_saved_on_windows_with_variables_is_read);
async fn a_config_saved_on_windows_with_variables_is_read(db: Db) {
    db.init().await;
    db.emit("a", "{}").await;
    let sink = url("file://${NAME}");
    let config = pipeline("p", "# ${UNSET} in a comment", &url("${DB}"), &[&sink]);
    let project = Project::new(&format!("\u{feff}{}", config.replace('\n', "\r\n")));
    let name = r#"a"b\c'${d}"#;
    let mut drain = project.command(&["run", "--drain"]);
    drain.env("DB", db.url()).env("NAME", name);
    Process::run(&mut drain).await.ok();
    assert_eq!(project.events(name).len(), 1);
}

on!(mysql, postgres, sqlite: a_database_without_the_tables_points_to_init);
async fn a_database_without_the_tables_points_to_init(db: Db) {
    let project = Project::to_file(&db.source());
    for args in [&["run"][..], &["run", "--drain"], &["dead", "list"]] {
        project.run(args).await.fails_with(&["commitpost init"]);
    }
}

on!(mysql, postgres, sqlite: tables_from_a_newer_release_are_refused);
async fn tables_from_a_newer_release_are_refused(db: Db) {
    db.init().await;
    let migrations = db.table("migrations");
    let newer = format!("INSERT INTO {migrations} (version) VALUES (999)");
    db.exec(&newer).await;
    let project = Project::to_file(&db.source());
    for args in [&["run"][..], &["init", &db.url()]] {
        project.run(args).await.fails_with(&["999", "Upgrade"]);
    }
}

on!(postgres: a_wrong_login_is_named_without_the_password);
async fn a_wrong_login_is_named_without_the_password(mut db: Db) {
    db.init().await;
    db.exec("CREATE ROLE app LOGIN PASSWORD 'other'").await;
    let wrong_password = db.pg().url_as("app", SECRET);
    let wrong_database = db.pg().url_as("postgres", SECRET) + "x";
    for (address, cause) in [(wrong_password, "password"), (wrong_database, "postgresx")] {
        let project = Project::to_file(&url(&address));
        let ad_hoc = ["run", "--from", &address, "--to", "stdout:"];
        for args in [
            &["run"][..],
            &["init", &address],
            &["dead", "list"],
            &ad_hoc,
        ] {
            discreet(project.run(args).await).fails_with(&[cause]);
        }
        for args in [&["doctor"][..], &["status", "--json", "--check"]] {
            discreet(project.run(args).await).fails_with(&[]);
        }
    }
}

#[tokio::test]
async fn a_url_in_the_wrong_place_on_the_command_line_is_not_echoed() {
    let address = format!("postgres://app:{SECRET}@127.0.0.1:{}/shop", free_port());
    let project = Project::empty();
    for args in [
        &[address.as_str()][..],
        &["run", &address],
        &["run", "-c", &address],
        &["init", &address],
        &["init", &address, &address],
        &[
            "run", "--from", "stdout:", "--to", "stdout:", "--mode", &address,
        ],
    ] {
        discreet(project.run(args).await).fails_with(&[]);
    }
}

on!(postgres: the_grants_that_a_refusal_names_are_enough);
async fn the_grants_that_a_refusal_names_are_enough(mut db: Db) {
    db.exec(&format!("CREATE ROLE app LOGIN PASSWORD '{SECRET}'"))
        .await;
    let address = db.pg().url_as("app", SECRET);
    let project = Project::to_file(&url(&address));
    discreet(project.run(&["init", &address]).await).fails_with(&["GRANT CREATE", "--print"]);

    db.init().await;
    db.emit("a", "{}").await;
    let refusal = discreet(project.run(&["run"]).await).fails_with(&["permission denied"]);
    let grants = &refusal.stderr[refusal.stderr.find("GRANT USAGE").unwrap()..];
    let grants = grants.lines().next().unwrap();
    db.exec(&grants.replace("that_user", "app")).await;
    discreet(project.drain().await);
    assert_eq!(project.events(OUT).len(), 1);
}

on!(postgres: a_password_variable_is_taken_as_it_is);
async fn a_password_variable_is_taken_as_it_is(mut db: Db) {
    let password = "a%41/?#@: b";
    db.exec(&format!(
        "CREATE ROLE app SUPERUSER LOGIN PASSWORD '{password}'"
    ))
    .await;
    db.init().await;
    db.emit("a", "{}").await;
    let project = Project::to_file(&url(&db.pg().url_as("app", "${PASSWORD}")));
    let mut drain = project.command(&["run", "--drain"]);
    Process::run(drain.env("PASSWORD", password)).await.ok();
    assert_eq!(project.events(OUT).len(), 1);
}

on!(postgres: a_writer_needs_no_right_but_insert);
async fn a_writer_needs_no_right_but_insert(db: Db) {
    db.init().await;
    let grants = "CREATE ROLE app; GRANT USAGE ON SCHEMA commitpost TO app; \
                  GRANT INSERT ON commitpost.outbox TO app; SET ROLE app;";
    db.exec(&format!("{grants} {0} {0}", db.insert("a", "{}")))
        .await;
    assert_eq!(db.committed().await[1].version, 2);
}
