//! How CloudEvents attributes travel in a protocol's headers, and how they are read back.

use std::borrow::Cow;

use crate::cloudevents;
use commitpost_core::Event;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// What the HTTP and NATS bindings escape, besides everything outside ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// Headers are lines of text, as in HTTP and NATS: `ce-id`, with values percent-encoded.
    Text,
    /// Headers are counted bytes, as in Kafka and Redis: `ce_id`, with values as they are.
    Bytes,
    /// `cloudEvents_id`, with values as they are.
    Amqp,
}

impl Binding {
    pub fn name(self, attribute: &str) -> String {
        let prefix = match self {
            Self::Text => "ce-",
            Self::Bytes => "ce_",
            Self::Amqp => "cloudEvents_",
        };
        [prefix, attribute].concat()
    }

    /// A value that cannot end its header and start another.
    pub fn escape(self, value: Cow<'_, str>) -> Cow<'_, str> {
        match (self, value) {
            (Self::Text, Cow::Borrowed(value)) => utf8_percent_encode(value, ESCAPED).into(),
            (Self::Text, Cow::Owned(value)) => {
                utf8_percent_encode(&value, ESCAPED).to_string().into()
            }
            (Self::Bytes | Self::Amqp, value) => value,
        }
    }

    /// Reads a message in binary or structured mode. Anything else becomes a malformed event,
    /// whose id is the message's `place` in the broker.
    pub fn decode<'a>(
        self,
        headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
        body: &[u8],
        place: impl FnOnce() -> String,
    ) -> Event {
        self.decode_keyed(headers, &[], body, place)
    }

    /// [`Binding::decode`] for a protocol whose messages have a key.
    pub fn decode_keyed<'a>(
        self,
        headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
        key: &[u8],
        body: &[u8],
        place: impl FnOnce() -> String,
    ) -> Event {
        let read = cloudevents::from_message(cloudevents::Message {
            headers,
            escaped: self == Self::Text,
            key,
            body,
        });
        read.unwrap_or_else(|cause| Event::malformed(place(), body.to_vec(), cause))
    }
}
