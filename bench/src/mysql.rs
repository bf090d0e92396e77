//! Draining the binlog beside Debezium's MySQL connector. Both read the same events of its own table.

use commitpost_testkit::{Mysql, Process};

use crate::{
    debezium::{self, Run},
    log::{assert_in_order, figures, sample, summarise},
    relay::{LIMIT, Pipe, Relay},
    report::Report,
};

const ROUNDS: usize = 3;

pub async fn run(report: &mut Report) {
    assert!(
        !Mysql::is_mariadb(),
        "set COMMITPOST_TEST_MYSQLD, as scripts/bench does"
    );
    let events = report.scaled(500_000);
    let server = Mysql::with(&[
        "--innodb-buffer-pool-size=1G",
        "--innodb-redo-log-capacity=1G",
    ])
    .await;
    let (client, relay) = (
        server.client().await,
        Relay::to_stdout(&server.url(), "mode = 'log'\ntable = 'outboxevent'"),
    );
    client.exec(include_str!("mysql.sql")).await;
    relay.run(&["init", &server.url()]).await;
    client
        .exec("CREATE TABLE origin LIKE commitpost_state")
        .await;

    // Debezium stores its position and its table's schema in files, of which each round gets a copy.
    let file = |name: &str| relay.dir.path().join(name);
    let connector = async |round: usize| {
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
        let (offsets, history) = (
            file(&format!("offsets{round}")),
            file(&format!("history{round}")),
        );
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
            Process::spawn_to(connector(0).await.arg("offset.flush.interval.ms=0"), writer);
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
                pipe.lines() > 0 && file("offsets0").exists()
            })
            .await;
        first.signal(commitpost_testkit::Signal::SIGTERM);
        first.wait_within(LIMIT).await;
    }
    relay.drain().await;
    client
        .exec("INSERT INTO origin SELECT * FROM commitpost_state")
        .await;
    client
        .exec(&format!("CALL fill_outboxevent({events})"))
        .await;

    let relay_url = server.url() + "?ssl-mode=DISABLED";
    let reader = Relay::to_stdout(&relay_url, "mode = 'log'\ntable = 'outboxevent'");
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        client
            .exec(
                "DELETE FROM commitpost_relays; REPLACE INTO commitpost_state SELECT * FROM origin",
            )
            .await;
        let run = Run::of(&mut reader.command(&["run"]), events).await;
        assert_in_order(&run);
        ours.push(figures(&run));
        sample(report, figures(&run));
        if !report.wants_peers() {
            continue;
        }
        for name in ["offsets", "history"] {
            std::fs::copy(file(&format!("{name}0")), file(&format!("{name}{round}"))).unwrap();
        }
        theirs.push(figures(&Run::of(&mut connector(round).await, events).await));
    }
    if !report.wants_peers() {
        return;
    }
    let [their_rate, _, their_cpu, _] = summarise(report, "Debezium", &theirs);
    let [rate, _, cpu, peak] = summarise(report, "commitpost", &ours);
    report.at_least("rate, commitpost / Debezium", rate / their_rate, 3.0);
    report.figure(
        "CPU, Debezium / commitpost",
        format!("{:.2}", their_cpu / cpu),
    );
    report.at_most("commitpost's peak memory, MB", peak, 64.0);
}
