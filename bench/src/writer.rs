//! What the outbox costs the application: one `UPDATE` and one event a transaction.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use commitpost_testkit::{Mysql, MysqlClient, Postgres, Process};
use futures_util::future::join_all;

use crate::{
    mysql,
    relay::{LIMIT, Relay},
    report::{Report, per_second},
    workload,
};

const KEYS: usize = 10_000;
const COLUMNS: &str = "(aggregate_type, aggregate_id, event_type, payload)";

pub async fn postgres(report: &mut Report) {
    let (postgres, client) = workload::postgres().await;
    let tables = format!(
        "CREATE TABLE bare (
           id bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload json
         );
         CREATE TABLE orders (id int PRIMARY KEY, total bigint NOT NULL DEFAULT 0);
         INSERT INTO orders (id) SELECT generate_series(0, {KEYS} - 1)"
    );
    client.batch_execute(&tables).await.unwrap();
    workload::fill_outbox(&client, KEYS, KEYS).await;
    let rate = async |table: &str, clients, time| pgbench(&postgres, table, clients, time).await;
    compare(report, "commitpost.outbox", Some(0.75), rate).await;
}

pub async fn mysql(report: &mut Report) {
    let server = mysql::server(&[
        "--sync-binlog=1",
        "--innodb-flush-log-at-trx-commit=1",
        "--innodb-flush-method=fsync",
    ])
    .await;
    Relay::new("").run(&["init", &server.url()]).await;
    let tables = format!(
        "CREATE TABLE bare (
           id bigint AUTO_INCREMENT PRIMARY KEY,
           aggregate_type text, aggregate_id text, event_type text, payload longtext
         );
         CREATE TABLE orders (id int PRIMARY KEY, total bigint NOT NULL DEFAULT 0);
         SET cte_max_recursion_depth = {KEYS};
         INSERT INTO orders (id)
         WITH RECURSIVE c (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM c WHERE n < {KEYS} - 1) SELECT n FROM c;
         INSERT INTO commitpost_outbox {COLUMNS} SELECT 'order', id, 'OrderPlaced', '{{}}' FROM orders"
    );
    server.client().await.exec(&tables).await;
    let rate = async |table: &str, clients, time| mysql_load(&server, table, clients, time).await;
    compare(report, "commitpost_outbox", None, rate).await;
}

/// `rate` gives transactions a second for a table, a number of clients and a time. The order is
/// bare, outbox, outbox, bare, so that a machine that drifts favours neither.
async fn compare(
    report: &mut Report,
    outbox: &str,
    target: Option<f64>,
    rate: impl AsyncFn(&str, usize, Duration) -> f64,
) {
    report.columns("Outbox", "Bare table");
    let (time, wants_peers) = (report.timed(3), report.wants_peers());
    for (clients, label, target) in [(16, "16 clients", target), (1, "1 client", None)] {
        let (mut ours, mut bare) = (0.0, 0.0);
        for is_bare in [true, false, false, true] {
            if !is_bare {
                ours += rate(outbox, clients, time).await / 2.0;
            } else if wants_peers {
                bare += rate("bare", clients, time).await / 2.0;
            }
        }
        report
            .rate(&format!("Transactions/s, {label}"), ours)
            .beside(wants_peers.then_some(bare))
            .ratio_at_least(target);
    }
}

fn transaction(table: &str, key: &str) -> [String; 4] {
    let payload = format!(r#"{{"note": "{}"}}"#, "x".repeat(244));
    [
        "BEGIN".to_owned(),
        format!("UPDATE orders SET total = total + 1 WHERE id = {key}"),
        format!("INSERT INTO {table} {COLUMNS} VALUES ('order', {key}, 'OrderPaid', '{payload}')"),
        "COMMIT".to_owned(),
    ]
}

async fn pgbench(postgres: &Postgres, table: &str, clients: usize, time: Duration) -> f64 {
    let statements = transaction(table, ":key").join(";\n");
    let script = format!("\\set key random(0, {KEYS} - 1)\n{statements};\n");
    postgres.put_file("writer.pgbench", script);
    let mut pgbench = postgres.tool("pgbench");
    pgbench.args(["-n", "-M", "prepared", "-T", &time.as_secs().to_string()]);
    pgbench.args(["-c", &clients.to_string(), "-f"]);
    pgbench.arg(postgres.data_dir().join("writer.pgbench"));
    let mut pgbench = Process::spawn(pgbench.arg(postgres.url()));
    let output = pgbench.wait_within(LIMIT).await.ok().stdout;
    let (_, rate) = output.split_once("tps = ").unwrap();
    rate.split(' ').next().unwrap().parse().unwrap()
}

async fn mysql_load(server: &Mysql, table: &str, clients: usize, time: Duration) -> f64 {
    let clients = join_all((0..clients).map(|_| server.client())).await;
    let (started, count) = (Instant::now(), Cell::new(0));
    let write = async |client: &MysqlClient| {
        while started.elapsed() < time {
            // A prime scatters the keys.
            let key = count.replace(count.get() + 1) * 7919 % KEYS;
            for statement in transaction(table, &key.to_string()) {
                client.exec(&statement).await;
            }
        }
    };
    join_all(clients.iter().map(&write)).await;
    per_second(count.get(), started.elapsed())
}
