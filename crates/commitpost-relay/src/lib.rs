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

mod backlog;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod contracts;
mod function;
#[doc(hidden)]
pub mod operations;
#[doc(hidden)]
pub mod pipeline;
mod run;
mod schema;
#[doc(hidden)]
pub mod vitals;

use std::{fmt, path::Path, sync::Arc};

#[doc(inline)]
pub use commitpost::sql::Value;
pub use commitpost_core::Event;
use commitpost_core::Fault;
pub use function::{Handling, Transaction, Unavailable};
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

    /// Makes a Rust function the handler of each database sink that has `function = "NAME"`.
    ///
    /// What it does through the transaction takes effect once. The function itself can run again
    /// for an event, after a crash or when another in its batch fails. An error or a panic counts
    /// against the event, unless the error is [`Unavailable`].
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let config = r#"
    ///     [pipelines.billing.source]
    ///     url = "file://events.jsonl"
    ///     [[pipelines.billing.sinks]]
    ///     url = "postgres://app@localhost/billing"
    ///     inbox = "ordered"
    ///     function = "bill"
    /// "#;
    /// let relay = commitpost_relay::Relay::from_toml(config)?.handler("bill", |mut tx, event| {
    ///     Box::pin(async move {
    ///         let order: serde_json::Value = serde_json::from_slice(&event.data)?;
    ///         let values = [event.subject.as_ref().into(), order["amount"].as_i64().into()];
    ///         tx.execute("INSERT INTO bills VALUES ($1, $2)", &values).await?;
    ///         Ok(())
    ///     })
    /// })?;
    /// # Ok(()) }
    /// ```
    pub fn handler(
        self,
        name: &str,
        handler: impl for<'a> Fn(Transaction<'a>, &'a Event) -> Handling<'a> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let (handler, mut used) = (Arc::new(handler), false);
        for route in self
            .0
            .pipelines
            .iter()
            .flat_map(|pipeline| &pipeline.routes)
        {
            if let Some(sink) = route.inbox().filter(|sink| sink.lacks() == Some(name)) {
                let (handler, patience) = (
                    handler.clone(),
                    route.deadline.unwrap_or(std::time::Duration::MAX),
                );
                sink.embed(Arc::new(function::Function { handler, patience }));
                used = true;
            }
        }
        let unused = || {
            Error(format!(
                "no sink waits for this handler. Give one function = {name:?}"
            ))
        };
        used.then_some(self).ok_or_else(unused)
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
        if self.0.monitoring.listen.is_some() || self.0.monitoring.otlp.is_some() {
            tracing::warn!("`listen` and `otlp` apply only to the `commitpost` command");
        }
        let pipelines = self.0.pipelines.into_iter().map(Arc::new).collect();
        Self::drive(pipelines, goal == Goal::Drain, shutdown).await
    }

    /// Runs pipelines that the caller goes on looking at.
    #[doc(hidden)]
    pub async fn drive(
        pipelines: Vec<Arc<pipeline::Pipeline>>,
        drain: bool,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let goal = if drain { Goal::Drain } else { Goal::Follow };
        for pipeline in &pipelines {
            if let Some(name) = pipeline
                .routes
                .iter()
                .find_map(|route| route.inbox()?.lacks())
            {
                return Err(Error(format!(
                    "pipeline {:?} has function = {name:?}, so only an application that gives that \
                     function to `Relay::handler` can run it. Choose another with --pipeline",
                    pipeline.name
                )));
            }
        }
        let stop = CancellationToken::new();
        let mut running = JoinSet::new();
        for pipeline in pipelines {
            running.spawn(run::supervise(pipeline, goal, stop.clone()));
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
