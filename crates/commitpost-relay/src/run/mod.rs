//! Runs one pipeline, term after term.

mod prepare;
mod pump;
mod replay;
mod send;
mod term;
mod watch;

use std::{sync::Arc, time::Duration};

use commitpost_core::{Fault, Store};
use commitpost_sql::lease::Member;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use watch::{Complaints, Watch};

use crate::{
    operations::Replay,
    pipeline::{Pipeline, STOPPED},
};

/// How long a drain tries to reach a source that it has never reached.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    Follow,
    Drain,
}

/// What outlives a term.
struct Run {
    pipeline: Arc<Pipeline>,
    goal: Goal,
    stop: CancellationToken,
    member: Member,
    watch: Watch,
    /// Those that a drain has to carry out.
    replays: OnceCell<Vec<Replay>>,
}

/// How a term without a fault ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Drained,
    Interrupted,
}

pub(crate) async fn supervise(
    pipeline: Arc<Pipeline>,
    goal: Goal,
    stop: CancellationToken,
) -> Result<(), Fault> {
    let member = Member::new(
        pipeline.lease_database().clone(),
        &pipeline.scope,
        pipeline.source.sharing(),
        pipeline.sinks_hash(),
    );
    let run = Run {
        watch: Watch::new(&pipeline),
        pipeline,
        goal,
        stop,
        member,
        replays: OnceCell::new(),
    };
    let result = run.terms().await;
    run.pipeline.vitals.end(result.as_ref().err());
    let farewell = async {
        if let (Err(fault), false) = (&result, run.stop.is_cancelled()) {
            let _ = run
                .pipeline
                .store(None)
                .put(STOPPED, &fault.to_string())
                .await;
        }
        run.member.leave().await
    };
    // If the database is away, the leases run out by themselves.
    let _ = timeout(Duration::from_secs(2), farewell).await;
    result.map_err(|fault| fault.about(format!("pipeline {:?}", run.pipeline.name)))
}

impl Run {
    async fn terms(&self) -> Result<(), Fault> {
        let (name, policy) = (&self.pipeline.name, self.pipeline.policy);
        let (began, mut failures, mut complaints) = (Instant::now(), 0, Complaints::default());
        while !self.stop.is_cancelled() {
            let term_began = Instant::now();
            match self.term().await {
                Ok(End::Drained) => return Ok(()),
                Ok(End::Interrupted) => failures = 0,
                Err(Fault::Outage(reason))
                    if self.goal == Goal::Follow
                        || self.watch.has_started()
                        || began.elapsed() < DRAIN_PATIENCE =>
                {
                    if term_began.elapsed() > policy.backoff_max {
                        failures = 0;
                    }
                    failures += 1;
                    self.pipeline.vitals.interrupt(&reason);
                    if complaints.is_news(&reason) {
                        tracing::warn!("pipeline {name:?}: {reason}; trying again");
                    }
                    self.stop
                        .run_until_cancelled(sleep(policy.backoff(failures)))
                        .await;
                }
                Err(fault) => return Err(fault),
            }
        }
        match self.goal {
            Goal::Follow => Ok(()),
            Goal::Drain => Err(Fault::fatal("stopped before the drain was complete")),
        }
    }
}
