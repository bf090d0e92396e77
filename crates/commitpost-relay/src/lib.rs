//! The commitpost relay, for embedding in an application.
//!
//! ```no_run
//! # async fn example() -> Result<(), commitpost_relay::Error> {
//! let relay = commitpost_relay::Relay::from_file("commitpost.toml")?;
//! relay.run(async { tokio::signal::ctrl_c().await.unwrap() }).await
//! # }
//! ```
//!
//! Modules that this documentation does not show serve the `commitpost` command and have no stable
//! API.

#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod operations;
#[doc(hidden)]
pub mod pipeline;
mod run;

use std::{fmt, path::Path, sync::Arc};

use commitpost_core::Fault;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{config::Config, run::Goal};

/// The pipelines of one config.
pub struct Relay(Config);

impl Relay {
    /// Reads a config file. Nothing is connected to yet.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self(Config::from_file(path.as_ref())?))
    }

    /// Reads the text of a config.
    pub fn from_toml(text: &str) -> Result<Self, Error> {
        Ok(Self(Config::from_toml(text)?))
    }

    #[doc(hidden)]
    pub fn from_config(config: Config) -> Self {
        Self(config)
    }

    /// Delivers events until `shutdown` completes, then finishes what is in flight and gives up its
    /// leases. Outages are waited out. A pipeline that needs a person is logged and stops alone; the
    /// call then fails, once every other pipeline has ended too.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        self.pursue(Goal::Follow, shutdown).await
    }

    /// Carries out recorded requests, delivers all that was committed before the call, and returns.
    /// It fails if `shutdown` completes first.
    pub async fn drain(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        self.pursue(Goal::Drain, shutdown).await
    }

    async fn pursue(self, goal: Goal, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let stop = CancellationToken::new();
        let mut running = JoinSet::new();
        for pipeline in self.0.pipelines {
            running.spawn(run::supervise(Arc::new(pipeline), goal, stop.clone()));
        }
        let (mut faults, mut shutdown) = (Vec::new(), std::pin::pin!(shutdown));
        while !running.is_empty() {
            tokio::select! {
                () = &mut shutdown, if !stop.is_cancelled() => stop.cancel(),
                Some(ended) = running.join_next() => {
                    if let Err(fault) = ended.unwrap_or_else(|panic| Err(Fault::fatal(panic))) {
                        if !running.is_empty() {
                            tracing::error!("{fault}");
                        }
                        faults.push(fault.to_string());
                    }
                }
            }
        }
        if faults.is_empty() {
            Ok(())
        } else {
            Err(Error(faults.join("\n")))
        }
    }
}

/// Why a config was refused or a pipeline stopped. Its text names the remedy and holds no secret.
#[derive(Debug)]
pub struct Error(String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self(fault.to_string())
    }
}
