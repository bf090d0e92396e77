//! `commitpost run`

use commitpost_relay::{Relay, config::Config};
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Args)]
pub struct Args {
    /// Carry out recorded requests, deliver all that is committed now, and exit
    #[arg(long)]
    drain: bool,
}

pub async fn run(args: Args, config: Config) -> anyhow::Result<()> {
    config.require_sinks()?;
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let shutdown = async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("finishing what is in flight; Ctrl-C stops at once");
        tokio::spawn(async move {
            interrupt.recv().await;
            std::process::exit(130);
        });
    };
    let relay = Relay::from_config(config);
    Ok(if args.drain {
        relay.drain(shutdown).await
    } else {
        relay.run(shutdown).await
    }?)
}
