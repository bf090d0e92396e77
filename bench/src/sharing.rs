//! What more polling relays gain when the sink is the slow part.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use commitpost_testkit::{HttpReceiver, Reply, Request, eventually_within};

use crate::{
    relay::{LIMIT, Relay},
    report::{Report, per_second},
    workload,
};

/// How long the webhook takes to answer.
const DELAY: Duration = Duration::from_millis(50);

pub async fn run(report: &mut Report) {
    let events = report.size(20_000, "events");
    let alone = events_per_second(1, events).await;
    report.columns("Together", "One relay");
    for relays in [2, 4] {
        let rate = events_per_second(relays, events).await;
        report
            .rate(&format!("{relays} relays: events/s"), rate)
            .beside(alone);
    }
}

async fn events_per_second(relays: usize, events: usize) -> f64 {
    let (postgres, client) = workload::postgres().await;
    let received = Arc::new(AtomicUsize::new(0));
    let count = received.clone();
    let webhook = HttpReceiver::new(move |_| {
        count.fetch_add(1, Ordering::Relaxed);
        Reply::ok().after(DELAY)
    })
    .await;
    let relay = Relay::new(&format!(
        "[pipelines.bench.source]\nurl = {:?}\n[[pipelines.bench.sinks]]\nurl = {:?}\n",
        postgres.url(),
        webhook.url()
    ));
    let mut processes: Vec<_> = (0..relays).map(|_| relay.start(&["run"]).0).collect();
    for process in &mut processes {
        let share = match relays {
            1 => "delivering from".to_owned(),
            _ => format!("({} of its 32 buckets", 32 / relays),
        };
        process.until_logged(&share).await;
    }

    let fill = format!("CALL fill_outbox({events}, 10000)");
    client.batch_execute(&fill).await.unwrap();
    let all_came = async || received.load(Ordering::Relaxed) >= events;
    eventually_within(LIMIT, "all came", all_came).await;
    for process in &mut processes {
        process.terminate().await.ok();
    }
    let requests = webhook.requests();
    assert_eq!(requests.len(), events, "the number of events");
    assert_in_order(&requests);
    per_second(events, requests[events - 1].arrived - requests[0].arrived)
}

fn assert_in_order(requests: &[Request]) {
    let mut last = HashMap::new();
    for request in requests {
        let version = request.header("ce-aggregateversion");
        let previous = last.insert(request.header("ce-subject"), version);
        assert_eq!(
            request.header("ce-previousversion"),
            previous.unwrap_or("0")
        );
    }
}
