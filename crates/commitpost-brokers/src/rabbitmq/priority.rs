//! Stops a reader at a message whose priority may have let it overtake earlier events of its key.
//!
//! The stop is stored. Otherwise each restart would take the same messages and return them, until
//! a quorum queue dropped them at its delivery limit.

use commitpost_core::{Fault, Store};

use super::probe::{Declared, QueueType};
use crate::feed;

const STOPS: &str = "rabbitmq.priority.";

/// The highest priority with which a message cannot overtake others.
pub fn highest_plain(kind: QueueType, declared: Option<&Declared>) -> u8 {
    match (kind, declared) {
        // RabbitMQ 4 lets higher ones go first, however the queue was declared.
        (QueueType::Quorum, _) => 4,
        (_, Some(queue)) if !queue.has("x-max-priority") => u8::MAX,
        (_, Some(_) | None) => 0,
    }
}

pub async fn stop(store: &dyn Store, queue: &str, priority: u8) -> Result<(), Fault> {
    let priority = priority.to_string();
    store.put(&format!("{STOPS}{queue}"), &priority).await?;
    Err(stopped(queue, &priority))
}

/// Why a reader has stopped at this queue, if one has.
pub async fn stored(store: &dyn Store, queue: &str) -> Result<Option<Fault>, Fault> {
    let stop = store.get(&format!("{STOPS}{queue}")).await?;
    Ok(stop.map(|priority| stopped(queue, &priority)))
}

pub async fn forget(store: &dyn Store) -> Result<(), Fault> {
    feed::forget(store, STOPS).await.map(drop)
}

fn stopped(queue: &str, priority: &str) -> Fault {
    Fault::fatal(format!(
        "a message in the queue {queue} has the priority {priority}, so it may have overtaken \
         earlier events of its key. It stays in the queue. Give all events of one key the same \
         priority, and set allow_priorities = true to go on"
    ))
}
