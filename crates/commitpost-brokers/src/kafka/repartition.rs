//! Moves a topic to its new partition count, one stored step at a time.
//!
//! The request is a value in the store, and each step swaps it for the next. The command and every
//! running relay take steps, so whichever survives finishes the move. `routing` says why it is safe.
//!
//! The groups first pass the end offsets as they were at the request, while writes go on. A group
//! that is far behind, stopped or misspelt therefore never pauses the topic.

use commitpost_core::{Fault, Moves, Repartition};
use jiff::Timestamp;

use super::{
    cluster::Cluster,
    routing::{Epoch, History, Move, Routing},
};

pub async fn carry_out(
    routing: &Routing,
    cluster: &Cluster,
    request: &Repartition,
) -> Result<Moves, Fault> {
    match request {
        Repartition::Start { topic, groups } => {
            start(routing, cluster, topic.as_deref(), groups.as_deref()).await
        }
        Repartition::Continue { topic } => advance(routing, cluster, topic.as_deref()).await,
        Repartition::Cancel { topic } => cancel(routing, topic.as_deref()).await,
    }
}

async fn start(
    routing: &Routing,
    cluster: &Cluster,
    only: Option<&str>,
    groups: Option<&[String]>,
) -> Result<Moves, Fault> {
    let mut moves = Moves::default();
    for (topic, mut history, stored) in routing.all().await? {
        if only.is_some_and(|only| only != topic) {
            continue;
        }
        let from = history.current.partitions;
        if let Some(to) = &history.moving {
            if groups.is_some_and(|groups| groups != to.groups) {
                return Err(Fault::fatal(format!(
                    "topic {topic:?} is already moving, and waits for the groups {:?}. Run \
                     `commitpost repartition` with no group to go on, or with --cancel to give up",
                    to.groups
                )));
            }
            moves.waiting.push(waiting(&topic, from, to));
            continue;
        }
        let partitions = match cluster.partitions(&topic).await? {
            Some(partitions) if partitions != from => partitions,
            Some(_) => {
                let note = format!("topic {topic:?} already uses all of its {from} partitions");
                moves.notes.push(note);
                continue;
            }
            None => {
                let note = format!("topic {topic:?} no longer exists");
                moves.notes.push(note);
                continue;
            }
        };
        let Some(groups) = groups else {
            return Err(Fault::fatal(format!(
                "topic {topic:?} can move from {from} to {partitions} partitions. Name each \
                 consumer group that needs its order with --group, or pass --no-groups"
            )));
        };
        let to = Move {
            requested: Timestamp::now(),
            partitions,
            groups: groups.to_vec(),
            paused: false,
            ends: None,
        };
        moves.waiting.push(waiting(&topic, from, &to));
        history.moving = Some(to);
        if !routing.swap(&topic, stored.as_deref(), &history).await? {
            return Err(Fault::fatal(format!(
                "another command changed the routing of topic {topic:?} just now. Run this one again"
            )));
        }
    }
    Ok(moves)
}

/// Takes every step that can be taken now.
pub async fn advance(
    routing: &Routing,
    cluster: &Cluster,
    only: Option<&str>,
) -> Result<Moves, Fault> {
    loop {
        let (mut moves, mut stepped) = (Moves::default(), false);
        for (topic, (history, stored)) in routing.read().await?.0 {
            if only.is_some_and(|only| only != topic) {
                continue;
            }
            let Some(to) = &history.moving else {
                let (epoch, count) = (history.current.epoch, history.current.partitions);
                moves.notes.push(format!(
                    "topic {topic:?} uses {count} partitions, in epoch {epoch}"
                ));
                continue;
            };
            match step(cluster, &topic, &history, to).await? {
                Ok(next) => {
                    // If the compare-and-swap fails, another process has taken this step.
                    if routing.swap(&topic, Some(&stored), &next).await? && next.moving.is_none() {
                        let Epoch {
                            epoch, partitions, ..
                        } = next.current;
                        tracing::info!(
                            "topic {topic:?}: epoch {epoch} uses {partitions} partitions"
                        );
                    }
                    stepped = true;
                }
                Err(behind) => {
                    let state = waiting(&topic, history.current.partitions, to);
                    moves.waiting.push(format!("{state}; {behind}"));
                }
            }
        }
        if !stepped {
            moves.waiting.sort();
            return Ok(moves);
        }
    }
}

/// Returns the move's next state, or what the move is waiting for.
async fn step(
    cluster: &Cluster,
    topic: &str,
    history: &History,
    to: &Move,
) -> Result<Result<History, String>, Fault> {
    let mut next = history.clone();
    let old = history.current.partitions.min(to.partitions);
    let Some(ends) = &to.ends else {
        let spans = cluster.offsets(topic, old, None).await?;
        let ends = Some(spans.iter().map(|span| span.end).collect());
        next.moving = Some(Move { ends, ..to.clone() });
        return Ok(Ok(next));
    };
    for group in &to.groups {
        let spans = cluster.offsets(topic, old, Some(group)).await?;
        let behind = spans.iter().zip(ends).map(|(span, &end)| span.before(end));
        let behind: i64 = behind.sum();
        if behind > 0 {
            return Ok(Err(
                match spans.iter().any(|span| span.committed.is_some()) {
                    true => format!("group {group:?} has {behind} records to go"),
                    false => format!("group {group:?} has committed nothing here: check its name"),
                },
            ));
        }
    }
    if to.paused {
        next.earlier.push(history.current.clone());
        next.current = Epoch {
            epoch: history.current.epoch + 1,
            parent: Some(history.current.epoch),
            partitions: to.partitions,
            since: Timestamp::now(),
            drained_by: to.groups.clone(),
        };
        next.moving = None;
    } else {
        next.moving = Some(Move {
            paused: true,
            ends: None,
            ..to.clone()
        });
    }
    Ok(Ok(next))
}

async fn cancel(routing: &Routing, only: Option<&str>) -> Result<Moves, Fault> {
    let mut moves = Moves::default();
    loop {
        let chosen = |(topic, (history, _)): &(String, (History, String))| {
            history.moving.is_some() && only.is_none_or(|only| only == topic)
        };
        let found = routing.read().await?.0.into_iter().find(chosen);
        let Some((topic, (mut history, stored))) = found else {
            return Ok(moves);
        };
        history.moving = None;
        if routing.swap(&topic, Some(&stored), &history).await? {
            let count = history.current.partitions;
            let note = format!("topic {topic:?} stays on {count} partitions");
            moves.notes.push(note);
        }
    }
}

pub fn waiting(topic: &str, from: i32, to: &Move) -> String {
    let writes = if to.paused { "are paused" } else { "go on" };
    let to = to.partitions;
    format!("topic {topic:?} is moving from {from} to {to} partitions, and writes {writes}")
}
