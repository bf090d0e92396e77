//! What must be true before a term takes a lease.

use commitpost_core::{Fault, Store};
use commitpost_sql::migrate;

use crate::pipeline::Pipeline;

pub(super) async fn prepare(pipeline: &Pipeline) -> Result<(), Fault> {
    if let Some(database) = &pipeline.source_database {
        migrate::check(database).await?;
    }
    match migrate::check(&pipeline.state).await {
        Err(Fault::Fatal(_)) if pipeline.separate_state => {
            migrate::init(&pipeline.state).await?;
        }
        checked => checked?,
    }
    for route in &pipeline.routes {
        // A sink that is away is the engine's business.
        if let Some(database) = route
            .database
            .as_ref()
            .filter(|database| !database.is(&pipeline.state))
            && let Err(Fault::Fatal(reason)) = migrate::check(database).await
        {
            return Err(Fault::fatal(format!("sink {:?}: {reason}", route.name)));
        }
    }
    check_sink_names(pipeline).await
}

/// Holds and inbox records belong to a sink's name. If sinks that are named by their place swap
/// places, one would get the other's.
async fn check_sink_names(pipeline: &Pipeline) -> Result<(), Fault> {
    let store = pipeline.store(None);
    let known = store.list("sink/").await?;
    let mut changed = Vec::new();
    for route in &pipeline.routes {
        let Some(identity) = &route.identity else {
            continue;
        };
        let record = (format!("sink/{}", route.name), identity.clone());
        if known.contains(&record) {
            continue;
        }
        let is_kept = |name: &str| {
            let same = |other: &&crate::pipeline::Route| other.identity.as_ref() == Some(identity);
            pipeline
                .routes
                .iter()
                .filter(same)
                .any(|other| other.name == name)
        };
        let former = known
            .iter()
            .filter(|(_, other)| other == identity)
            .filter_map(|(name, _)| name.strip_prefix("sink/"));
        if let Some(former) = former.into_iter().find(|name| !is_kept(name)) {
            return Err(Fault::fatal(format!(
                "the sink {} has moved in the config, which would rename it from {former:?} to {:?}. \
                 Give it name = {former:?}",
                route.url, route.name
            )));
        }
        changed.push(record);
    }
    for (name, identity) in changed {
        store.put(&name, &identity).await?;
    }
    Ok(())
}
