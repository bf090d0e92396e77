//! `file://` and `stdout:`: one JSON object a line.

mod append;
mod journal;
mod scan;
mod sink;
mod source;
mod stdout;

use commitpost_core::{Connector, Encoded, Fault, Limits, Order, Outcome, Settings};
use commitpost_formats::{Binding, Encoder, topic::Naming};

pub const CONNECTOR: Connector = Connector {
    sink: sink::sink,
    source: Some(source::source),
};

pub const STDOUT: Connector = Connector {
    sink: stdout::stdout,
    source: None,
};

/// A write to a file cannot be cancelled, so it has no deadline.
const LIMITS: Limits = Limits {
    order: Order::Prefix,
    batch: 4096,
    concurrency: 1,
    deadline: None,
};

fn encoder(settings: &mut Settings) -> Result<Encoder, Fault> {
    Encoder::new(settings, Binding::Bytes, Naming::ANY).map(Encoder::in_blocks)
}

/// Gives all of a batch's lines to one call of `write`, off the runtime's threads.
async fn send_lines(
    encoder: &Encoder,
    batch: Vec<Encoded<'_>>,
    write: impl FnOnce(&[u8]) -> Result<(), Fault> + Send + 'static,
) -> Vec<Outcome> {
    let (count, lines) = (batch.len(), encoder.block(&batch));
    drop(batch);
    let written = blocking(move || write(&lines)).await;
    vec![written.map_or_else(Outcome::unavailable, |()| Outcome::Durable); count]
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
) -> Result<T, Fault> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(Fault::outage)?
}
