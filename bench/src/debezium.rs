//! Real Debezium, as `debezium/run` starts it, tuned for throughput and latency.

use std::{process::Command, time::Duration};

use commitpost_testkit::{Postgres, Process, Usage, command};

use crate::{
    relay::{Captured, LIMIT, Pipe},
    report::per_second,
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
pub async fn postgres(server: &Postgres) -> Command {
    let mut debezium = engine().await;
    debezium.args([
        "connector.class=io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name=pgoutput",
        "slot.name=bench",
        "publication.name=bench",
        "database.hostname=127.0.0.1",
        &format!("database.port={}", server.port()),
        "database.user=postgres",
        "database.dbname=postgres",
    ]);
    debezium
}

/// A program that was killed once it had written its lines.
pub struct Run {
    /// From its start, unlike the rates.
    pub usage: Usage,
    pub stdout: Captured,
}

impl Run {
    /// Runs Debezium or a relay until it has written `lines` lines to a pipe.
    pub async fn of(command: &mut Command, lines: usize) -> Self {
        let (pipe, writer) = Pipe::new();
        let mut process = Process::spawn_to(command, writer);
        // The command keeps the pipe open until it is given another.
        command.stdout(std::process::Stdio::null());
        let all = async {
            while pipe.lines() < lines {
                assert!(process.is_running(), "{}", process.stderr());
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(LIMIT, all).await.unwrap();
        let usage = process.usage();
        process.kill();
        let stdout = pipe.finish();
        assert_eq!(stdout.arrivals.len(), lines, "the number of lines");
        Self { usage, stdout }
    }

    /// Lines a second from the first to the last, which leaves out the JVM's start.
    pub fn rate(&self) -> f64 {
        self.rate_from(0)
    }

    /// The same over the second half, when the JVM is warm.
    pub fn warm_rate(&self) -> f64 {
        self.rate_from(self.stdout.arrivals.len() / 2)
    }

    fn rate_from(&self, first: usize) -> f64 {
        let arrivals = &self.stdout.arrivals[first..];
        per_second(arrivals.len(), arrivals[arrivals.len() - 1] - arrivals[0])
    }
}
