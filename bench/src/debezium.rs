//! Real Debezium, as `debezium/run` starts it, tuned for throughput and latency.

use std::process::Command;

use commitpost_testkit::{Process, command};

use crate::{
    progress::Progress,
    relay::LIMIT,
    report::{Report, megabytes},
};

const RUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/debezium/run");

const TUNED: [&str; 6] = [
    "max.batch.size=8192",
    "max.queue.size=32768",
    "poll.interval.ms=5",
    "record.processing.threads=2",
    "extended.headers.enabled=false",
    "statistics.metrics.enabled=false",
];
const TUNED_JVM: &str = "-XX:+UseParallelGC -Xms512m -Xmx512m";

/// The settings that route the rows of `public.outboxevent` as events.
pub const OUTBOX: [&str; 4] = [
    "snapshot.mode=no_data",
    "table.include.list=public.outboxevent",
    "transforms=outbox",
    "transforms.outbox.type=io.debezium.transforms.outbox.EventRouter",
];

/// With no connector yet. Further arguments are settings, as `name=value`.
pub async fn engine() -> Command {
    let mut install = Process::spawn(command(RUN).arg("--install"));
    install.wait_within(LIMIT).await.ok();
    let mut debezium = command(RUN);
    debezium.env("JAVA_OPTS", TUNED_JVM).args(TUNED);
    debezium.arg("topic.prefix=bench");
    debezium
}

/// With the PostgreSQL connector, on the slot and the publication `bench`.
pub async fn postgres(port: u16) -> Command {
    let mut debezium = engine().await;
    debezium.args([
        "connector.class=io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name=pgoutput",
        "slot.name=bench",
        "publication.name=bench",
        "database.hostname=127.0.0.1",
        &format!("database.port={port}"),
        "database.user=postgres",
        "database.dbname=postgres",
    ]);
    debezium
}

#[derive(Clone, Copy)]
pub struct Targets {
    /// The least ratios to a warm Debezium.
    pub rate: Option<f64>,
    pub cpu: Option<f64>,
    /// The most for commitpost.
    pub megabytes: f64,
}

/// Only the second half is judged, since a JVM that is still compiling would flatter us.
pub fn compare(report: &mut Report, ours: &Progress, theirs: Option<&Progress>, targets: Targets) {
    report.columns("commitpost", "Debezium");
    report
        .rate("Events/s, warm", ours.warm_rate())
        .beside(theirs.map(Progress::warm_rate))
        .ratio_at_least(targets.rate);
    report
        .rate("Events/s, from cold", ours.rate())
        .beside(theirs.map(Progress::rate));
    report
        .cost("CPU, µs an event, warm", ours.warm_cpu())
        .beside(theirs.map(Progress::warm_cpu))
        .ratio_at_least(targets.cpu);
    report
        .memory(ours.usage)
        .beside(theirs.map(|theirs| megabytes(theirs.usage)))
        .at_most(targets.megabytes);
}
