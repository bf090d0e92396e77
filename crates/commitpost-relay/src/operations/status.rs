//! A pipeline's backlog and problems. These types are the format of `status --json`.

use std::{collections::BTreeMap, time::Duration};

use commitpost_core::{Fault, Report, Store, counted};
use commitpost_sql::{
    lease, migrate,
    parking::letters::{self, Counts},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::time::timeout;

use super::{PATIENCE, Replay};
use crate::pipeline::{Pipeline, STOPPED};

#[derive(Default, Serialize)]
pub struct Status {
    pub name: String,
    /// The relays that are running it, standbys included.
    pub relays: usize,
    pub source: Map<String, Value>,
    pub sinks: Vec<SinkStatus>,
    /// The sinks that keep the position from moving.
    pub held_back_by: Vec<Stall>,
    /// What recorded replays have left to do.
    pub events_to_replay: u64,
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub struct SinkStatus {
    pub name: String,
    #[serde(flatten)]
    pub facts: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stall {
    pub sink: String,
    pub seconds: u64,
    pub error: String,
}

/// What a relay leaves with each beat.
#[derive(Default, Deserialize)]
struct Note {
    #[serde(default)]
    stalls: Vec<Stall>,
}

/// Whatever cannot be read is one of the problems.
pub async fn status(pipeline: &Pipeline) -> Status {
    status_within(pipeline, PATIENCE).await
}

/// [`status`] that gives each sink only so long to answer.
pub async fn status_within(pipeline: &Pipeline, patience: Duration) -> Status {
    let mut status = Status {
        name: pipeline.name.clone(),
        ..Status::default()
    };
    let mut parked = read_state(pipeline, &mut status)
        .await
        .unwrap_or_else(|fault| {
            status.problems.push(fault.to_string());
            BTreeMap::new()
        });

    status.source = status
        .absorb("source", pipeline.source.report(), PATIENCE)
        .await;
    status
        .source
        .insert("url".into(), pipeline.source_url.to_string().into());
    let age = status
        .source
        .get("oldest_pending_seconds")
        .and_then(Value::as_f64);
    if let Some(age) = age.filter(|&age| age > pipeline.max_lag.as_secs_f64()) {
        let advice = if status.relays == 0 {
            "Start `commitpost run`"
        } else {
            "Check the sinks with `commitpost doctor`"
        };
        status.problems.push(format!(
            "an event has been pending for {age:.0} s, which is past max_lag. {advice}"
        ));
    }

    for route in &pipeline.routes {
        let mut facts = status
            .absorb(
                &format!("sink {:?}", route.name),
                route.sink.report(),
                patience,
            )
            .await;
        facts.insert("url".into(), route.url.to_string().into());
        status.add_sink(
            &route.name,
            facts,
            parked.remove(&route.name).unwrap_or_default(),
        );
    }
    for (name, counts) in parked {
        status.add_sink(&name, Map::new(), counts);
    }
    status
}

/// The number of running relays, and the sinks that hold any of them back.
pub(super) async fn relays(pipeline: &Pipeline) -> Result<(usize, Vec<Stall>), Fault> {
    let notes = |mut conn| async move { lease::notes(&mut conn, &pipeline.scope).await };
    let notes = pipeline.lease_database().with(notes).await?;
    let mut stalls: Vec<Stall> = Vec::new();
    for note in &notes {
        for stall in serde_json::from_str::<Note>(note)
            .unwrap_or_default()
            .stalls
        {
            if stalls.iter().all(|known| known.sink != stall.sink) {
                stalls.push(stall);
            }
        }
    }
    Ok((notes.len(), stalls))
}

async fn read_state(
    pipeline: &Pipeline,
    status: &mut Status,
) -> Result<BTreeMap<String, Counts>, Fault> {
    migrate::check(&pipeline.state).await?;
    let scope = &pipeline.scope;
    (status.relays, status.held_back_by) = relays(pipeline).await?;
    for Stall {
        sink,
        seconds,
        error,
    } in &status.held_back_by
    {
        status.problems.push(format!(
            "sink {sink:?} has held the pipeline back for {seconds} s: {error}"
        ));
    }
    let left = |replay: &Replay| replay.events.saturating_sub(replay.done);
    status.events_to_replay = Replay::waiting(pipeline).await?.iter().map(left).sum();
    if let Some(fault) = pipeline.store(None).get(STOPPED).await? {
        status.problems.push(format!("a relay stopped: {fault}"));
    }
    pipeline
        .state
        .with(|mut conn| async move { letters::count(&mut conn, scope).await })
        .await
}

impl Status {
    /// Takes a report's problems and returns its facts.
    async fn absorb(
        &mut self,
        part: &str,
        report: impl Future<Output = Result<Report, Fault>>,
        patience: Duration,
    ) -> Map<String, Value> {
        let silent = |_| Fault::outage(format!("no answer within {patience:?}"));
        let report = timeout(patience, report).await.map_err(silent).flatten();
        let report = report.unwrap_or_else(|fault| Report {
            problems: vec![fault.to_string()],
            ..Report::default()
        });
        self.problems.extend(
            report
                .problems
                .iter()
                .map(|problem| format!("{part}: {problem}")),
        );
        report.facts
    }

    fn add_sink(&mut self, name: &str, mut facts: Map<String, Value>, counts: Counts) {
        let Counts {
            dead_letters,
            held_events,
            held_keys,
        } = counts;
        facts.insert("dead_letters".into(), dead_letters.into());
        facts.insert("held_events".into(), held_events.into());
        facts.insert("held_keys".into(), held_keys.into());
        if dead_letters > 0 {
            self.problems.push(format!(
                "sink {name:?} has {} and {}. See `commitpost dead list`",
                counted(dead_letters, "dead letter"),
                counted(held_keys, "held key")
            ));
        }
        self.sinks.push(SinkStatus {
            name: name.to_owned(),
            facts,
        });
    }
}
