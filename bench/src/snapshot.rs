//! The snapshot of a business table beside Debezium's, and the memory that capture takes.

use std::{process::Stdio, time::Instant};

use commitpost_testkit::{Postgres, Process, eventually, tokio_postgres::Client};

use crate::{
    debezium::{self, Run},
    relay::{LIMIT, Relay},
    report::{Measure, Report, megabytes, per_second, quantile},
    workload,
};

const SOURCE: &str = "capture = ['customers']";
const ROUNDS: usize = 3;

async fn customers(rows: usize) -> (Postgres, Client, Relay) {
    let (postgres, client) = workload::postgres().await;
    let fill = include_str!("snapshot.sql").replace("{rows}", &rows.to_string());
    client.batch_execute(&fill).await.unwrap();
    workload::settle(&client).await;
    let relay = Relay::to_stdout(&postgres.url(), SOURCE);
    (postgres, client, relay)
}

async fn forget_readers(client: &Client) {
    let forget = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots; \
                  TRUNCATE commitpost.state, commitpost.relays";
    let forgotten = async || client.batch_execute(forget).await.is_ok();
    eventually("the slot is free", forgotten).await;
}

pub async fn beside_debezium(report: &mut Report) {
    let rows = report.scaled(1_000_000);
    let (postgres, client, relay) = customers(rows).await;
    let figures = |run: &Run| {
        let (cpu, peak) = (run.usage.cpu.as_secs_f64(), megabytes(run.usage.peak_rss));
        [run.rate(), cpu, peak]
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let run = Run::of(&mut relay.command(&["run"]), rows).await;
        if round == 0 {
            let ids = run
                .stdout
                .events()
                .map(|(event, _)| event["data"]["after"]["id"].as_u64());
            assert!(ids.eq((1..=rows as u64).map(Some)), "each row came once");
        }
        ours.push(figures(&run));
        report.sample_run(run.rate(), run.usage.cpu.as_secs_f64());
        drop(run);
        forget_readers(&client).await;
        if !report.wants_peers() {
            continue;
        }

        let mut debezium = debezium::postgres(&postgres).await;
        debezium.args([
            "snapshot.mode=initial",
            "table.include.list=public.customers",
        ]);
        theirs.push(figures(&Run::of(&mut debezium, rows).await));
        forget_readers(&client).await;
    }
    if !report.wants_peers() {
        return;
    }
    let [theirs, ours] = [("Debezium", theirs), ("commitpost", ours)].map(|(name, rounds)| {
        [
            (0, "rows/s", 0),
            (1, "CPU, s", 2),
            (2, "peak memory, MB", 1),
        ]
        .map(|(at, label, digits)| {
            let all = Vec::from_iter(rounds.iter().map(|round| round[at]));
            let median = quantile(&all, 0.5);
            report.figure(
                &format!("{name}, {label}"),
                format!("{median:.digits$} of {all:.digits$?}"),
            );
            median
        })
    });
    report.at_least("rate, commitpost / Debezium", ours[0] / theirs[0], 5.0);
    report.at_most("commitpost's peak memory, MB", ours[2], 64.0);
}

pub async fn large(report: &mut Report) {
    let rows = report.scaled(10_000_000);
    let (_postgres, _client, relay) = customers(rows).await;
    drain(report, &relay, "first load", rows).await;
}

/// A snapshot in chunks, and then one transaction that deletes every row.
pub async fn later(report: &mut Report) {
    let rows = report.scaled(2_000_000);
    let (postgres, client, _) = customers(rows).await;
    let relay = Relay::to_stdout(&postgres.url(), &format!("{SOURCE}\nsnapshot = 'never'"));
    relay.drain().await;
    relay.run(&["snapshot", "customers"]).await;
    drain(report, &relay, "backfill", rows).await;
    client.batch_execute("DELETE FROM customers").await.unwrap();
    drain(report, &relay, "one DELETE", rows).await;
}

/// The whole process is timed, and its output is discarded.
async fn drain(report: &mut Report, relay: &Relay, what: &str, rows: usize) {
    let started = Instant::now();
    let mut process = Process::spawn_to(&mut relay.command(&["run", "--drain"]), Stdio::null());
    let log = process.wait_within(LIMIT).await.ok().stderr;
    let rate = per_second(rows, started.elapsed());
    assert!(log.contains(&format!("after {rows} deliveries")), "{log}");
    report.figure(
        &format!("{what} of {rows} rows, rows/s"),
        format!("{rate:.0}"),
    );
    report.sample(&format!("{what}, rows/s"), Measure::Rate, rate);
    let peak = megabytes(process.usage().peak_rss);
    report.at_most(&format!("{what}, peak memory, MB"), peak, 64.0);
}
