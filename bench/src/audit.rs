//! Auditing and replaying a million events, in flat memory.

use std::time::Instant;

use commitpost_testkit::{Nats, Process};

use crate::{
    relay::{LIMIT, Relay},
    report::{Measure, Report, megabytes, per_second},
    workload,
};

pub async fn run(report: &mut Report) {
    let ((postgres, client), nats) = (workload::postgres().await, Nats::new().await);
    let events = report.scaled(1_000_000);
    workload::fill_outbox(&client, events, events / 10).await;
    let relay = Relay::new(&format!(
        "[pipelines.bench]\nsource.url = {:?}\n\
         sinks = [{{ url = \"file://out.jsonl\" }}, {{ url = {:?}, create = true }}]\n",
        postgres.url(),
        nats.url()
    ));
    relay.drain().await;

    for sink in ["file", "nats"] {
        let started = Instant::now();
        let mut audit = Process::spawn(&mut relay.command(&["audit", "--sink", sink]));
        let said = audit.wait_within(LIMIT).await.ok().stdout;
        assert!(
            said.contains(&format!("has {events} of the {events} events")),
            "{said}"
        );
        let rate = per_second(events, started.elapsed());
        report.figure(&format!("audit of {sink}, events/s"), format!("{rate:.0}"));
        report.sample(&format!("audit of {sink}, events/s"), Measure::Rate, rate);
        let peak = megabytes(audit.usage().peak_rss);
        report.at_most(&format!("audit of {sink}, peak memory in MB"), peak, 64.0);
    }

    relay.run(&["replay", "--sink", "file"]).await;
    let replayed = relay.drain().await;
    let rate = per_second(events, replayed.time);
    report.figure("replay to file, events/s", format!("{rate:.0}"));
    report.sample("replay to file, events/s", Measure::Rate, rate);
    let peak = megabytes(replayed.usage.peak_rss);
    report.at_most("replay to file, peak memory in MB", peak, 64.0);
}
