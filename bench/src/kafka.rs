//! PostgreSQL's log to Kafka beside Debezium: copies of one slot, one broker, the same durability.

use std::{
    collections::HashMap,
    process::Command,
    time::{Duration, Instant},
};

use commitpost_testkit::{Kafka, PATIENCE, Process};
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
};
use serde_json::Value;

use crate::{
    log::{Arena, SOURCE, summarise},
    relay::{LIMIT, Relay},
    report::{Measure, Report, megabytes, per_second},
};

const ROUNDS: usize = 3;
const PARTITIONS: i32 = 6;
const PRODUCER: [&str; 4] = [
    "producer.acks=all",
    "producer.enable.idempotence=true",
    "producer.linger.ms=5",
    "producer.batch.size=524288",
];

pub async fn run(report: &mut Report) {
    let (arena, kafka, events) = (
        Arena::new().await,
        Kafka::fast().await,
        report.scaled(400_000),
    );
    arena.fill(events, 100).await;
    let mut rounds = [Vec::new(), Vec::new(), Vec::new()];
    // The first of all only warms the broker's JVM.
    for (number, who) in [1]
        .into_iter()
        .chain((0..3).cycle().take(3 * ROUNDS))
        .enumerate()
    {
        if who == 0 && !report.wants_peers() {
            continue;
        }
        let topic = format!("round{number}");
        kafka.create_topic(&topic, PARTITIONS, &[]).await;
        arena.rewind().await;
        let relay = Relay::new(&format!(
            "[pipelines.bench.source]\nurl = {:?}\n{SOURCE}\n[[pipelines.bench.sinks]]\n\
             url = {:?}\ntopic = {topic:?}\nformat = {:?}\n",
            arena.postgres.url(),
            kafka.url(),
            if who == 1 { "debezium" } else { "cloudevents" },
        ));
        let mut command = relay.command(&["run"]);
        if who == 0 {
            command = arena.debezium().await;
            command.arg(format!("runner.kafka={}", kafka.address()));
            command.arg(format!("transforms.outbox.route.topic.replacement={topic}"));
            command.args(PRODUCER);
        }
        let figures = measure(&kafka, &topic, &mut command, events).await;
        match number {
            0 => assert_in_order(&kafka, &topic).await,
            _ => rounds[who].push(figures),
        }
    }
    let formats = ["Debezium's format", "CloudEvents"];
    for (name, rounds) in formats.into_iter().zip(&rounds[1..]) {
        for [rate, ..] in rounds {
            report.sample(&format!("{name}, events/s"), Measure::Rate, *rate);
        }
    }
    if !report.wants_peers() {
        return;
    }
    let [theirs, _, their_cpu, _] = summarise(report, "Debezium", &rounds[0]);
    for (name, rounds) in formats.into_iter().zip(&rounds[1..]) {
        let [rate, _, cpu, peak] = summarise(report, name, rounds);
        report.at_least(&format!("{name}, rate / Debezium's"), rate / theirs, 2.0);
        report.figure(
            &format!("{name}, Debezium's CPU / ours"),
            format!("{:.1}", their_cpu / cpu),
        );
        report.at_most(&format!("{name}, peak memory, MB"), peak, 64.0);
    }
}

/// The rates come from the broker's own offsets, from the first record on.
async fn measure(kafka: &Kafka, topic: &str, command: &mut Command, events: usize) -> [f64; 4] {
    let client: BaseConsumer = kafka.client().create().unwrap();
    let mut ends = TopicPartitionList::new();
    ends.add_partition_range(topic, 0, PARTITIONS - 1);
    ends.set_all_offsets(Offset::End).unwrap();
    let (mut process, started) = (Process::spawn(command), Instant::now());
    let mut samples: Vec<(Instant, usize)> = Vec::new();
    while samples.last().is_none_or(|&(_, stored)| stored < events) {
        assert!(
            process.is_running() && started.elapsed() < LIMIT,
            "{}",
            process.stderr()
        );
        tokio::time::sleep(Duration::from_millis(25)).await;
        let found = client.offsets_for_times(ends.clone(), PATIENCE).unwrap();
        let offsets = found
            .elements()
            .into_iter()
            .map(|one| one.offset().to_raw().unwrap());
        let stored = offsets.sum::<i64>() as usize;
        samples.extend((stored > 0).then(|| (Instant::now(), stored)));
    }
    let (usage, (end, stored)) = (process.usage(), samples[samples.len() - 1]);
    assert_eq!(stored, events, "the number of records");
    let rate_from = |least| {
        let (at, before) = samples.iter().find(|(_, stored)| *stored >= least).unwrap();
        per_second(events - before, end - *at)
    };
    let cpu = usage.cpu.as_secs_f64();
    [
        rate_from(0),
        rate_from(events / 2),
        cpu,
        megabytes(usage.peak_rss),
    ]
}

async fn assert_in_order(kafka: &Kafka, topic: &str) {
    let mut last = HashMap::new();
    for record in kafka.records(topic).await {
        let payload: String = serde_json::from_slice(&record.value.unwrap()).unwrap();
        let n = serde_json::from_str::<Value>(&payload).unwrap()["n"]
            .as_u64()
            .unwrap();
        assert_eq!(last.insert(record.key, n), n.checked_sub(10_000), "order");
    }
}
