//! Follows events through their pipelines' sinks, and on to the consumers of those.

use std::{borrow::Borrow, time::Duration};

use commitpost::inbox::Policy;
use commitpost_core::{Fault, Outcome};
use commitpost_sql::sink::inbox::recall;
use tokio::time::timeout;

use super::{Progress, StepState, Trace, sink::visit, states::in_inbox};
use crate::{operations::Inbox, pipeline::Pipeline};

/// Fills in the steps of what [`search`](super::search()) found in the same pipelines. `patience` is for each sink.
pub async fn follow(
    pipelines: &[impl Borrow<Pipeline> + Sync],
    traces: &mut [Trace],
    patience: Duration,
) {
    let pipelines = Vec::from_iter(pipelines.iter().map(Borrow::<Pipeline>::borrow));
    let mut order = Vec::from_iter(0..pipelines.len());
    order.sort_by_key(|&index| !pipelines[index].archived);
    for index in order {
        let pipeline = pipelines[index];
        let mut own = Vec::new();
        for trace in traces.iter_mut() {
            let Some((_, entry)) = trace
                .origins
                .iter()
                .find(|(origin, _)| *origin == index)
                .cloned()
            else {
                continue;
            };
            if entry.is_some() {
                let time = trace
                    .event
                    .time
                    .map(|time| format!(" at {time}"))
                    .unwrap_or_default();
                let detail = format!("written{time} to {}", pipeline.source_url);
                trace.add("outbox".to_owned(), ("committed", Progress::Done, detail));
            }
            own.push((trace, entry));
        }
        if own.is_empty() {
            continue;
        }
        let events = Vec::from_iter(own.iter().map(|(trace, _)| trace.event.clone()));
        let entries = Vec::from_iter(own.iter().map(|(_, entry)| entry.clone()));
        for route in &pipeline.routes {
            let shaped = route.shape(&events).await;
            let verdicts = within(
                patience,
                events.len(),
                visit(pipeline, route, &events, &shaped, &entries, patience / 2),
            )
            .await;
            for ((trace, _), verdict) in own.iter_mut().zip(verdicts) {
                trace.add(format!("{}/{}", pipeline.name, route.name), verdict);
            }
            // A consumer sees what this sink was given.
            let (mut sent, mut is_sent) = (events.clone(), Vec::new());
            for (event, shaped) in sent.iter_mut().zip(shaped) {
                is_sent.push(route.wants(event) && !matches!(shaped, Err(Outcome::Filtered)));
                *event = shaped.unwrap_or_else(|_| event.clone());
            }
            let unarchived = vec![None; events.len()];
            let consumers = Vec::from_iter(pipelines.iter().filter(|other| other.reads(route)));
            for consumer in consumers {
                for end in &consumer.routes {
                    let shaped = end.shape(&sent).await;
                    let verdicts = within(
                        patience,
                        events.len(),
                        visit(consumer, end, &sent, &shaped, &unarchived, patience / 2),
                    )
                    .await;
                    for (((trace, _), verdict), &is_sent) in
                        own.iter_mut().zip(verdicts).zip(&is_sent)
                    {
                        if is_sent && consumer.subscribes(route, &trace.event) {
                            trace.add(format!("{}/{}", consumer.name, end.name), verdict);
                        }
                    }
                }
            }
        }
    }
    let Some(inboxes) = traces.first().map(|trace| trace.inboxes.clone()) else {
        return;
    };
    for inbox in inboxes.iter() {
        follow_into(inbox, traces).await;
    }
}

/// Adds a step to each event that the inbox of an application's own consumer knows.
async fn follow_into(
    Inbox {
        database, consumer, ..
    }: &Inbox,
    traces: &mut [Trace],
) {
    let events = &Vec::from_iter(traces.iter().map(|trace| trace.event.clone()));
    let read = |mut conn| async move {
        let policy = recall::apparent_policy(&mut conn, consumer)
            .await?
            .unwrap_or(Policy::Dedupe);
        let standings = recall::standings(&mut conn, consumer, policy, events).await?;
        Ok(Vec::from_iter(standings.iter().map(|standing| {
            in_inbox(standing, policy == Policy::Latest)
        })))
    };
    let unknown =
        |fault: Fault| vec![Some(("unknown", Progress::Unknown, fault.to_string())); events.len()];
    let verdicts = database.with(read).await.unwrap_or_else(unknown);
    for (trace, verdict) in traces.iter_mut().zip(verdicts) {
        if let Some(verdict) = verdict {
            trace.add(format!("inbox of {consumer}"), verdict);
        }
    }
}

async fn within(
    patience: Duration,
    count: usize,
    visit: impl Future<Output = Result<Vec<StepState>, Fault>>,
) -> Vec<StepState> {
    let silent = |_| Fault::outage(format!("no answer within {patience:?}"));
    let verdicts = timeout(patience, visit).await.map_err(silent).flatten();
    verdicts.unwrap_or_else(|fault| vec![("unknown", Progress::Unknown, fault.to_string()); count])
}
