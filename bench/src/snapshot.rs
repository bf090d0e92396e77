//! The snapshot of a business table beside Debezium's, and the memory that capture takes.

use std::{process::Stdio, time::Instant};

use commitpost_testkit::{Postgres, Process, tokio_postgres::Client};

use crate::{
    debezium::{self, Targets},
    progress::Progress,
    relay::{LIMIT, Relay},
    report::{Report, megabytes, per_second},
    workload,
};

const SOURCE: &str = "capture = ['customers']";
const TARGETS: Targets = Targets {
    rate: Some(8.0),
    cpu: None,
    megabytes: 64.0,
};

async fn customers(rows: usize) -> (Postgres, Client, Relay) {
    let (postgres, client) = workload::postgres().await;
    let fill = include_str!("snapshot.sql").replace("{rows}", &rows.to_string());
    client.batch_execute(&fill).await.unwrap();
    workload::settle(&client).await;
    let relay = Relay::to_stdout(&postgres.url(), SOURCE);
    (postgres, client, relay)
}

pub async fn beside_debezium(report: &mut Report) {
    let rows = report.size(1_000_000, "rows");
    let (postgres, _client, relay) = customers(rows).await;
    let (ours, stdout) = Progress::to_pipe(&mut relay.command(&["run"]), rows).await;
    let events = stdout.events();
    let ids = events.map(|(event, _)| event["data"]["after"]["id"].as_u64());
    assert!(ids.eq((1..=rows as u64).map(Some)), "each row came once");
    let mut theirs = None;
    if report.wants_peers() {
        let mut debezium = debezium::postgres(postgres.port()).await;
        debezium.args([
            "snapshot.mode=initial",
            "table.include.list=public.customers",
        ]);
        theirs = Some(Progress::to_pipe(&mut debezium, rows).await.0);
    }
    debezium::compare(report, &ours, theirs.as_ref(), TARGETS);
}

pub async fn large(report: &mut Report) {
    let rows = report.size(10_000_000, "rows");
    let (_postgres, _client, relay) = customers(rows).await;
    drain(report, &relay, "First load", rows).await;
}

/// A snapshot in chunks, and then one transaction that deletes every row.
pub async fn later(report: &mut Report) {
    let rows = report.size(2_000_000, "rows");
    let (postgres, client, _) = customers(rows).await;
    let relay = Relay::to_stdout(&postgres.url(), &format!("{SOURCE}\nsnapshot = 'never'"));
    relay.drain().await;
    relay.run(&["snapshot", "customers"]).await;
    drain(report, &relay, "In chunks", rows).await;
    client.batch_execute("DELETE FROM customers").await.unwrap();
    drain(report, &relay, "One `DELETE`", rows).await;
}

/// The whole process is timed, and its output is discarded.
async fn drain(report: &mut Report, relay: &Relay, what: &str, rows: usize) {
    let started = Instant::now();
    let mut process = Process::spawn_to(&mut relay.command(&["run", "--drain"]), Stdio::null());
    let log = process.wait_within(LIMIT).await.ok().stderr;
    let rate = per_second(rows, started.elapsed());
    assert!(log.contains(&format!("after {rows} deliveries")), "{log}");
    report.rate(&format!("{what}: rows/s"), rate);
    let peak = megabytes(process.usage());
    report
        .cost(&format!("{what}: memory, MB"), peak)
        .at_most(TARGETS.megabytes);
}
