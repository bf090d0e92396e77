//! Reads a broker's message as an event, for sources, `audit` and `trace`.

use commitpost_core::Event;

use crate::{Binding, cloudevents, debezium};

#[derive(Clone, Copy)]
pub enum Decoder {
    CloudEvents(Binding),
    /// Its records lack most attributes. Each is read as an event with only an id, whose payload is
    /// the whole body.
    Debezium,
}

impl Decoder {
    /// `key` is empty where the protocol has none. What cannot be read becomes a malformed event,
    /// whose id is the message's `place`.
    pub fn decode<'a>(
        self,
        headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
        key: &[u8],
        body: &[u8],
        place: impl FnOnce() -> String,
    ) -> Event {
        let read = match self {
            Self::CloudEvents(binding) => cloudevents::from_message(cloudevents::Message {
                headers,
                escaped: binding == Binding::Text,
                key,
                body,
            }),
            Self::Debezium => match headers.into_iter().find(|(name, _)| *name == "id") {
                Some((_, id)) => Ok(record(debezium::id_of_header(id), body.to_vec())),
                None => Err("it has no `id` header".to_owned()),
            },
        };
        read.unwrap_or_else(|cause| Event::malformed(place(), body.to_vec(), cause))
    }

    /// Takes a line of a file that was read as a CloudEvent, and so is malformed in other formats.
    pub fn decode_line(self, read: Event) -> Event {
        match self {
            Self::CloudEvents(_) => read,
            Self::Debezium => match debezium::id_of_line(&read.data) {
                Some(id) => record(id, read.data),
                None => read,
            },
        }
    }
}

fn record(id: String, body: Vec<u8>) -> Event {
    let mut event = Event::new(id, "", "");
    event.data = body;
    event
}
