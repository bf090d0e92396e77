//! `commitpost snapshot` and `commitpost rebuild`

use anyhow::bail;
use commitpost_core::Request;

use crate::{
    output::{inert, say},
    selection::Selection,
};

#[derive(clap::Args)]
pub struct Args {
    /// A table that a pipeline captures, such as public.orders
    table: String,
}

#[derive(clap::Args)]
pub struct RebuildArgs {
    /// Only this pipeline [default: each that captures tables]
    #[arg(value_name = "PIPELINE")]
    name: Option<String>,
}

pub async fn run(args: Args, selection: Selection) -> anyhow::Result<()> {
    let subject = format!("the table {}", inert(&args.table));
    record(Request::Snapshot(args.table), &subject, selection).await
}

pub async fn rebuild(args: RebuildArgs, mut selection: Selection) -> anyhow::Result<()> {
    selection.pipeline = args.name.or(selection.pipeline);
    record(Request::Rebuild, "any table", selection).await
}

async fn record(request: Request, subject: &str, selection: Selection) -> anyhow::Result<()> {
    let mut concerned = false;
    for pipeline in selection.load()?.pipelines {
        let about = format!("pipeline {:?}", pipeline.name);
        let recorded = pipeline.source.request(&request).await;
        if let Some(what) = recorded.map_err(|fault| fault.about(&about))? {
            let what = inert(&what);
            say!("{about}: requested {what}. The running relay carries it out, or else the next");
            concerned = true;
        }
    }
    if !concerned {
        bail!("no pipeline captures {subject}. See `capture` in the source's config");
    }
    Ok(())
}
