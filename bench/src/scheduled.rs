//! What scheduled rows cost an idle relay before they are due, and how fast a burst moves.

use std::time::{Duration, Instant};

use commitpost_testkit::tokio_postgres::Client;
use tokio::time::sleep;

use crate::{
    idle,
    relay::Relay,
    report::{Report, per_second},
    workload,
};

/// The time between a relay's checks of the schema. A window is a multiple, so that each has as many.
const CHECKS: u64 = 10;

const BURST_LIMIT: Duration = Duration::from_secs(600);

pub async fn run(report: &mut Report) {
    let (postgres, client) = workload::postgres().await;
    let (empty, empty_client) = workload::postgres().await;
    let [relay, beside] = [&postgres, &empty].map(|server| Relay::to_stdout(&server.url(), ""));
    schedule(&client, report.size(1_000_000, "rows"), "1 day").await;
    tokio::join!(workload::settle(&client), workload::settle(&empty_client));
    let window = Duration::from_secs(report.timed(20).as_secs().next_multiple_of(CHECKS));
    let (many, none) = tokio::join!(
        idle_reads(&relay, &client, window),
        idle_reads(&beside, &empty_client, window)
    );
    report.columns("With the rows", "With none");
    report
        .cost("Buffer reads/s", many.0 / window.as_secs_f64())
        .beside(none.0 / window.as_secs_f64())
        .ratio_at_least(1.0 / 1.1);
    report
        .cost("Further scheduled rows read", many.1 - none.1)
        .at_most(0.0);

    let burst = report.scaled(100_000);
    schedule(&client, burst, "0").await;
    let began = Instant::now();
    let (mut process, _pipe) = relay.start(&["run"]);
    let due = "SELECT FROM commitpost.scheduled WHERE due_at < now() ORDER BY due_at DESC LIMIT 1";
    while !client.query(due, &[]).await.unwrap().is_empty() {
        assert!(began.elapsed() < BURST_LIMIT, "the burst does not move");
        sleep(Duration::from_millis(100)).await;
    }
    let rate = per_second(burst, began.elapsed());
    report.rate("A burst, rows moved/s", rate);
    process.terminate().await.ok();
}

async fn schedule(client: &Client, rows: usize, wait: &str) {
    let insert = format!(
        "INSERT INTO commitpost.scheduled (due_at, aggregate_type, aggregate_id, event_type, payload) \
         SELECT now() + interval '{wait}', 'order', n % 10000, 'Expired', '{{}}' \
         FROM generate_series(1, {rows}) n"
    );
    client.batch_execute(&insert).await.unwrap();
}

/// The buffers that the database read in one window, and the scheduled rows.
async fn idle_reads(relay: &Relay, client: &Client, window: Duration) -> (f64, f64) {
    let read = async || {
        let select = "SELECT (seq_tup_read + idx_tup_fetch)::float8 FROM pg_stat_user_tables \
                      WHERE relname = 'scheduled'";
        let rows: f64 = client.query_one(select, &[]).await.unwrap().get(0);
        (idle::counters(client).await[1], rows)
    };
    let (mut process, _pipe) = relay.start(&["run"]);
    // A server process can keep its counts to itself for ten seconds.
    sleep(Duration::from_secs(15)).await;
    let before = read().await;
    sleep(window).await;
    let after = read().await;
    process.terminate().await.ok();
    (after.0 - before.0, after.1 - before.1)
}
