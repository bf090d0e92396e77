//! Reading back what a sink was given, for `audit` and `trace`.

use async_trait::async_trait;
use jiff::Timestamp;

use crate::{Event, Fault};

/// A sink that keeps its messages, and can show them without disturbing any consumer.
#[async_trait]
pub trait Journal: Send + Sync {
    /// What to read to find this event. Without an event, the topic if there is only one.
    fn topic(&self, event: Option<&Event>) -> Option<String>;

    /// Shows `visit` every message that the topic held at the call, each partition in order. It may
    /// pass over those stored before `since`. A topic that does not exist is empty.
    async fn read(
        &self,
        topic: &str,
        since: Option<Timestamp>,
        visit: Visitor<'_>,
    ) -> Result<Option<Expiry>, Fault>;
}

pub type Visitor<'a> = &'a mut (dyn FnMut(Stored) + Send);

pub struct Stored {
    pub event: Event,
    /// The partition that holds it. Messages are in order only within a partition.
    pub partition: u32,
    /// Where the message is in the broker, written for a person.
    pub place: String,
}

/// The broker's own settings may have removed the events up to some time.
#[derive(Clone, Copy, Debug)]
pub struct Expiry {
    pub until: Timestamp,
    pub cause: &'static str,
}

impl Expiry {
    pub fn covers(&self, time: Option<Timestamp>) -> bool {
        time.is_none_or(|time| time <= self.until)
    }
}
