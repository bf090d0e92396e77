//! `commitpost run`

use std::sync::Arc;

use commitpost_relay::{Relay, config::Config};
use tokio::signal::unix::{SignalKind, signal};

use crate::monitor;

#[derive(clap::Args)]
pub struct Args {
    /// Carry out recorded requests, deliver all that is committed now, and exit
    #[arg(long)]
    drain: bool,
    /// Serve the dashboard, /metrics, /healthz and /readyz here, in place of the config's `listen`
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "drain")]
    listen: Option<String>,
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
    let pipelines: Vec<_> = config.pipelines.into_iter().map(Arc::new).collect();
    let monitoring = config.monitoring;
    // A drain often runs beside a relay that has the port.
    if let Some(address) = args.listen.or(monitoring.listen).filter(|_| !args.drain) {
        monitor::listen(&address, monitoring.token, &pipelines).await?;
    }
    let exporter = monitoring
        .otlp
        .map(|url| monitor::Exporter::start(&url, &monitoring.otlp_headers, &pipelines))
        .transpose()?;
    let result = Relay::drive(pipelines, args.drain, shutdown).await;
    if let Some(exporter) = exporter {
        exporter.flush().await;
    }
    Ok(result?)
}
