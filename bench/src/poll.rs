//! Draining a backlog by polling, beside the usual home-made loop, which keeps no order.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use commitpost_testkit::tokio_postgres::Client;

use crate::{
    relay::{Pipe, Relay},
    report::{Report, per_second},
    workload,
};

pub async fn many_keys(report: &mut Report) {
    compare(report, 10_000, 2.0).await;
}

pub async fn hot_key(report: &mut Report) {
    compare(report, 1, 1.0).await;
}

async fn compare(report: &mut Report, keys: usize, target: f64) {
    let events = report.size(200_000, "events");
    let (postgres, mut client) = workload::postgres().await;
    workload::fill_outbox(&client, events, keys).await;
    let drained = Relay::to_stdout(&postgres.url(), "").drain().await;
    drained.stdout.assert_in_order(events);

    let mut theirs = None;
    if report.wants_peers() {
        let fill = format!(
            "INSERT INTO textbook (aggregate, payload) \
             SELECT (n % {keys})::text, payload(n)::jsonb FROM generate_series(1, {events}) n"
        );
        client.batch_execute(&fill).await.unwrap();
        workload::settle(&client).await;
        theirs = Some(per_second(
            events,
            skip_locked_loop(&mut client, events).await,
        ));
    }
    report.columns("commitpost", "SKIP LOCKED loop");
    report
        .rate("Events/s", per_second(events, drained.time))
        .beside(theirs)
        .ratio_at_least(target);
    report.cost("CPU, s", drained.usage.cpu.as_secs_f64());
    report.memory(drained.usage).at_most(40.0);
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
