//! What a relay with nothing to do asks of a database that holds delivered events.

use std::time::Duration;

use commitpost_testkit::tokio_postgres::Client;

use crate::{relay::Relay, report::Report, workload};

pub async fn run(report: &mut Report) {
    let (postgres, client) = workload::postgres().await;
    let (events, window) = (report.size(200_000, "delivered events"), report.timed(20));
    workload::fill_outbox(&client, events, 10_000).await;
    let relay = Relay::to_stdout(&postgres.url(), "");
    relay.drain().await.stdout.assert_in_order(events);
    workload::settle(&client).await;

    let (mut process, _pipe) = relay.start(&["run"]);
    // The server's counters lag by up to a second, so the window opens well after the start.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let (before, cpu_before) = (counters(&client).await, process.usage().cpu);
    tokio::time::sleep(window).await;
    let (after, usage) = (counters(&client).await, process.usage());
    process.terminate().await.ok();

    let labels = ["Transactions/s", "Buffer reads/s", "WAL bytes/s"];
    for (index, label) in labels.into_iter().enumerate() {
        let rate = (after[index] - before[index]) / window.as_secs_f64();
        report.cost(label, rate);
    }
    let share = 100.0 * (usage.cpu - cpu_before).div_duration_f64(window);
    report.cost("CPU, % of a core", share);
    report.memory(usage);
}

pub async fn counters(client: &Client) -> [f64; 3] {
    let select = "SELECT (xact_commit + xact_rollback)::float8, (blks_hit + blks_read)::float8, \
                  (pg_current_wal_lsn() - '0/0')::float8 \
                  FROM pg_stat_database WHERE datname = current_database()";
    let row = client.query_one(select, &[]).await.unwrap();
    [0, 1, 2].map(|column| row.get(column))
}
