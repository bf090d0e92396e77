//! Finds events, and follows each from its commit to its effects.

use std::{
    borrow::Borrow,
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use commitpost::inbox::Policy;
use commitpost_core::{Event, Expiry, Fault, Journal, Outcome, Stored, counted};
use commitpost_sql::{
    sink::inbox::recall::{self, InboxStatus},
    source::outbox::Entry,
    state::{
        Selector,
        parking::lookup::{self, Parked},
    },
};
use serde::Serialize;
use tokio::time::timeout;

use super::{Inbox, Relays, audit::SKEW, inboxes::others};
use crate::{pipeline::Pipeline, route::Route};

pub struct Trace {
    pub event: Arc<Event>,
    pub steps: Vec<Step>,
    /// The pipelines that it was found in, and its row in each one's archive.
    origins: Vec<(usize, Option<Entry>)>,
    /// The inboxes of applications' own consumers, as the search listed them.
    inboxes: Arc<[Inbox]>,
}

/// What has become of an event at one place. It is part of `trace --json`.
#[derive(Serialize)]
pub struct Step {
    pub place: String,
    pub state: &'static str,
    pub mood: Progress,
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    Done,
    Waiting,
    Stuck,
    Unknown,
}

type StepState = (&'static str, Progress, String);

/// The newest `limit` events that are scheduled, archived or parked, oldest first. Only a scheduled
/// one has a step yet. The faults are of the places that could not be searched.
pub async fn search(
    pipelines: &[impl Borrow<Pipeline> + Sync],
    selector: &Selector,
    limit: u32,
) -> (Vec<Trace>, Vec<Fault>) {
    let (mut traces, mut faults) = (Vec::<Trace>::new(), Vec::new());
    let mut scheduled = Vec::new();
    let inboxes = Arc::<[Inbox]>::from(others(pipelines).await);
    let mut order = Vec::from_iter(0..pipelines.len());
    order.sort_by_key(|&index| !pipelines[index].borrow().archived);
    for index in order {
        let pipeline: &Pipeline = pipelines[index].borrow();
        let mut found = Vec::new();
        // First, or an event that moves into the outbox meanwhile would be found in neither place.
        let waiting = super::scheduled::search(pipeline, selector, limit).await;
        let searched = search_one(pipeline, selector, limit, &mut found).await;
        if let Err(fault) = searched.and(waiting.map(|rows| scheduled.extend(rows))) {
            faults.push(fault.about(format!("pipeline {:?}", pipeline.name)));
        }
        for (event, entry) in found {
            let origins = &mut trace_of(&mut traces, event, &inboxes).origins;
            if origins.iter().all(|(known, _)| *known != index) {
                origins.push((index, entry));
            }
        }
    }
    for Inbox {
        database, consumer, ..
    } in inboxes.iter()
    {
        let parked =
            |mut conn| async move { recall::search(&mut conn, consumer, selector, limit).await };
        let found = database
            .with(parked)
            .await
            .map_err(|fault| faults.push(fault));
        for event in found
            .into_iter()
            .flatten()
            .filter(|event| selector.selects(event))
        {
            trace_of(&mut traces, Arc::new(event), &inboxes);
        }
    }
    for (event, step) in scheduled {
        let trace = trace_of(&mut traces, Arc::new(event), &inboxes);
        if trace.origins.is_empty() || step.state == "refused" {
            trace.steps = vec![step];
        }
    }
    traces.sort_by_key(|trace| (trace.event.time, trace.event.version));
    traces.drain(..traces.len().saturating_sub(limit as usize));
    (traces, faults)
}

/// The event's trace, which is added if it has none yet.
fn trace_of<'a>(
    traces: &'a mut Vec<Trace>,
    event: Arc<Event>,
    inboxes: &Arc<[Inbox]>,
) -> &'a mut Trace {
    let same = |trace: &Trace| (&trace.event.id, &trace.event.source) == (&event.id, &event.source);
    let place = traces.iter().position(same).unwrap_or_else(|| {
        traces.push(Trace {
            event,
            steps: Vec::new(),
            origins: Vec::new(),
            inboxes: inboxes.clone(),
        });
        traces.len() - 1
    });
    &mut traces[place]
}

async fn search_one(
    pipeline: &Pipeline,
    selector: &Selector,
    limit: u32,
    found: &mut Vec<(Arc<Event>, Option<Entry>)>,
) -> Result<(), Fault> {
    if pipeline.archived {
        let entries = pipeline.archive().await?.latest(selector, limit).await?;
        found.extend(
            entries
                .into_iter()
                .map(|entry| (entry.event.clone(), Some(entry))),
        );
    }
    let is_unknown = found.is_empty();
    let mut add = |events: Vec<Event>| {
        let selected = events.into_iter().filter(|event| selector.selects(event));
        found.extend(selected.map(|event| (Arc::new(event), None)));
    };
    let parked = |mut conn| async move {
        lookup::search(
            &mut conn,
            &pipeline.scope,
            selector,
            limit,
            pipeline.max_event_size,
        )
        .await
    };
    add(pipeline.state.with(parked).await?);
    // The archive has those events too, until it is pruned.
    if is_unknown {
        let spooled = |mut conn| async move {
            lookup::search_spool(&mut conn, &pipeline.scope, selector, limit).await
        };
        add(pipeline.state.with(spooled).await?);
    }
    for route in &pipeline.routes {
        if let (Some(inbox), Some(database)) = (route.inbox(), &route.database) {
            let parked = |mut conn| async move {
                recall::search(&mut conn, inbox.consumer(), selector, limit).await
            };
            add(database.with(parked).await?);
        }
    }
    Ok(())
}

