//! A sink that is down beside a healthy one, and a busy key beside calm ones.

use std::{
    fs,
    time::{Duration, Instant},
};

use commitpost_testkit::{HttpReceiver, Postgres, Reply, eventually, eventually_within};

use crate::{
    relay::{LIMIT, Relay},
    report::{Report, megabytes, per_second},
    table::quantile,
    workload,
};

const LATER: &str = "later/events";

fn config(postgres: &Postgres, name: &str, sinks: &[&str]) -> String {
    let sink = |url| format!("[[pipelines.{name}.sinks]]\nurl = {url:?}\n");
    let (url, sinks) = (postgres.url(), String::from_iter(sinks.iter().map(sink)));
    format!("[pipelines.{name}.source]\nurl = {url:?}\nmode = \"log\"\n{sinks}")
}

/// Three pipelines tail the same events: to a pipe alone, to a file alone, and to both while the
/// file cannot be made.
pub async fn sink_down(report: &mut Report) {
    let (postgres, client) = workload::postgres().await;
    let file = format!("file://{LATER}");
    let [pipe_alone, file_alone, both] = [
        ("pipe", &["stdout:"][..]),
        ("file", &[&*file]),
        ("both", &["stdout:", &file]),
    ]
    .map(|(name, sinks)| Relay::new(&config(&postgres, name, sinks)));
    for relay in [&pipe_alone, &file_alone, &both] {
        fs::create_dir(relay.dir.path().join("later")).unwrap();
        relay.drain().await;
    }
    let events = report.size(1_000_000, "events");
    workload::fill_outbox(&client, events, 10_000).await;

    let alone = pipe_alone.drain().await;
    alone.stdout.assert_in_order(events);
    let alone = per_second(events, alone.time);
    let own = per_second(events, file_alone.drain().await.time);

    let obstacle = both.dir.path().join("later");
    fs::remove_dir_all(&obstacle).unwrap();
    fs::write(&obstacle, "").unwrap();
    let started = Instant::now();
    let (mut process, pipe) = both.start(&["run"]);
    eventually_within(LIMIT, "the pipe has all", async || pipe.lines() >= events).await;
    process.terminate().await.ok();
    let healthy = pipe.finish();
    healthy.assert_in_order(events);
    let beside = per_second(events, healthy.arrivals[events - 1] - started);

    fs::remove_file(&obstacle).unwrap();
    fs::create_dir(&obstacle).unwrap();
    let caught_up = both.drain().await;
    let written = fs::read(both.dir.path().join(LATER)).unwrap();
    assert_eq!(
        written.iter().filter(|&&byte| byte == b'\n').count(),
        events
    );

    report.columns("Both sinks", "One alone");
    report
        .rate("Events/s, the healthy sink", beside)
        .beside(alone)
        .ratio_at_least(0.6);
    report
        .rate(
            "Events/s, the other catching up",
            per_second(events, caught_up.time),
        )
        .beside(own)
        .ratio_at_least(0.6);
    let peak = megabytes(process.usage()).max(megabytes(caught_up.usage));
    report.cost("Memory, MB", peak).at_most(64.0);
}

/// One key gets 100,000 events as fast as they can be written, and its webhook takes 20 ms for each.
/// From then on, other keys get 100 events a second for 20 s.
pub async fn busy_key(report: &mut Report) {
    for mode in ["log", "poll"] {
        let (postgres, client) = workload::postgres().await;
        let receiver = HttpReceiver::new(|_| Reply::ok().after(Duration::from_millis(20))).await;
        let config =
            config(&postgres, "bench", &[&receiver.url()]).replace("\"log\"", &format!("{mode:?}"));
        let relay = Relay::new(&config);
        let (mut process, _pipe) = relay.start(&["run"]);
        process.until_logged("delivering").await;

        let (writer, mut sent) = (postgres.client().await, Vec::new());
        let burst = format!(
            "CALL fill_outbox({}, 1)",
            report.size(100_000, "events of one key")
        );
        let calm = async {
            let mut ticks = tokio::time::interval(Duration::from_millis(10));
            for number in 0..report.scaled(2000) {
                ticks.tick().await;
                sent.push(Instant::now());
                let insert = format!(
                    "INSERT INTO commitpost.outbox (aggregate_type, aggregate_id, event_type, payload) \
                     VALUES ('calm', '{number}', 'Changed', '{number}')"
                );
                client.batch_execute(&insert).await.unwrap();
            }
        };
        tokio::join!(writer.batch_execute(&burst), calm).0.unwrap();
        let delays = || {
            let requests = receiver.requests().into_iter();
            let delay = |request: commitpost_testkit::Request| {
                let number: usize = request.text().parse().ok()?;
                Some((request.arrived - sent[number]).as_secs_f64())
            };
            Vec::from_iter(requests.filter_map(delay))
        };
        let have_come = async || delays().len() >= sent.len();
        eventually("the calm keys have come", have_come).await;
        process.terminate().await.ok();
        let label = format!("`{mode}`: other keys' p99, s");
        report.time(&label, quantile(&delays(), 0.99)).at_most(1.0);
        let peak = megabytes(process.usage());
        report
            .cost(&format!("`{mode}`: memory, MB"), peak)
            .at_most(64.0);
    }
}
