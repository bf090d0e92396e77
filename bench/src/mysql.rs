//! Draining the binlog beside Debezium's MySQL connector. Both read the same events of its own table.

use commitpost_testkit::{Mysql, Process};

use crate::{
    debezium::{self, Targets},
    log::assert_in_order,
    progress::Progress,
    relay::{LIMIT, Pipe, Relay},
    report::Report,
};

const TARGETS: Targets = Targets {
    rate: Some(3.0),
    cpu: None,
    megabytes: 64.0,
};

/// MySQL itself, with room enough that no checkpoint falls into a run.
pub async fn server(options: &[&str]) -> Mysql {
    assert!(
        !Mysql::is_mariadb(),
        "set COMMITPOST_TEST_MYSQLD, as scripts/bench does"
    );
    let room = [
        "--innodb-buffer-pool-size=1G",
        "--innodb-redo-log-capacity=1G",
    ];
    Mysql::with(&[&room, options].concat()).await
}

pub async fn run(report: &mut Report) {
    let (server, events) = (server(&[]).await, report.size(500_000, "events"));
    let (client, relay) = (
        server.client().await,
        Relay::to_stdout(&server.url(), "mode = 'log'\ntable = 'outboxevent'"),
    );
    client.exec(include_str!("mysql.sql")).await;
    relay.run(&["init", &server.url()]).await;

    // Debezium stores its position and its table's schema in files.
    let file = |name: &str| relay.dir.path().join(name);
    let connector = async || {
        let mut command = debezium::engine().await;
        command.args(debezium::OUTBOX).args([
            "connector.class=io.debezium.connector.mysql.MySqlConnector",
            "table.include.list=app.outboxevent",
            "database.hostname=127.0.0.1",
            "database.user=root",
            "database.server.id=7",
            "database.ssl.mode=disabled",
            "include.schema.changes=false",
            "offset.storage=org.apache.kafka.connect.storage.FileOffsetBackingStore",
            "schema.history.internal=io.debezium.storage.file.history.FileSchemaHistory",
        ]);
        let (offsets, history) = (file("offsets"), file("history"));
        command.arg(format!("database.port={}", server.port()));
        command.arg(format!(
            "offset.storage.file.filename={}",
            offsets.display()
        ));
        command.arg(format!(
            "schema.history.internal.file.filename={}",
            history.display()
        ));
        command
    };
    if report.wants_peers() {
        // It stores a position only with a record.
        let (pipe, writer) = Pipe::new();
        let mut first =
            Process::spawn_to(connector().await.arg("offset.flush.interval.ms=0"), writer);
        let streaming =
            "SELECT count(*) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
        first
            .until("Debezium streams", async || {
                client.exec(streaming).await[0][0] != "0"
            })
            .await;
        client.exec("CALL fill_outboxevent(1)").await;
        first
            .until("it has stored a position", async || {
                pipe.lines() > 0 && file("offsets").exists()
            })
            .await;
        first.signal(commitpost_testkit::Signal::SIGTERM);
        first.wait_within(LIMIT).await;
    }
    relay.drain().await;
    client
        .exec(&format!("CALL fill_outboxevent({events})"))
        .await;

    let relay_url = server.url() + "?ssl-mode=DISABLED";
    let reader = Relay::to_stdout(&relay_url, "mode = 'log'\ntable = 'outboxevent'");
    let (ours, stdout) = Progress::to_pipe(&mut reader.command(&["run"]), events).await;
    assert_in_order(&stdout);
    let mut theirs = None;
    if report.wants_peers() {
        theirs = Some(Progress::to_pipe(&mut connector().await, events).await.0);
    }
    debezium::compare(report, &ours, theirs.as_ref(), TARGETS);
}