/// Fills in the steps of what [`search`] found in the same pipelines. `patience` is for each sink.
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

impl Trace {
    fn add(&mut self, place: String, (state, mood, detail): StepState) {
        if self.steps.iter().all(|step| step.place != place) {
            self.steps.push(Step {
                place,
                state,
                mood,
                detail,
            });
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

/// One sink's verdict on each event. `shaped` is what the route makes of the events.
async fn visit(
    pipeline: &Pipeline,
    route: &Route,
    events: &[Arc<Event>],
    shaped: &[Result<Arc<Event>, Outcome>],
    entries: &[Option<Entry>],
    patience: Duration,
) -> Result<Vec<StepState>, Fault> {
    let parked = pipeline.parked(route, events).await?;
    let (joined, delay) = (pipeline.joined(route).await?, delay(pipeline, route).await?);
    let standings = pipeline.recall(route, events).await?;
    let copies = match route.sink.journal() {
        Some(journal) => {
            let slow = |_| Fault::outage(format!("reading it back takes over {patience:?}"));
            Some(
                timeout(patience, read_back(journal, route.is_reversible(), events))
                    .await
                    .map_err(slow)
                    .flatten(),
            )
        }
        None => None,
    };
    let latest = route
        .inbox()
        .is_some_and(|inbox| inbox.policy() == Policy::Latest);
    let verdict = |index: usize| {
        let (event, entry) = (&events[index], &entries[index]);
        let (places, expiry) = match &copies {
            Some(Ok(copies)) => copies[index].clone(),
            Some(Err(_)) | None => Default::default(),
        };
        let is_whole = !event.event_type.is_empty();
        if is_whole && !route.wants(event) {
            let detail = "its type is not among the sink's `aggregate_types` or `event_types`";
            return ("left out", Progress::Unknown, detail.to_owned());
        } else if let Some(parked) = &parked[index] {
            return in_parking(parked, &delay);
        } else if is_whole && places.is_empty() && matches!(shaped[index], Err(Outcome::Filtered)) {
            return (
                "left out",
                Progress::Unknown,
                "the sink's `filter` drops it".to_owned(),
            );
        } else if let Some(verdict) = standings
            .as_ref()
            .and_then(|all| in_inbox(&all[index], latest))
        {
            return verdict;
        } else if !places.is_empty() {
            return (
                "stored",
                Progress::Done,
                format!("at {}", places.join(", and again at ")),
            );
        }
        match (entry, &copies) {
            (None, None) if standings.is_none() => (
                "unknown",
                Progress::Unknown,
                "it is not parked, and this sink keeps no record".to_owned(),
            ),
            (None, _) => ("not arrived", Progress::Waiting, delay.clone()),
            (Some(entry), _) if !entry.settled => ("pending", Progress::Waiting, delay.clone()),
            (Some(entry), _) if entry.row <= joined => (
                "unknown",
                Progress::Unknown,
                "it was delivered before the sink was added or changed".to_owned(),
            ),
            (_, Some(Err(fault))) => (
                "acknowledged",
                Progress::Done,
                format!("not read back: {fault}"),
            ),
            (_, None) if standings.is_none() => {
                ("acknowledged", Progress::Done, format!("by {}", route.url))
            }
            _ => match expiry.filter(|expiry| expiry.covers(event.time)) {
                Some(expiry) => (
                    "acknowledged",
                    Progress::Done,
                    format!("it is no longer stored, like others: {}", expiry.cause),
                ),
                None => (
                    "missing",
                    Progress::Stuck,
                    format!(
                        "it was acknowledged and is not there. Send it again with `commitpost replay --id {}`",
                        event.id
                    ),
                ),
            },
        }
    };
    let with_stub = |index: usize| match (verdict(index), &shaped[index]) {
        ((_, Progress::Done, detail), Ok(sent))
            if sent.is_stub() && !events[index].event_type.is_empty() =>
        {
            (
                "left out",
                Progress::Done,
                format!("a stub keeps its place ({detail})"),
            )
        }
        (verdict, _) => verdict,
    };
    Ok((0..events.len()).map(with_stub).collect())
}

/// Why an event may not have got to this sink yet.
async fn delay(pipeline: &Pipeline, route: &Route) -> Result<String, Fault> {
    let relays = Relays::of(pipeline).await?;
    let mut symptoms = relays.live.iter().flat_map(|(_, note)| &note.symptoms);
    let stalls = relays.stalls();
    let own = stalls.iter().find(|stall| stall.sink == route.name);
    Ok(match own.or(stalls.iter().find(|stall| !stall.spools)) {
        _ if relays.live.is_empty() => format!(
            "no relay is running pipeline {:?}. Start `commitpost run`",
            pipeline.name
        ),
        Some(stall) => stall.to_string(),
        None => match symptoms.next() {
            Some(symptom) => format!("a relay is running, but {symptom}"),
            None => "a relay is running, and no sink holds it back".to_owned(),
        },
    })
}

fn in_parking(parked: &Parked, delay: &str) -> StepState {
    let Parked {
        number,
        event_id,
        error,
        attempts,
        ..
    } = parked;
    let next = parked.retry_at.map(|time| {
        format!(
            "is tried again at {time:.0}, after {}: {error}",
            counted(*attempts, "attempt")
        )
    });
    match parked.state.as_str() {
        _ if parked.is_discarded() => (
            "discarded",
            Progress::Unknown,
            "an operator gave it up".to_owned(),
        ),
        "spooled" => (
            "spooled",
            Progress::Waiting,
            format!("in this sink's own backlog; {delay}"),
        ),
        "retry" => (
            "retrying",
            Progress::Waiting,
            format!("after {error}; {delay}"),
        ),
        "dead" if let Some(next) = &next => (
            "waiting for a retry",
            Progress::Waiting,
            format!("it {next}"),
        ),
        "held" if let Some(next) = &next => (
            "held",
            Progress::Waiting,
            format!("behind event {event_id}, which {next}"),
        ),
        "held" if error.is_empty() => ("being released", Progress::Waiting, delay.to_owned()),
        "held" => (
            "held",
            Progress::Stuck,
            format!(
                "behind event {event_id}, which was refused: {error}. Run `commitpost dead show {number}`"
            ),
        ),
        _ => (
            "dead letter",
            Progress::Stuck,
            format!("{error}. Run `commitpost dead retry {number}` once that is fixed"),
        ),
    }
}

fn in_inbox(standing: &InboxStatus, latest: bool) -> Option<StepState> {
    Some(match standing {
        InboxStatus::Applied(Some(time)) => ("applied", Progress::Done, format!("at {time}")),
        InboxStatus::Applied(None) => (
            "applied",
            Progress::Done,
            "the inbox has its record".to_owned(),
        ),
        InboxStatus::Passed(at) if latest => (
            "overtaken",
            Progress::Done,
            format!("the inbox is at version {at}"),
        ),
        InboxStatus::Passed(at) => (
            "skipped",
            Progress::Unknown,
            format!("the inbox went on without it, and is at version {at}"),
        ),
        InboxStatus::Waiting(at) => (
            "behind a gap",
            Progress::Stuck,
            format!(
                "the inbox is at version {at}, and lacks an earlier event. See `commitpost inbox gaps`"
            ),
        ),
        InboxStatus::Ready => (
            "being released",
            Progress::Waiting,
            "the consumer applies it next".to_owned(),
        ),
        InboxStatus::Dead { id, error } => (
            "dead letter",
            Progress::Stuck,
            format!("{error}. Run `commitpost dead retry {id}` once that is fixed"),
        ),
        InboxStatus::Discarded => (
            "discarded",
            Progress::Unknown,
            "an operator gave it up".to_owned(),
        ),
        InboxStatus::Forgotten => (
            "unknown",
            Progress::Unknown,
            "it is beyond the inbox's horizon".to_owned(),
        ),
        InboxStatus::Absent => return None,
    })
}

/// The first few places of each event, and its topic's expiry.
async fn read_back(
    journal: &dyn Journal,
    is_reversible: bool,
    events: &[Arc<Event>],
) -> Result<Vec<(Vec<String>, Option<Expiry>)>, Fault> {
    let topics = Vec::from_iter(events.iter().map(|event| journal.topic(Some(event))));
    let oldest = events.iter().map(|event| event.time).min().flatten();
    let since = oldest.and_then(|time| time.checked_sub(SKEW).ok());
    let indexes: HashMap<_, usize> = events
        .iter()
        .map(|event| (&*event.id, if is_reversible { &*event.source } else { "" }))
        .zip(0..)
        .collect();
    let (mut places, mut expiries) = (vec![Vec::new(); events.len()], HashMap::new());
    for topic in BTreeSet::from_iter(topics.iter().flatten()) {
        let mut visit = |Stored { event, place, .. }| {
            if let Some(&index) = indexes.get(&(&*event.id, &*event.source))
                && places[index].len() < 3
            {
                places[index].push(place);
            }
        };
        expiries.insert(topic, journal.read(topic, since, &mut visit).await?);
    }
    let expiry = |topic: &Option<String>| expiries.get(topic.as_ref()?).copied().flatten();
    Ok(places.into_iter().zip(topics.iter().map(expiry)).collect())
}
