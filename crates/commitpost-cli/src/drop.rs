//! `commitpost drop`

use commitpost_relay::operations::retire;

use crate::{output::say, selection::Selection};

#[derive(clap::Args)]
pub struct Args {
    /// A pipeline of the config, or with --from one that is no longer in it
    #[arg(value_name = "PIPELINE")]
    name: String,
    /// Only what is parked for this sink
    #[arg(long, value_name = "NAME")]
    sink: Option<String>,
    /// Delete parked events too, although they were never delivered
    #[arg(long)]
    force: bool,
}

pub async fn run(args: Args, mut selection: Selection) -> anyhow::Result<()> {
    selection.pipeline = Some(args.name);
    for pipeline in selection.load()?.pipelines {
        let about = format!("pipeline {:?}", pipeline.name);
        let removed = retire(&pipeline, args.sink.as_deref(), args.force)
            .await
            .map_err(|fault| fault.about(&about))?;
        if removed.is_empty() {
            say!("{about}: nothing was left to remove");
        }
        for thing in removed {
            say!("{about}: removed {thing}");
        }
    }
    Ok(())
}
