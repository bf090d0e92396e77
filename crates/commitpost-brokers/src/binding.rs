//! How CloudEvents attributes travel in a protocol's headers, and how they are read back.

use std::borrow::Cow;

use commitpost_core::{Event, cloudevents};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};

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
        let (mut attributes, mut content_type, mut flaw) = (Vec::new(), None, None);
        for (name, value) in headers {
            let name = name.to_ascii_lowercase();
            let prefixes = ["ce-", "ce_", "cloudevents_", "cloudevents:"];
            if let Some(name) = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)) {
                let value = match self {
                    Self::Text => percent_decode(value).decode_utf8(),
                    Self::Bytes | Self::Amqp => str::from_utf8(value).map(Cow::Borrowed),
                };
                match value {
                    Ok(value) => attributes.push((name.to_owned(), value.into_owned())),
                    Err(_) => flaw = Some(format!("the attribute {name:?} is not UTF-8")),
                }
            } else if name == "content-type" {
                content_type = Some(String::from_utf8_lossy(value).into_owned());
            }
        }
        let read = if let Some(flaw) = flaw {
            Err(flaw)
        } else if attributes.iter().any(|(name, _)| name == "specversion") {
            cloudevents::from_attributes(attributes, content_type, body)
        } else {
            cloudevents::from_json(body).map_err(|cause| {
                let header = self.name("specversion");
                format!("the message has no `{header}` header, and as for its body, {cause}")
            })
        };
        read.unwrap_or_else(|cause| Event::malformed(place(), body.to_vec(), cause))
    }
}
