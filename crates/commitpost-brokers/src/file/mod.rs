//! `file://` and `stdout:`: one JSON object a line.

mod append;
mod journal;
mod scan;
mod sink;
mod source;
mod stdout;

use std::{collections::HashSet, sync::Arc};

use commitpost_core::{Event, Fault, Key, Limits, Order, Outcome, Settings};

pub use self::{sink::sink, source::source, stdout::stdout};
use crate::{binding::Binding, format::Encoder, topic::Naming};

/// A write cannot be called back, so it has no deadline.
const LIMITS: Limits = Limits {
    order: Order::Prefix,
    batch: 4096,
    concurrency: 1,
    deadline: None,
};

fn encoder(settings: &mut Settings) -> Result<Arc<Encoder>, Fault> {
    Encoder::new(settings, Binding::Bytes, Naming::ANY).map(Arc::new)
}

/// Encodes a batch and gives all its lines to one call of `write`, off the runtime's threads.
async fn send_lines(
    encoder: &Arc<Encoder>,
    events: &[Arc<Event>],
    write: impl FnOnce(&[u8]) -> Result<(), Fault> + Send + 'static,
) -> Vec<Outcome> {
    let (encoder, batch) = (encoder.clone(), events.to_vec());
    let work = blocking(move || {
        let mut lines = Vec::with_capacity(batch.iter().map(|e| e.data.len() + 512).sum());
        let mut rejected = HashSet::new();
        let encode = |event: &Arc<Event>| {
            if !rejected.is_empty() && rejected.contains(&Key::of(event)) {
                return Outcome::NotTried;
            }
            let start = lines.len();
            let Err(reason) = encoder.lines(event, &mut lines) else {
                return Outcome::Durable;
            };
            lines.truncate(start);
            rejected.insert(Key::of(event));
            Outcome::Rejected(reason)
        };
        let outcomes = batch.iter().map(encode).collect();
        write(&lines).map(|()| outcomes)
    });
    let failed = |fault| vec![Outcome::unavailable(fault); events.len()];
    work.await.unwrap_or_else(failed)
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
) -> Result<T, Fault> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(Fault::outage)?
}
