//! Benchmarks of the release binary, each beside a peer in the same run. Use `scripts/bench`.
//!
//! A benchmark is a module with an `async fn(&mut Report)` and a line in `BENCHMARKS`.

mod audit;
mod brokers;
pub mod debezium;
mod held;
mod idle;
mod inbox;
mod kafka;
mod latency;
mod log;
mod log_memory;
mod mysql;
mod poll;
pub mod relay;
pub mod report;
mod sharing;
mod snapshot;
mod takeover;
pub mod workload;
mod writer;

use std::process::ExitCode;

use clap::{Parser, builder::PossibleValuesParser};
use futures_util::future::LocalBoxFuture;
use report::Report;

type Benchmark = fn(&mut Report) -> LocalBoxFuture<'_, ()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("poll", |report| Box::pin(poll::many_keys(report))),
    ("poll-hot-key", |report| Box::pin(poll::hot_key(report))),
    ("poll-latency", |report| Box::pin(latency::run(report))),
    ("poll-idle", |report| Box::pin(idle::run(report))),
    ("poll-takeover", |report| Box::pin(takeover::run(report))),
    ("poll-relays", |report| Box::pin(sharing::run(report))),
    ("writer", |report| Box::pin(writer::run(report))),
    ("nats", |report| Box::pin(brokers::nats(report))),
    ("rabbitmq", |report| Box::pin(brokers::rabbitmq(report))),
    ("redis", |report| Box::pin(brokers::redis(report))),
    ("held-key", |report| Box::pin(held::run(report))),
    ("inbox", |report| Box::pin(inbox::apply(report))),
    ("inbox-release", |report| Box::pin(inbox::release(report))),
    ("audit", |report| Box::pin(audit::run(report))),
    ("log", |report| Box::pin(log::batched(report))),
    ("log-single", |report| Box::pin(log::single(report))),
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

/// Runs benchmarks, and exits non-zero if one misses a target.
#[derive(Parser)]
struct Arguments {
    /// The benchmarks to run; all by default
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.iter().map(|(name, _)| name)))]
    names: Vec<String>,
    /// Multiplies the number of events
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Arguments { names, scale } = Arguments::parse();
    let mut report = Report::new(scale);
    for (name, benchmark) in BENCHMARKS {
        if names.is_empty() || names.iter().any(|wanted| wanted == name) {
            println!("\n{name}");
            benchmark(&mut report).await;
        }
    }
    ExitCode::from(u8::from(report.missed()))
}
