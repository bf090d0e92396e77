//! Auditing and replaying a million events, in flat memory.

use std::time::Instant;

use commitpost_testkit::{Nats, Process, Usage};

use crate::{
    relay::{LIMIT, Relay},
    report::{Report, megabytes, per_second},
    workload,
};

pub async fn run(report: &mut Report) {
    let ((postgres, client), nats) = (workload::postgres().await, Nats::new().await);
    let events = report.size(1_000_000, "events");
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
        show(
            report,
            &format!("Audit of `{sink}`"),
            per_second(events, started.elapsed()),
            audit.usage(),
        );
    }

    relay.run(&["replay", "--sink", "file"]).await;
    let replayed = relay.drain().await;
    let rate = per_second(events, replayed.time);
    show(report, "Replay to `file`", rate, replayed.usage);
}

fn show(report: &mut Report, what: &str, rate: f64, usage: Usage) {
    report.rate(&format!("{what}: events/s"), rate);
    report
        .cost(&format!("{what}: memory, MB"), megabytes(usage))
        .at_most(64.0);
}
