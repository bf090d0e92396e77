//! A Rust function as a sink, for an application that embeds the relay.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use commitpost_core::{
    Encoded, Endpoint, Event, Fault, Finding, Limits, Order, Outcome, Settings, Sink, describe,
};
use futures_util::FutureExt;

use crate::{Handling, Unavailable, function::panic_text};

pub(crate) const SCHEME: &str = "app";

pub(crate) type Deliver = dyn for<'a> Fn(&'a Event) -> Handling<'a> + Send + Sync;

pub(crate) struct AppSink {
    /// What follows `app://`.
    pub name: String,
    pub deliver: OnceLock<Arc<Deliver>>,
    concurrency: usize,
}

pub(crate) fn sink(url: &Endpoint, settings: &mut Settings) -> Result<Arc<dyn Sink>, Fault> {
    Ok(Arc::new(AppSink {
        name: url.to_string().trim_start_matches("app://").to_owned(),
        deliver: OnceLock::new(),
        concurrency: settings.number("concurrency", 1, 1024)?.unwrap_or(64),
    }))
}

#[async_trait]
impl Sink for AppSink {
    fn limits(&self) -> Limits {
        Limits {
            order: Order::OnePerKey,
            batch: 1,
            concurrency: self.concurrency,
            deadline: Some(Duration::from_secs(15)),
        }
    }

    async fn write(&self, batch: Vec<Encoded<'_>>) -> Vec<Outcome> {
        let deliver = self
            .deliver
            .get()
            .expect("a relay runs no sink that lacks one");
        let mut outcomes = Vec::new();
        for Encoded { event, .. } in batch {
            let call = AssertUnwindSafe(async { deliver(&event).await });
            outcomes.push(match call.catch_unwind().await {
                Ok(Ok(())) => Outcome::Durable,
                Ok(Err(error)) if error.is::<Unavailable>() => Outcome::unavailable(error),
                Ok(Err(error)) => Outcome::Rejected(describe(&*error)),
                Err(panic) => {
                    Outcome::Rejected(format!("the sink panicked: {}", panic_text(&*panic)))
                }
            });
        }
        outcomes
    }

    async fn inspect(&self) -> Vec<Finding> {
        vec![Finding::warn(
            "an application gives this sink, so it cannot be checked from here",
        )]
    }
}
