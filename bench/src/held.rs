//! A poison event with a million successors: other keys get past, and memory stays flat.

use crate::{
    relay::{Drained, Relay},
    report::{Report, megabytes},
    workload,
};

const OTHERS: usize = 1000;

/// The poison is an event over the size limit, which the second relay raises.
pub async fn run(report: &mut Report) {
    let (postgres, client) = workload::postgres().await;
    let insert =
        "INSERT INTO commitpost.outbox (aggregate_type, aggregate_id, event_type, payload)";
    let poison = format!("{insert} VALUES ('order', '0', 'Big', to_json(repeat('x', 5000)))");
    client.batch_execute(&poison).await.unwrap();
    let successors = report.size(1_000_000, "events");
    workload::fill_outbox(&client, successors, 1).await;
    let others = format!(
        "{insert} SELECT 'order', n::text, 'Small', '{{}}' FROM generate_series(1, {OTHERS}) n"
    );
    client.batch_execute(&others).await.unwrap();

    let relay = |limit: &str| {
        Relay::new(&format!(
            "[pipelines.bench]\nmax_event_size = {limit:?}\nsource.url = {:?}\n\
             [[pipelines.bench.sinks]]\nurl = \"stdout:\"\n",
            postgres.url()
        ))
    };
    let strict = relay("4KiB");
    let held = strict.drain().await;
    held.stdout.assert_in_order(OTHERS);
    show(report, "Holding", &held);

    let lenient = relay("1MiB");
    lenient.run(&["dead", "retry", "--all"]).await;
    let released = lenient.drain().await;
    released.stdout.assert_in_order(1 + successors);
    show(report, "Releasing", &released);
}

fn show(report: &mut Report, phase: &str, drained: &Drained) {
    report.time(&format!("{phase}: time, s"), drained.time.as_secs_f64());
    report
        .cost(&format!("{phase}: memory, MB"), megabytes(drained.usage))
        .at_most(40.0);
}
