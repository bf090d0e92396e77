//! The database sink: beside the usual idempotent consumer, with poison, and releasing parked events.

use std::{fs::File, io::Write, time::Instant};

use commitpost_testkit::tokio_postgres::Client;
use serde_json::{Value, json};

use crate::{
    progress::Watch,
    relay::Relay,
    report::{Report, megabytes, per_second},
    workload::{link, postgres, postgres_url, settle},
};

const KEYS: usize = 10_000;

const TABLES: &str = "
    CREATE TABLE processed_events (id uuid PRIMARY KEY, processed_at timestamptz DEFAULT now());
    CREATE TABLE entries (key text, amount bigint CHECK (amount > 0))";

/// Both sides run this very statement.
const EFFECT: &str =
    "INSERT INTO entries VALUES (:subject, (:data::text::json->>'amount')::bigint)";

pub async fn apply(report: &mut Report) {
    let count = report.size(100_000, "events");
    let history = || (0..count).map(|n| event(n % KEYS, n / KEYS + 1));
    let (server, mut client) = postgres().await;
    client.batch_execute(TABLES).await.unwrap();
    let mut usual = None;
    if report.wants_peers() {
        usual = Some(usual_loop(&mut client, history().take(count / 4).collect()).await);
    }
    report.columns("commitpost", "Usual consumer");
    for policy in ["dedupe", "ordered", "latest"] {
        client.batch_execute("TRUNCATE entries").await.unwrap();
        settle(&client).await;
        let drained = consumer(&server.url(), policy, policy, history())
            .drain()
            .await;
        assert_applied(&client, count).await;
        let rate = per_second(count, drained.time);
        report
            .rate(&format!("Events/s, {policy}"), rate)
            .beside(usual)
            .ratio_at_least(5.0);
    }
}

/// The database is 5 ms away. In the second run one event in a hundred breaks a constraint, and so
/// holds the later ones of its key. Only the other events count.
pub async fn poison(report: &mut Report) {
    let (count, allowance) = (report.size(50_000, "events"), report.timed(45));
    let (server, client) = postgres().await;
    client.batch_execute(TABLES).await.unwrap();
    let link = link(server.port(), 5).await;
    let run = async |name: &str, is_poison: fn(usize, usize) -> bool| {
        let numbered = (0..count).map(|n| (n % KEYS, n / KEYS + 1));
        let is_healthy =
            |&(key, version): &(usize, usize)| !(1..=version).any(|v| is_poison(key, v));
        let healthy = numbered.clone().filter(is_healthy).count();
        let events = numbered.map(|(key, version)| {
            let mut event = event(key, version);
            if is_poison(key, version) {
                event["data"]["amount"] = json!(-1);
            }
            event
        });
        let relay = consumer(&postgres_url(link.port()), name, "ordered", events);
        client.batch_execute("TRUNCATE entries").await.unwrap();
        settle(&client).await;
        let mut command = relay.command(&["run"]);
        let watch = Watch::server(healthy, allowance);
        watch
            .run(&mut command, async || applied(&client).await)
            .await
    };
    let clean = run("clean", |_, _| false).await;
    let poisoned = run("poisoned", |key, version| {
        (key + 37 * version).is_multiple_of(100)
    })
    .await;
    report.columns("1% poison", "No poison");
    report
        .rate("Healthy events/s", poisoned.rate())
        .beside(clean.rate())
        .ratio_at_least(1.0 / 3.0);
    poisoned.require_all(report);
}

pub async fn release(report: &mut Report) {
    let count = report.size(100_000, "events");
    let (server, client) = postgres().await;
    client.batch_execute(TABLES).await.unwrap();
    for (keys, what) in [(1, "One key"), (count / 10, "Ten events a key")] {
        client.batch_execute("TRUNCATE entries").await.unwrap();
        let successors = (0..count).map(|n| event(n % keys, n / keys + 2));
        let relay = consumer(&server.url(), &format!("keys{keys}"), "ordered", successors);
        relay.drain().await;
        assert_applied(&client, 0).await;
        append(&relay, (0..keys).map(|key| event(key, 1)));
        let drained = relay.drain().await;
        assert_applied(&client, count + keys).await;
        report.rate(
            &format!("{what}: released/s"),
            per_second(count, drained.time),
        );
        report
            .cost(&format!("{what}: memory, MB"), megabytes(drained.usage))
            .at_most(64.0);
    }
}

/// With prepared statements, and its events already in memory. Returns events a second.
async fn usual_loop(client: &mut Client, events: Vec<Value>) -> f64 {
    let record = "INSERT INTO processed_events VALUES ($1::text::uuid) ON CONFLICT DO NOTHING";
    let record = client.prepare(record).await.unwrap();
    let effect = EFFECT.replace(":subject", "$1").replace(":data", "$2");
    let effect = client.prepare(&effect).await.unwrap();
    settle(client).await;
    let started = Instant::now();
    for event in &events {
        let tx = client.transaction().await.unwrap();
        if tx.execute(&record, &[&event["id"].as_str()]).await.unwrap() == 1 {
            let (key, data) = (event["subject"].as_str(), event["data"].to_string());
            tx.execute(&effect, &[&key, &data]).await.unwrap();
        }
        tx.commit().await.unwrap();
    }
    let rate = per_second(events.len(), started.elapsed());
    assert_applied(client, events.len()).await;
    rate
}

fn consumer(url: &str, name: &str, policy: &str, events: impl Iterator<Item = Value>) -> Relay {
    let relay = Relay::new(&format!(
        "[pipelines.{name}.source]\nurl = 'file://in.jsonl'\n\
         [[pipelines.{name}.sinks]]\nurl = {url:?}\ninbox = {policy:?}\nhandler = {EFFECT:?}\n"
    ));
    append(&relay, events);
    relay
}

fn append(relay: &Relay, events: impl Iterator<Item = Value>) {
    let lines: Vec<_> = events.map(|event| format!("{event}\n")).collect();
    let path = relay.dir.path().join("in.jsonl");
    let mut file = File::options()
        .create(true)
        .append(true)
        .open(path)
        .unwrap();
    file.write_all(lines.concat().as_bytes()).unwrap();
    file.sync_all().unwrap();
}

/// With a payload of 256 bytes, and an id that is scattered as a random one would be.
fn event(key: usize, version: usize) -> Value {
    let id = ((key as u128) << 32 | version as u128)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let id = format!("{id:032x}");
    json!({
        "specversion": "1.0",
        "id": ([&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-")),
        "source": "urn:uuid:00000000-0000-4000-8000-000000000000",
        "type": "OrderPaid",
        "time": "2030-01-01T00:00:00Z",
        "aggregatetype": "order",
        "subject": key.to_string(),
        "aggregateversion": version.to_string(),
        "previousversion": (version - 1).to_string(),
        "data": { "amount": 1, "note": "x".repeat(234) },
    })
}

async fn applied(client: &Client) -> usize {
    let total = client.query_one("SELECT count(*) FROM entries WHERE amount = 1", &[]);
    total.await.unwrap().get::<_, i64>(0) as usize
}

async fn assert_applied(client: &Client, count: usize) {
    assert_eq!(applied(client).await, count);
}
