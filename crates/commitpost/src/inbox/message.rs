//! Reads a broker's or a webhook's message as an event.

use commitpost_core::cloudevents;
use percent_encoding::percent_decode_str;

use super::tables::digest;
use crate::Event;

/// Reads a structured CloudEvent: one JSON object, such as a line of a `file://` sink.
///
/// This cannot fail. For a message that is no CloudEvent it returns a stand-in, which
/// [`Inbox::accept`](super::Inbox::accept) makes a dead letter with the cause.
pub fn from_json(message: &[u8]) -> Event {
    cloudevents::from_json(message).unwrap_or_else(|cause| malformed(message, cause))
}

/// Reads a binary-mode CloudEvent from its headers and body. The attributes are the headers that
/// start with `ce-` (HTTP, NATS), whose values are percent-encoded, or with `ce_` (Kafka) or
/// `cloudEvents_` (AMQP), whose values are not. Like [`from_json`], it cannot fail.
pub fn from_headers<'a>(
    headers: impl IntoIterator<Item = (&'a str, &'a str)>,
    body: &[u8],
) -> Event {
    let (mut attributes, mut content_type) = (Vec::new(), None);
    for (name, value) in headers {
        let name = name.to_ascii_lowercase();
        let plain = ["ce_", "cloudevents_", "cloudevents:"];
        if let Some(name) = name.strip_prefix("ce-") {
            let value = percent_decode_str(value).decode_utf8_lossy();
            attributes.push((name.to_owned(), value.into_owned()));
        } else if let Some(name) = plain.iter().find_map(|prefix| name.strip_prefix(prefix)) {
            attributes.push((name.to_owned(), value.to_owned()));
        } else if name == "content-type" {
            content_type = Some(value.to_owned());
        }
    }
    if attributes.is_empty() {
        return from_json(body);
    }
    cloudevents::from_attributes(attributes, content_type, body)
        .unwrap_or_else(|cause| malformed(body, cause))
}

fn malformed(body: &[u8], cause: String) -> Event {
    Event::malformed(format!("malformed-{}", digest(body)), body.to_vec(), cause)
}
