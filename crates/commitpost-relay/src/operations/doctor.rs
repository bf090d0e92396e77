//! Checks everything that a pipeline needs.

use commitpost_core::{Fault, Finding, Level};
use commitpost_sql::{Database, migrate, parking::letters};
use tokio::time::timeout;

use super::PATIENCE;
use crate::pipeline::{Pipeline, Route};

/// The findings about each part of the pipeline, under a heading.
pub async fn doctor(pipeline: &Pipeline) -> Vec<(String, Vec<Finding>)> {
    let source = examine(pipeline.source_database.as_ref(), pipeline.source.inspect()).await;
    let mut parts = vec![(format!("source {}", pipeline.source_url), source)];
    for route in &pipeline.routes {
        let mut findings = examine(route.database.as_ref(), route.sink.inspect()).await;
        inspect_copies(pipeline, route, &mut findings).await;
        parts.push((format!("sink {:?} {}", route.name, route.url), findings));
    }
    parts.push((
        format!("state {}", pipeline.state),
        vec![state(pipeline).await],
    ));
    parts
}

/// Adds a mirror's tables, if its database and its source's are sound enough to look.
async fn inspect_copies(pipeline: &Pipeline, route: &Route, findings: &mut Vec<Finding>) {
    if let (Some(mirror), Some(database)) = (route.mirror(), &route.database)
        && findings.iter().all(|finding| finding.level != Level::Fail)
        && let Ok(tables) = pipeline.source.tables().await
    {
        let samples = tables.iter().map(|table| table.sample());
        let samples = samples.filter(|event| route.wants(event)).collect();
        findings.extend(mirror.inspect(database, samples).await);
    }
}

async fn examine(
    database: Option<&Database>,
    inspect: impl Future<Output = Vec<Finding>>,
) -> Vec<Finding> {
    if let Some(database) = database
        && let Err(fault) = migrate::check(database).await
    {
        return vec![Finding::fail(fault)];
    }
    let silent = |_| {
        vec![Finding::fail(format!(
            "no answer within {PATIENCE:?}. Check the address and the server"
        ))]
    };
    timeout(PATIENCE, inspect).await.unwrap_or_else(silent)
}

async fn state(pipeline: &Pipeline) -> Finding {
    let count = |mut conn| async move { letters::count(&mut conn, &pipeline.scope).await };
    match migrate::check(&pipeline.state).await {
        Ok(()) => match pipeline.state.with(count).await {
            Ok(parked) if parked.is_empty() => Finding::ok("ready, with no dead letters"),
            Ok(_) => Finding::warn("there are dead letters. See `commitpost dead list`"),
            Err(fault) => Finding::fail(fault),
        },
        Err(Fault::Fatal(reason)) if pipeline.separate_state => Finding::warn(format!(
            "`commitpost run` will try to set it up. For now: {reason}"
        )),
        Err(fault) => Finding::fail(fault),
    }
}
