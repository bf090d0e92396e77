//! How soon the capture of many tables starts, with the database 10 ms away.

use std::time::{Duration, Instant};

use crate::{relay::Relay, report::Report, workload};

const ROWS_EACH: usize = 10;

pub async fn many_tables(report: &mut Report) {
    let (postgres, client) = workload::postgres().await;
    let names = Vec::from_iter((0..report.size(500, "tables")).map(|n| format!("public.t{n}")));
    let create = names.iter().map(|name| {
        format!(
            "CREATE TABLE {name} (id int PRIMARY KEY, note text);
             INSERT INTO {name} SELECT n, 'row' FROM generate_series(1, {ROWS_EACH}) n;"
        )
    });
    let create = String::from_iter(create);
    client.batch_execute(&create).await.unwrap();
    let link = workload::link(postgres.port(), 10).await;
    let url = workload::postgres_url(link.port());
    let relay = Relay::to_stdout(&url, &format!("capture = {names:?}"));

    let (rows, started) = (names.len() * ROWS_EACH, Instant::now());
    let allowance = report.timed(60).max(Duration::from_secs(20));
    let (mut process, pipe) = relay.start(&["run"]);
    while pipe.lines() < rows && started.elapsed() < allowance {
        assert!(process.is_running(), "the relay ended");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    process.kill();
    let arrivals = pipe.finish().arrivals;
    assert!(arrivals.len() <= rows, "the number of rows");
    let [first, last] = [0, rows - 1].map(|row| match arrivals.get(row) {
        Some(&arrived) => (arrived - started).as_secs_f64(),
        None => f64::INFINITY,
    });
    report.time("To the first row, s", first).at_most(10.0);
    report.time("To the last row, s", last);
    report.memory(process.usage());
}
