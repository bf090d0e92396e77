//! A payload that is too large to be kept in memory with its event.

use std::{fmt, panic::AssertUnwindSafe, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{Event, Fault, Fingerprint};

/// A payload up to this size is always read, since a statement to fetch it would cost more.
const ALWAYS_READ: u64 = 1 << 20;

/// Further attributes above this size leave memory with the payload.
const KEPT_ATTRIBUTES: usize = 64 << 10;

/// The `defect` in the stored form of a detached event. It keeps the first release from sending
/// the event without its payload.
pub(crate) const FOR_FIRST_RELEASE: &str =
    "its payload is stored apart from it, which this release cannot read. Upgrade, and retry it";

/// The size of the largest payload that a pipeline reads into memory when it has a choice.
pub fn largest_read(max_event_size: u64) -> u64 {
    max_event_size.max(ALWAYS_READ)
}

/// Reads a payload where it lies.
#[async_trait]
pub trait PayloadReader: Send + Sync {
    /// Exactly `length` bytes, from `offset` on.
    async fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>, Fault>;
}

/// Stands for the part of an event that is not in memory. No sink is given such an event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Detached {
    /// In bytes.
    pub size: u64,
    /// The event's, which can no longer be worked out from its payload.
    pub fingerprint: u128,
    /// Whether the content type is JSON if the payload turns out to be that.
    pub may_be_json: bool,
    /// Set while the payload is in its source. Otherwise it is in the state database.
    #[serde(skip)]
    pub source: Option<InSource>,
}

pub struct InSource(AssertUnwindSafe<Arc<dyn PayloadReader>>);

impl InSource {
    pub fn new(reader: Arc<dyn PayloadReader>) -> Self {
        Self(AssertUnwindSafe(reader))
    }

    pub fn reader(&self) -> &dyn PayloadReader {
        &**self.0
    }
}

impl Clone for InSource {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

/// Where a payload lies is no part of what an event is.
impl PartialEq for InSource {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for InSource {}

impl fmt::Debug for InSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("InSource")
    }
}

impl Event {
    /// What `max_event_size` limits: the payload, wherever it is, and the further attributes.
    #[doc(hidden)]
    pub fn size(&self) -> u64 {
        let extensions = self.extensions.iter().map(|(_, value)| value.len());
        let detached = self.detached.as_ref().map_or(0, |detached| detached.size);
        (self.data.len() + extensions.sum::<usize>()) as u64 + detached
    }

    /// Notes that the event's payload was left in its source.
    #[doc(hidden)]
    pub fn leave_payload(&mut self, size: u64, source: InSource, may_be_json: bool) {
        let fingerprint = self.fingerprint_by_size(size).0;
        self.data = Vec::new();
        self.detached = Some(Box::new(Detached {
            size,
            fingerprint,
            may_be_json,
            source: Some(source),
        }));
    }

    /// The fingerprint that a large event has when a reader leaves its payload in the source.
    pub(crate) fn fingerprint_if_left(&self) -> Option<Fingerprint> {
        let size = self.data.len() as u64;
        (size > ALWAYS_READ).then(|| self.fingerprint_by_size(size))
    }

    /// Its size and time stand in for the payload.
    fn fingerprint_by_size(&self, size: u64) -> Fingerprint {
        let time = self.time.map_or(0, |time| time.as_millisecond());
        Fingerprint::with(self, &[size.to_be_bytes(), time.to_be_bytes()].concat())
    }

    /// A copy with the payload that was left in its source.
    #[doc(hidden)]
    pub async fn read_whole(&self) -> Result<Self, Fault> {
        let mut whole = self.clone();
        if let Some(Detached {
            size,
            source: Some(source),
            ..
        }) = self.detached.as_deref()
        {
            whole.attach(source.reader().read(0, *size).await?);
        }
        Ok(whole)
    }

    /// Gives the event its payload.
    #[doc(hidden)]
    pub fn attach(&mut self, payload: Vec<u8>) {
        let is_json = || {
            let text = str::from_utf8(&payload);
            text.is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
        };
        if self
            .detached
            .take()
            .is_some_and(|it| it.may_be_json && is_json())
        {
            self.content_type = Some("application/json".to_owned());
        }
        self.data = payload;
    }

    /// What stays in memory, and in a parked row, once the whole event is stored apart.
    #[doc(hidden)]
    #[must_use]
    pub fn head(&self) -> Self {
        let is_small = self.weight() - self.data.len() <= KEPT_ATTRIBUTES;
        let mut head = match is_small {
            true => self.attributes(),
            false => Self {
                extensions: Vec::new(),
                ..self.stub()
            },
        };
        head.barrier = self.barrier;
        head.detached = None;
        head.detached = Some(Box::new(Detached {
            size: self.size() - head.size(),
            fingerprint: Fingerprint::of(self).0,
            ..Detached::default()
        }));
        head
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    #[test]
    fn a_head_is_small_and_keeps_size_key_and_fingerprint() {
        for header in [10, 1 << 20] {
            let mut event = Event::new("1", "test", "Changed");
            (event.subject, event.data) = (Some("a".into()), vec![7; 1 << 20]);
            event.extensions = vec![("note".into(), "x".repeat(header))];
            let stored = event.head().to_stored();
            assert!(stored.len() < 1000);
            let head = Event::from_stored(&stored).unwrap();
            let identity = |it: &Event| (it.size(), Key::of(it), Fingerprint::of(it));
            assert_eq!((identity(&head), &head.defect), (identity(&event), &None));

            let as_first_release: serde_json::Value = serde_json::from_slice(&stored).unwrap();
            assert_eq!(as_first_release["defect"], FOR_FIRST_RELEASE);
        }
    }
}
