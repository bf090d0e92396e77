//! How long events wait when the relay that owns their key is killed or frozen.

use std::time::Instant;

use commitpost_testkit::Signal;

use crate::{relay::Relay, report::Report, workload};

/// Enough that each relay owns some.
const KEYS: usize = 100;

pub async fn run(report: &mut Report) {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let (postgres, client) = workload::postgres().await;
        let relay = Relay::to_stdout(&postgres.url(), "");
        let (mut victim, _unread) = relay.start(&["run"]);
        let (mut heir, pipe) = relay.start(&["run"]);
        for process in [&mut victim, &mut heir] {
            process.until_logged("16 of its 32 buckets").await;
        }

        victim.signal(signal);
        let started = Instant::now();
        let fill = format!("CALL fill_outbox({KEYS}, {KEYS})");
        client.batch_execute(&fill).await.unwrap();
        heir.until("all came", async || pipe.lines() == KEYS).await;
        heir.terminate().await.ok();
        let waited = pipe.finish().arrivals[KEYS - 1] - started;
        let label = format!("After {signal}, s");
        report.time(&label, waited.as_secs_f64()).at_most(5.0);
    }
}
