//! How CloudEvents attributes travel in a protocol's headers.

use std::borrow::Cow;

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
}
