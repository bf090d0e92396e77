//! The time from sending an `INSERT` to the event's arrival, under a steady load.

use std::time::{Duration, Instant};

use crate::{relay::Relay, report::Report, table::quantile, workload};

const INSERT: &str = "
INSERT INTO commitpost.outbox (aggregate_type, aggregate_id, event_type, payload)
VALUES ('order', ($1::bigint % 10000)::text, 'OrderConfirmed', payload($1)::json)";

pub async fn run(report: &mut Report) {
    for rate in [17, 1000] {
        let events = rate * report.timed(10).as_secs() as usize;
        let delays = measure(events, Duration::from_secs(1) / rate as u32).await;
        let [p50, p99] = [0.5, 0.99].map(|share| quantile(&delays, share));
        report.time(&format!("At {rate} events/s: p50, ms"), p50);
        report.cost(&format!("At {rate} events/s: p99, ms"), p99);
    }
}

async fn measure(events: usize, spacing: Duration) -> Vec<f64> {
    let (postgres, client) = workload::postgres().await;
    let insert = client.prepare(INSERT).await.unwrap();
    let relay = Relay::to_stdout(&postgres.url(), "");
    let (mut process, pipe) = relay.start(&["run"]);
    client.execute(&insert, &[&0_i64]).await.unwrap();
    process.until("it is up", async || pipe.lines() == 1).await;

    let mut pace = tokio::time::interval(spacing);
    let mut sent = Vec::new();
    for n in 1..=events as i64 {
        pace.tick().await;
        sent.push(Instant::now());
        client.execute(&insert, &[&n]).await.unwrap();
    }
    let all_came = async || pipe.lines() > events;
    process.until("all events came", all_came).await;
    process.terminate().await.ok();

    let captured = pipe.finish();
    captured.assert_in_order(events + 1);
    let delays = captured.events().skip(1).map(|(event, arrived)| {
        let n = event["data"]["n"].as_u64().unwrap() as usize;
        (arrived - sent[n - 1]).as_secs_f64() * 1000.0
    });
    delays.collect()
}
