//! What goes to standard error.

use commitpost_testkit::{HttpReceiver, Process, command};

use crate::{
    db::Db,
    monitoring::{FILE, picky},
    support::{OUT, Project, binary, json_lines, pipeline, url},
};

#[tokio::test]
async fn a_full_log_pipe_stops_neither_delivery_nor_the_exit() {
    let db = Db::sqlite().await;
    db.init().await;
    db.emit_many(10, 2).await;
    let project = Project::to_file(&db.source());
    let script = r#"mkfifo log; exec 3<>log; head -c 65536 /dev/zero >&3; exec "$0" run 2>&3"#;
    let mut bash = command("bash");
    bash.args(["-ec", script])
        .arg(binary())
        .current_dir(project.path(""));
    let mut relay = Process::spawn(&mut bash);
    project.until_events(OUT, 10).await;
    relay.terminate().await.ok();
}

#[tokio::test]
async fn a_flood_of_like_warnings_is_summed_up() {
    let db = Db::sqlite().await;
    db.init().await;
    db.emit_many(2000, 2000).await;
    let settings = "max_attempts = 1\nmax_event_size = 1";
    let project = Project::new(&pipeline("orders", settings, &db.source(), &[FILE]));
    let log = project.drain().await.stderr;
    let count = |line: &str| match line.split_once("(the last of ") {
        Some((_, rest)) => rest.split(' ').next().unwrap().parse().unwrap(),
        None => usize::from(line.contains("is a dead letter")),
    };
    assert_eq!(log.lines().map(count).sum::<usize>(), 2000, "{log}");
    assert!(log.lines().count() < 200, "{log}");
}

#[tokio::test]
async fn json_logs_name_the_pipeline_and_the_sink() {
    let db = Db::sqlite().await;
    let receiver = HttpReceiver::new(picky).await;
    let project = Project::new(&pipeline(
        "orders",
        "max_attempts = 1",
        &db.source(),
        &[&url(&receiver.url())],
    ));
    let drain = ["run", "--drain", "--log-format", "json"];
    let refused = json_lines(
        &project
            .run(&drain)
            .await
            .fails_with(&["commitpost init"])
            .stderr,
    );
    assert_eq!(
        [&refused[0]["level"], &refused[0]["pipeline"]],
        ["error", "orders"]
    );

    db.init().await;
    db.emit("a", "{\n\"poison\": \"\\\"\"}").await;
    let lines = json_lines(&project.run(&drain).await.ok().stderr);
    let warning = lines.iter().find(|line| line["level"] == "warn").unwrap();
    assert_eq!(
        [&warning["pipeline"], &warning["sink"]],
        ["orders", "webhook"]
    );
    assert!(
        warning["message"]
            .as_str()
            .unwrap()
            .contains("is a dead letter")
    );
    warning["time"]
        .as_str()
        .unwrap()
        .parse::<jiff::Timestamp>()
        .unwrap();
}

#[tokio::test]
async fn the_flag_or_rust_log_sets_the_level_and_no_library_logs() {
    let db = Db::postgres().await;
    db.init().await;
    let project = Project::to_file(&db.source());
    for (variable, flag, has_info) in [
        ("", &[][..], true),
        ("warn", &[], false),
        ("commitpost_relay=error", &[], false),
        ("hyper=debug", &[], true),
        ("trace", &[], true),
        ("warn", &["--log-level", "info"], true),
        ("", &["--log-level", "warn"], false),
    ] {
        let mut drain = project.command(&[&["run", "--drain"], flag].concat());
        let log = Process::run(drain.env("RUST_LOG", variable))
            .await
            .ok()
            .stderr;
        assert_eq!(
            log.contains(r#" INFO pipeline "orders": drained"#),
            has_info,
            "{variable}: {log}"
        );
        assert!(
            log.lines()
                .all(|line| line.contains(r#"pipeline "orders": "#)),
            "{log}"
        );
    }
}
