//! What versions and indexes cost the application: one `INSERT` a transaction, through `pgbench`.

use commitpost_testkit::{Postgres, Process};

use crate::{
    report::{Measure, Report, quantile},
    workload,
};

const ROUNDS: usize = 3;
const SECONDS: &str = "4";

const BARE: &str = "CREATE TABLE bare (
  id bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload json
)";

pub async fn run(report: &mut Report) {
    let (postgres, client) = workload::postgres().await;
    client.batch_execute(BARE).await.unwrap();
    workload::fill_outbox(&client, 10_000, 10_000).await;
    for clients in [1, 4, 16] {
        let (mut bare, mut outbox) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            if report.wants_peers() {
                bare.push(inserts_per_second(&postgres, "bare", clients).await);
            }
            outbox.push(inserts_per_second(&postgres, "commitpost.outbox", clients).await);
        }
        for &rate in &outbox {
            report.sample(
                &format!("{clients} clients, inserts/s"),
                Measure::Rate,
                rate,
            );
        }
        if !report.wants_peers() {
            continue;
        }
        let (bare, outbox) = (quantile(&bare, 0.5), quantile(&outbox, 0.5));
        let label = format!("{clients} clients, inserts/s bare and outbox");
        report.figure(&label, format!("{bare:.0}, {outbox:.0}"));
        let label = format!("{clients} clients, outbox / bare");
        report.at_least(&label, outbox / bare, 0.7);
    }
}

async fn inserts_per_second(postgres: &Postgres, table: &str, clients: usize) -> f64 {
    let payload = format!(r#"{{"note": "{}"}}"#, "x".repeat(244));
    let script = format!(
        "\\set key random(0, 9999)\n\
         INSERT INTO {table} (aggregate_type, aggregate_id, event_type, payload) \
         VALUES ('order', :key, 'OrderConfirmed', '{payload}');"
    );
    postgres.put_file("insert.pgbench", script);
    let mut pgbench = postgres.tool("pgbench");
    pgbench.args(["-n", "-M", "prepared", "-T", SECONDS]);
    pgbench.args(["-c", &clients.to_string(), "-f"]);
    pgbench.arg(postgres.data_dir().join("insert.pgbench"));
    let output = Process::run(pgbench.arg(postgres.url())).await.ok().stdout;
    let (_, rate) = output.split_once("tps = ").unwrap();
    rate.split(' ').next().unwrap().parse().unwrap()
}
