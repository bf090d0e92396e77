//! One call of a sink, with the checks and the deadline that all sinks share.

use std::sync::Arc;

use commitpost_core::{Event, Key, Outcome, Sink, engine::Batch};

use crate::pipeline::{Pipeline, Route};

pub(super) struct Answered {
    pub batch: Batch,
    pub outcomes: Vec<Outcome>,
}

pub(super) async fn send(pipeline: &Pipeline, batch: Batch) -> Answered {
    // Each event's refusal, if it is not to reach the sink.
    let mut refusals = Vec::with_capacity(batch.events.len());
    let (mut passed, mut blocked) = (Vec::with_capacity(batch.events.len()), Vec::new());
    for event in &batch.events {
        refusals.push(
            if !blocked.is_empty() && blocked.contains(&Key::of(event)) {
                Some(Outcome::NotTried)
            } else if let Some(reason) = objection(pipeline, event) {
                blocked.push(Key::of(event));
                Some(Outcome::Rejected(reason))
            } else {
                passed.push(event.clone());
                None
            },
        );
    }
    let mut answers = call(&pipeline.routes[batch.sink], &passed)
        .await
        .into_iter();
    let outcomes = refusals
        .into_iter()
        .filter_map(|refusal| refusal.or_else(|| answers.next()))
        .collect();
    Answered { batch, outcomes }
}

/// Why no sink may be given this event.
fn objection(pipeline: &Pipeline, event: &Event) -> Option<String> {
    let size = event.data.len()
        + event
            .extensions
            .iter()
            .map(|(_, value)| value.len())
            .sum::<usize>();
    let limit = pipeline.max_event_size;
    event.defect.clone().or_else(|| {
        (size as u64 > limit).then(|| {
            format!("the event's size of {size} bytes is above the limit of {limit}. Raise max_event_size and retry it, or discard it")
        })
    })
    .or_else(|| pipeline.contracts.violation(event))
}

async fn call(route: &Route, events: &[Arc<Event>]) -> Vec<Outcome> {
    if events.is_empty() {
        return Vec::new();
    }
    let mut unanswered = Unanswered(Some(&*route.sink));
    let answer = route.sink.send(events);
    let outcomes = match route.deadline {
        None => answer.await,
        Some(deadline) => match tokio::time::timeout(deadline, answer).await {
            Ok(outcomes) => outcomes,
            Err(_) => {
                let silent = Outcome::unavailable(format!(
                    "no answer from {} within {deadline:?}",
                    route.url
                ));
                return vec![silent; events.len()];
            }
        },
    };
    unanswered.0 = None;
    outcomes
}

/// Resets the sink if its call is abandoned, at the deadline or at the end of a term.
struct Unanswered<'a>(Option<&'a dyn Sink>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if let Some(sink) = self.0 {
            sink.reset();
        }
    }
}
