//! Tailing PostgreSQL's log beside Debezium. Both read copies of one slot, on Debezium's own table.

use std::{
    collections::HashMap,
    fs,
    process::Command,
    time::{Duration, Instant, UNIX_EPOCH},
};

use commitpost_testkit::{Postgres, Process, eventually, tokio_postgres::Client};
use serde_json::Value;

use crate::{
    debezium::{self, Run},
    relay::{Pipe, Relay},
    report::{Measure, Report, megabytes, quantile},
    workload,
};

pub const SOURCE: &str =
    "mode = 'log'\ntable = 'outboxevent'\nslot = 'bench'\npublication = 'bench'";

const ROUNDS: usize = 3;
const WARM_UP: f64 = 10.0;
const MEASURED: f64 = 15.0;
const INSERT: &str = "\\set n random(1, 500000)\nINSERT INTO outboxevent VALUES \
    (gen_random_uuid(), 'order', (:n::int % 10000)::text, 'OrderConfirmed', payload(:n)::jsonb);";

/// A server with Debezium's table, and a slot `origin` from before any of its rows.
pub struct Arena {
    pub postgres: Postgres,
    pub client: Client,
}

impl Arena {
    pub async fn new() -> Self {
        let (postgres, client) = workload::postgres().await;
        let arena = Self { postgres, client };
        arena.exec(include_str!("log.sql")).await;
        let slot = "SELECT pg_create_logical_replication_slot('origin', 'pgoutput')";
        arena.exec(slot).await;
        arena
    }

    pub async fn exec(&self, sql: &str) {
        self.client.batch_execute(sql).await.unwrap();
    }

    /// Commits events of 256 bytes over 10,000 keys, `together` in each transaction.
    pub async fn fill(&self, events: usize, together: usize) {
        let fill = format!("CALL fill_outboxevent({events}, {together})");
        self.exec(&fill).await;
        workload::settle(&self.client).await;
    }

    /// Makes the slot `bench` anew as a copy of `origin`, and forgets the last relay.
    pub async fn rewind(&self) {
        self.replace_slot("pg_copy_logical_replication_slot('origin', 'bench')")
            .await;
    }

    async fn replace_slot(&self, call: &str) {
        let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots \
                    WHERE slot_name = 'bench'";
        let dropped = async || self.client.batch_execute(drop).await.is_ok();
        eventually("the slot is free", dropped).await;
        self.exec("TRUNCATE commitpost.state, commitpost.relays")
            .await;
        self.exec(&format!("SELECT {call}")).await;
    }

    pub async fn debezium(&self) -> Command {
        let mut command = debezium::postgres(&self.postgres).await;
        command.args(debezium::OUTBOX);
        command
    }
}

pub async fn batched(report: &mut Report) {
    let Some((speed, cpu, peak)) = compare(report, report.scaled(500_000), 100).await else {
        return;
    };
    report.at_least("rate, commitpost / Debezium", speed, 2.5);
    report.at_least("CPU, Debezium / commitpost", cpu, 8.0);
    report.at_most("commitpost's peak memory, MB", peak, 40.0);
}

pub async fn single(report: &mut Report) {
    let Some((speed, cpu, peak)) = compare(report, report.scaled(100_000), 1).await else {
        return;
    };
    report.figure("rate, commitpost / Debezium", format!("{speed:.2}"));
    report.figure("CPU, Debezium / commitpost", format!("{cpu:.2}"));
    report.at_most("commitpost's peak memory, MB", peak, 40.0);
}

/// Our own table has more columns, and Debezium's router does not read it.
pub async fn own_outbox(report: &mut Report) {
    let (postgres, client) = workload::postgres().await;
    let (relay, events) = (
        Relay::to_stdout(&postgres.url(), "mode = 'log'"),
        report.scaled(500_000),
    );
    relay.drain().await;
    workload::fill_outbox(&client, events, 10_000).await;
    let run = Run::of(&mut relay.command(&["run"]), events).await;
    run.stdout.assert_in_order(events);
    sample(report, figures(&run));
    summarise(report, "commitpost", &[figures(&run)]);
}

/// The filter reads the payload and passes every event, so that each pays for the transform too.
pub async fn routed(report: &mut Report) {
    let (arena, events) = (Arena::new().await, report.scaled(500_000));
    arena.fill(events, 100).await;
    let rules = "filter = '.data.status == \"confirmed\"'\ntransform = '.data | del(.status)'";
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (rules, rounds) in ["", rules].into_iter().zip(&mut rounds) {
            let relay = Relay::to_stdout_with(&arena.postgres.url(), SOURCE, rules);
            arena.rewind().await;
            let run = Run::of(&mut relay.command(&["run"]), events).await;
            assert_in_order(&run);
            let (first, _) = run.stdout.events().next().unwrap();
            assert_eq!(first["data"]["status"].is_string(), rules.is_empty());
            rounds.push(figures(&run));
        }
    }
    let [plain, ..] = summarise(report, "no rules", &rounds[0]);
    let [routed, ..] = summarise(report, "filter and transform", &rounds[1]);
    report.at_least("rate, with rules / without", routed / plain, 0.5);
}

/// Each payload has its number, and the numbers of one key are 10,000 apart.
pub fn assert_in_order(run: &Run) {
    let numbers = run.stdout.events().map(|(e, _)| e["data"]["n"].as_u64());
    let mut last = HashMap::new();
    for n in numbers.map(Option::unwrap) {
        assert_eq!(last.insert(n % 10_000, n), n.checked_sub(10_000), "order");
    }
}

