//! `commitpost replay`

use commitpost_core::{Fault, counted};
use commitpost_relay::{config::Config, operations::Replay, pipeline::Pipeline};

use crate::{
    events::{Events, check_sink},
    output::say,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only to this sink
    #[arg(long, value_name = "NAME")]
    sink: Option<String>,
    /// Count the events, and record nothing
    #[arg(long)]
    dry_run: bool,
    /// Call off the replays that are not finished
    #[arg(long, conflicts_with_all = ["sink", "dry_run", "Events"])]
    cancel: bool,
    #[command(flatten)]
    events: Events,
}

pub async fn run(args: Args, config: Config) -> anyhow::Result<()> {
    let all = &config.pipelines;
    if args.cancel {
        return cancel(all).await;
    }
    check_sink(all, args.sink.as_deref())?;
    let selector = args.events.selector()?;
    let has_sink = |pipeline: &Pipeline| {
        args.sink
            .as_ref()
            .is_none_or(|sink| pipeline.routes.iter().any(|route| route.name == *sink))
    };
    // If no pipeline has an archive, none is skipped here, so that planning reports it.
    let is_concerned = |pipeline: &&Pipeline| {
        (pipeline.archived && has_sink(pipeline)) || all.iter().all(|other| !other.archived)
    };
    let mut plans = Vec::new();
    for pipeline in all.iter().filter(is_concerned) {
        let about = format!("pipeline {:?}", pipeline.name);
        let plan = Replay::plan(pipeline, selector.clone(), args.sink.clone(), all).await;
        let (replay, warnings) = plan.map_err(|fault: Fault| fault.about(&about))?;
        warnings
            .iter()
            .for_each(|warning| tracing::warn!("{about}: {warning}"));
        plans.push((pipeline, about, replay));
    }
    for (pipeline, about, replay) in &plans {
        let to = args
            .sink
            .as_ref()
            .map_or("every sink".to_owned(), |sink| format!("sink {sink:?}"));
        match replay.events {
            count if args.dry_run => {
                say!("{about}: would replay {} to {to}", counted(count, "event"))
            }
            0 => {}
            count => {
                replay.record(pipeline).await?;
                say!(
                    "{about}: {} to replay to {to}. A running relay starts within a second; otherwise the next one does",
                    counted(count, "event")
                );
            }
        }
    }
    anyhow::ensure!(
        args.dry_run || plans.iter().any(|(.., replay)| replay.events > 0),
        "the archive has no such event that was delivered, so there is nothing to replay. \
         `commitpost trace` shows where an event is"
    );
    Ok(())
}

async fn cancel(pipelines: &[Pipeline]) -> anyhow::Result<()> {
    let mut count = 0;
    for pipeline in pipelines {
        for Replay { done, events, .. } in Replay::cancel(pipeline).await? {
            say!(
                "pipeline {:?}: cancelled a replay after {done} of its {}",
                pipeline.name,
                counted(events, "event")
            );
            count += 1;
        }
    }
    if count == 0 {
        say!("no replay is under way");
    }
    Ok(())
}
