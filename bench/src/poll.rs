//! Draining a backlog by polling, beside the usual home-made loop, which keeps no order.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use commitpost_testkit::{Postgres, tokio_postgres::Client};

use crate::{
    relay::{Pipe, Relay},
    report::{Report, megabytes, per_second, quantile},
    workload,
};

const ROUNDS: usize = 3;

pub async fn many_keys(report: &mut Report) {
    let Some((ratio, peak)) = compare(report, 10_000).await else {
        return;
    };
    report.at_least("commitpost / loop", ratio, 1.2);
    report.at_most("peak memory, MB", peak, 40.0);
}

pub async fn hot_key(report: &mut Report) {
    let Some((ratio, peak)) = compare(report, 1).await else {
        return;
    };
    report.figure("commitpost / loop", format!("{ratio:.2}"));
    report.at_most("peak memory, MB", peak, 40.0);
}

/// Gives the ratio of the median rates, and the highest peak memory, if the peer ran.
async fn compare(report: &mut Report, keys: usize) -> Option<(f64, f64)> {
    let events = report.scaled(200_000);
    let (mut ours, mut theirs, mut cpu, mut peak) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let (postgres, server) = workload::postgres().await;
    let fill = format!(
        "INSERT INTO textbook (aggregate, payload) \
         SELECT (n % {keys})::text, payload(n)::jsonb FROM generate_series(1, {events}) n"
    );
    if report.wants_peers() {
        server.batch_execute(&fill).await.unwrap();
    }
    workload::fill_outbox(&server, events, keys).await;
    for round in 0..ROUNDS {
        let copy = format!("CREATE DATABASE postgres{round} TEMPLATE postgres");
        server.batch_execute(&copy).await.unwrap();
        let url = format!("{}{round}", postgres.url());
        let mut client = Postgres::connect(&url).await.unwrap();

        workload::settle(&client).await;
        let drained = Relay::to_stdout(&url, "").drain().await;
        drained.stdout.assert_in_order(events);
        ours.push(per_second(events, drained.time));
        cpu.push(drained.usage.cpu.as_secs_f64());
        peak = peak.max(drained.usage.peak_rss);
        report.sample_run(ours[round], cpu[round]);
        if !report.wants_peers() {
            continue;
        }

        workload::settle(&client).await;
        let time = skip_locked_loop(&mut client, events).await;
        theirs.push(per_second(events, time));
    }
    if !report.wants_peers() {
        return None;
    }
    for (label, rates) in [("SKIP LOCKED loop", &theirs), ("commitpost", &ours)] {
        let rates = format!("{:.0} of {rates:.0?}", quantile(rates, 0.5));
        report.figure(&format!("{label}, events/s"), rates);
    }
    report.figure("relay CPU, s", format!("{:.2}", quantile(&cpu, 0.5)));
    let ratio = quantile(&ours, 0.5) / quantile(&theirs, 0.5);
    Some((ratio, megabytes(peak)))
}

/// Claims 100 rows, writes them to a pipe, marks them and commits, with prepared statements.
async fn skip_locked_loop(client: &mut Client, events: usize) -> Duration {
    let (pipe, mut out) = Pipe::new();
    let claim = "SELECT id, event_id::text, aggregate, payload::text FROM textbook \
                 WHERE NOT published ORDER BY id LIMIT 100 FOR UPDATE SKIP LOCKED";
    let mark = "UPDATE textbook SET published = true WHERE id = ANY($1)";
    let claim = client.prepare(claim).await.unwrap();
    let mark = client.prepare(mark).await.unwrap();
    let started = Instant::now();
    for _ in 0..events / 100 {
        let transaction = client.transaction().await.unwrap();
        let rows = transaction.query(&claim, &[]).await.unwrap();
        let mut lines = Vec::new();
        for row in &rows {
            let [id, key, data]: [&str; 3] = [1, 2, 3].map(|column| row.get(column));
            writeln!(lines, r#"{{"id":"{id}","subject":"{key}","data":{data}}}"#).unwrap();
        }
        out.write_all(&lines).unwrap();
        let ids: Vec<i64> = rows.iter().map(|row| row.get(0)).collect();
        transaction.execute(&mark, &[&ids]).await.unwrap();
        transaction.commit().await.unwrap();
    }
    let time = started.elapsed();
    drop(out);
    assert_eq!(pipe.finish().arrivals.len(), events);
    time
}