/// Gives the ratios of the medians for rate and CPU, and our peak memory, if Debezium ran.
async fn compare(report: &mut Report, events: usize, together: usize) -> Option<(f64, f64, f64)> {
    let arena = Arena::new().await;
    arena.fill(events, together).await;
    let relay = Relay::to_stdout(&arena.postgres.url(), SOURCE);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        arena.rewind().await;
        let run = Run::of(&mut relay.command(&["run"]), events).await;
        assert_in_order(&run);
        ours.push(figures(&run));
        sample(report, figures(&run));
        if !report.wants_peers() {
            continue;
        }
        arena.rewind().await;
        theirs.push(figures(&Run::of(&mut arena.debezium().await, events).await));
    }
    if !report.wants_peers() {
        return None;
    }
    let [their_rate, _, their_cpu, _] = summarise(report, "Debezium", &theirs);
    let [rate, _, cpu, peak] = summarise(report, "commitpost", &ours);
    Some((rate / their_rate, their_cpu / cpu, peak))
}

pub fn figures(run: &Run) -> [f64; 4] {
    let (cpu, peak) = (run.usage.cpu.as_secs_f64(), megabytes(run.usage.peak_rss));
    [run.rate(), run.warm_rate(), cpu, peak]
}

pub fn sample(report: &mut Report, [rate, _, cpu, _]: [f64; 4]) {
    report.sample_run(rate, cpu);
}

pub fn summarise(report: &Report, name: &str, rounds: &[[f64; 4]]) -> [f64; 4] {
    let labels = ["events/s", "second half", "CPU, s", "peak memory, MB"];
    std::array::from_fn(|index| {
        let all: Vec<_> = rounds.iter().map(|round| round[index]).collect();
        let (median, digits) = (quantile(&all, 0.5), [0, 0, 2, 1][index]);
        let shown = format!("{median:.digits$} of {all:.digits$?}");
        report.figure(&format!("{name}, {}", labels[index]), shown);
        median
    })
}

pub async fn latency(report: &mut Report) {
    let mut arena = Arena::new().await;
    arena.postgres.configure(&["track_commit_timestamp = on"]);
    arena.postgres.restart().await;
    arena.client = arena.postgres.client().await;
    let relay = Relay::to_stdout(&arena.postgres.url(), SOURCE);
    let ours = delays(&arena, relay.command(&["run"]), |line| &line["id"]).await;
    report.sample("p50, ms", Measure::Time, ours[0]);
    if !report.wants_peers() {
        return;
    }
    let theirs = delays(
        &arena,
        arena.debezium().await,
        |line| &line["headers"]["id"],
    )
    .await;
    for (name, [p50, p99]) in [("Debezium", theirs), ("commitpost", ours)] {
        let label = format!("{name}, p50 and p99 in ms");
        report.figure(&label, format!("{p50:.2}, {p99:.2}"));
    }
    report.at_least("p50, Debezium / commitpost", theirs[0] / ours[0], 3.0);
    report.at_least("p99, Debezium / commitpost", theirs[1] / ours[1], 1.5);
}

/// From the commit's timestamp, which is taken before its flush, to the line's arrival.
async fn delays(arena: &Arena, mut command: Command, id: fn(&Value) -> &Value) -> [f64; 2] {
    arena.exec("TRUNCATE outboxevent").await;
    let slot = "pg_create_logical_replication_slot('bench', 'pgoutput')";
    arena.replace_slot(slot).await;
    let (pipe, writer) = Pipe::new();
    let mut process = Process::spawn_to(&mut command, writer);
    drop(command);
    arena.fill(1, 1).await;
    process.until("it is up", async || pipe.lines() == 1).await;

    let script = arena.postgres.data_dir().join("insert.pgbench");
    fs::write(&script, INSERT).unwrap();
    let mut pgbench = arena.postgres.tool("pgbench");
    pgbench.args(["-n", "-M", "prepared", "-c", "4", "-R", "1000", "-T"]);
    pgbench.arg((WARM_UP + MEASURED).to_string());
    pgbench.arg("-f").arg(script).arg(arena.postgres.url());
    let (started, wall) = (Instant::now(), UNIX_EPOCH.elapsed().unwrap().as_secs_f64());
    let mut load = Process::spawn(&mut pgbench);
    tokio::time::sleep(Duration::from_secs_f64(WARM_UP + MEASURED)).await;
    load.wait().await.ok();

    let select = "SELECT id::text, date_part('epoch', pg_xact_commit_timestamp(xmin)) \
                  FROM outboxevent";
    let rows = arena.client.query(select, &[]).await.unwrap();
    let commits: HashMap<&str, f64> = rows.iter().map(|row| (row.get(0), row.get(1))).collect();
    let all_came = async || pipe.lines() == commits.len();
    process.until("all events came", all_came).await;
    process.kill();
    let mut delays = Vec::new();
    for (line, arrived) in pipe.finish().events() {
        let committed = commits[id(&line).as_str().unwrap()] - wall;
        if committed >= WARM_UP {
            delays.push(((arrived - started).as_secs_f64() - committed) * 1000.0);
        }
    }
    [0.5, 0.99].map(|share| quantile(&delays, share))
}
