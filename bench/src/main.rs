//! Benchmarks of the release binary, each beside a peer in the same run. Use `scripts/bench`.
//!
//! A benchmark is a module with an `async fn(&mut Report)` and a line in `BENCHMARKS`.

mod audit;
mod brokers;
mod compare;
pub mod debezium;
mod held;
mod idle;
mod inbox;
mod isolation;
mod kafka;
mod latency;
mod log;
mod log_memory;
mod mysql;
mod poll;
pub mod relay;
pub mod report;
mod scheduled;
mod sharing;
mod snapshot;
mod takeover;
pub mod workload;
mod writer;

use std::{env, num::NonZeroUsize, path::PathBuf, process::ExitCode};

use clap::{Parser, builder::PossibleValuesParser};
use futures_util::future::LocalBoxFuture;
use report::Report;

type Benchmark = fn(&mut Report) -> LocalBoxFuture<'_, ()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("poll", |report| Box::pin(poll::many_keys(report))),
    ("poll-hot-key", |report| Box::pin(poll::hot_key(report))),
    ("poll-latency", |report| Box::pin(latency::run(report))),
    ("poll-idle", |report| Box::pin(idle::run(report))),
    ("scheduled", |report| Box::pin(scheduled::run(report))),
    ("poll-takeover", |report| Box::pin(takeover::run(report))),
    ("poll-relays", |report| Box::pin(sharing::run(report))),
    ("writer", |report| Box::pin(writer::run(report))),
    ("nats", |report| Box::pin(brokers::nats(report))),
    ("rabbitmq", |report| Box::pin(brokers::rabbitmq(report))),
    ("redis", |report| Box::pin(brokers::redis(report))),
    ("held-key", |report| Box::pin(held::run(report))),
    ("sink-down", |report| Box::pin(isolation::sink_down(report))),
    ("busy-key", |report| Box::pin(isolation::busy_key(report))),
    ("inbox", |report| Box::pin(inbox::apply(report))),
    ("inbox-release", |report| Box::pin(inbox::release(report))),
    ("audit", |report| Box::pin(audit::run(report))),
    ("log", |report| Box::pin(log::batched(report))),
    ("log-single", |report| Box::pin(log::single(report))),
    ("log-route", |report| Box::pin(log::routed(report))),
    ("log-latency", |report| Box::pin(log::latency(report))),
    ("log-own-outbox", |report| Box::pin(log::own_outbox(report))),
    ("log-kafka", |report| Box::pin(kafka::run(report))),
    ("mysql-log", |report| Box::pin(mysql::run(report))),
    ("log-huge", |report| Box::pin(log_memory::huge(report))),
    ("log-outage", |report| Box::pin(log_memory::outage(report))),
    ("snapshot", |report| {
        Box::pin(snapshot::beside_debezium(report))
    }),
    ("snapshot-large", |report| Box::pin(snapshot::large(report))),
    ("snapshot-later", |report| Box::pin(snapshot::later(report))),
];

/// These use what the first release lacks, so `--against` leaves them out.
const NOT_COMPARED: [&str; 4] = ["log-route", "scheduled", "sink-down", "busy-key"];

/// Runs benchmarks, and exits non-zero if one misses a target.
#[derive(Parser)]
struct Arguments {
    /// The benchmarks to run; all by default
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.iter().map(|(name, _)| name)))]
    names: Vec<String>,
    /// Multiplies the number of events
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// The `commitpost` to measure [default: the one beside this program]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Compare with this other `commitpost`, in place of the peers
    #[arg(long, value_name = "BINARY")]
    against: Option<PathBuf>,
    /// With --against, how often each binary runs each benchmark
    #[arg(long, default_value = "3", requires = "against")]
    rounds: NonZeroUsize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Arguments {
        names,
        scale,
        binary,
        against,
        rounds,
    } = Arguments::parse();
    let binary = binary.unwrap_or(env::current_exe().unwrap().with_file_name("commitpost"));
    relay::use_binary(&binary);
    let mut report = Report::new(scale);
    for (name, benchmark) in BENCHMARKS {
        if !names.is_empty() && !names.iter().any(|wanted| wanted == name) {
            continue;
        }
        println!("\n{name}");
        match &against {
            None => benchmark(&mut report).await,
            Some(_) if NOT_COMPARED.contains(name) => println!("  is not compared"),
            Some(baseline) => {
                compare::run(&mut report, *benchmark, [baseline, &binary], rounds.get()).await;
            }
        }
    }
    ExitCode::from(u8::from(report.missed()))
}
