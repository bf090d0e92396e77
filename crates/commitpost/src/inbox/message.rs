//! Reads a broker's or a webhook's message as an event.

use commitpost_formats::cloudevents;

use super::tables::digest;
use crate::Event;

/// Reads a structured CloudEvent: one JSON object, such as a line of a `file://` sink.
///
/// This cannot fail. For a message that is no CloudEvent it returns a stand-in, which
/// [`Inbox::accept`](super::Inbox::accept) makes a dead letter with the cause.
pub fn from_json(message: &[u8]) -> Event {
    cloudevents::from_json(message).unwrap_or_else(|cause| malformed(message, cause))
}

/// Reads a CloudEvent from a message's headers and body, as the relay does. It is structured if
/// `content-type` says so, or if no header gives a `specversion`. Otherwise the attributes are the
/// headers that start with `ce-` (HTTP, NATS), whose values are percent-encoded, or with `ce_`
/// (Kafka) or `cloudEvents_` (AMQP), whose values are not. Like [`from_json`], it cannot fail.
pub fn from_headers<'a>(
    headers: impl IntoIterator<Item = (&'a str, &'a str)>,
    body: &[u8],
) -> Event {
    let headers = headers.into_iter();
    let message = cloudevents::Message {
        headers: headers.map(|(name, value)| (name, value.as_bytes())),
        escaped: true,
        key: &[],
        body,
    };
    cloudevents::from_message(message).unwrap_or_else(|cause| malformed(body, cause))
}

fn malformed(body: &[u8], cause: String) -> Event {
    Event::malformed(format!("malformed-{}", digest(body)), body.to_vec(), cause)
}
