//! Scheduled events in `status`, `doctor` and `trace`.

use commitpost_core::{Event, Fault, Finding, Report};
use commitpost_sql::{
    Database,
    source::scheduled::{self, Scheduled},
    state::Selector,
};

use super::trace::{Progress, Step};
use crate::pipeline::Pipeline;

fn database(pipeline: &Pipeline) -> Option<&Database> {
    let database = pipeline.source_database.as_ref();
    database.filter(|_| pipeline.archived)
}

pub(super) async fn report(pipeline: &Pipeline, relays: Option<usize>) -> Result<Report, Fault> {
    let Some(database) = database(pipeline) else {
        return Ok(Report::default());
    };
    let has_relay = relays != Some(0);
    scheduled::report(
        database,
        has_relay,
        pipeline.max_unattended,
        pipeline.max_lag,
    )
    .await
}

pub(super) async fn inspect(pipeline: &Pipeline) -> Option<Finding> {
    scheduled::inspect(database(pipeline)?).await
}

/// The events that have yet to enter the outbox, each with its only step.
pub(super) async fn search(
    pipeline: &Pipeline,
    selector: &Selector,
    limit: u32,
) -> Result<Vec<(Event, Step)>, Fault> {
    let Some(database) = database(pipeline) else {
        return Ok(Vec::new());
    };
    let rows = scheduled::search(database, selector, limit).await?;
    Ok(Vec::from_iter(rows.into_iter().map(|row| {
        let step = step(&row);
        (row.event, step)
    })))
}

fn step(row: &Scheduled) -> Step {
    let name = row.name.as_ref().map(|name| format!(", as {name:?}"));
    let time = row
        .event
        .time
        .map_or("no known time".to_owned(), |time| time.to_string());
    let due = format!("due at {time}{}", name.unwrap_or_default());
    let (state, mood, detail) = match (&row.error, row.overdue) {
        (Some(error), _) => (
            "refused",
            Progress::Stuck,
            format!("{due}: {error}. Update or delete row {}", row.row),
        ),
        (None, Some(late)) if late.as_secs() > 0 => (
            "overdue",
            Progress::Stuck,
            format!("{due}. See `commitpost status`"),
        ),
        (None, _) => ("waiting", Progress::Waiting, due),
    };
    Step {
        place: "scheduled".to_owned(),
        state,
        mood,
        detail,
    }
}
