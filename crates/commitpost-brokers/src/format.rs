//! Turns an event into what a sink writes. This is the only module that knows the formats.

use std::borrow::Cow;

use commitpost_core::{Event, Fault, Settings, cloudevents};

use crate::{
    binding::Binding,
    debezium::{self, Debezium},
    topic::{self, Naming, Template},
};

/// One record, message, entry or request.
#[derive(Debug)]
pub struct Message<'a> {
    /// Valid under the sink's [`Naming`].
    pub topic: String,
    pub key: Option<Cow<'a, [u8]>>,
    /// A Kafka partition that the format chose in place of the key's.
    pub partition: Option<i32>,
    /// A Kafka timestamp, in milliseconds, that the format chose in place of the time of sending.
    pub timestamp: Option<i64>,
    /// Named and escaped for the sink's [`Binding`]. A protocol without nulls leaves those out.
    pub headers: Vec<(String, Option<Cow<'a, str>>)>,
    /// Not escaped: each protocol has its own place for it.
    pub content_type: Option<&'a str>,
    /// `None` is Kafka's null value. Other protocols send an empty body.
    pub body: Option<Cow<'a, [u8]>>,
}

impl Message<'_> {
    /// The headers that are not null.
    pub fn present_headers(&self) -> impl Iterator<Item = (&str, &str)> {
        let headers = self.headers.iter();
        headers.filter_map(|(name, value)| Some((name.as_str(), value.as_deref()?)))
    }

    pub fn bytes(&self) -> &[u8] {
        self.body.as_deref().unwrap_or_default()
    }
}

enum Format {
    CloudEvents,
    Debezium(Box<Debezium>),
}

/// A sink's `format` and `topic`. Each error is the reason to reject that one event.
pub struct Encoder {
    format: Format,
    binding: Binding,
    pub topic: Template,
}

impl Encoder {
    pub fn new(settings: &mut Settings, binding: Binding, naming: Naming) -> Result<Self, Fault> {
        let is_debezium =
            settings.choice("format", &[("cloudevents", false), ("debezium", true)])?;
        let topic = settings.text("topic")?;
        let (format, default) = match (is_debezium == Some(true), settings.table("debezium")?) {
            (false, None) => (Format::CloudEvents, topic::DEFAULT),
            (false, Some(_)) => {
                return Err(Fault::fatal(
                    r#"the `debezium` table needs format = "debezium""#,
                ));
            }
            (true, options) => {
                let naming = topic.is_none().then_some(naming);
                let format = Debezium::new(options.unwrap_or_default(), naming);
                let format = format.map_err(|fault| fault.about("debezium"))?;
                (Format::Debezium(Box::new(format)), debezium::OUTBOX_TOPIC)
            }
        };
        Ok(Self {
            format,
            binding,
            topic: Template::parse(topic.as_deref().unwrap_or(default), naming)?,
        })
    }

    /// The event's messages, in order. A format may make none or several of one event, which is
    /// durable when all of them are.
    pub fn messages<'a>(&self, event: &'a Event) -> Result<Vec<Message<'a>>, String> {
        match &self.format {
            Format::Debezium(format) => format.messages(event, &self.topic, self.binding),
            Format::CloudEvents => {
                // A reader would take a payload that is itself an event for the whole message.
                // HTTP forbids this header, and the NATS sink always sends it.
                let wrapped = event.content_type.as_deref().filter(|media| {
                    self.binding != Binding::Text && cloudevents::is_structured(media)
                });
                let wrapped = wrapped.map(|media| ("datacontenttype", media.into()));
                let headers = cloudevents::attributes(event)
                    .chain(wrapped)
                    .map(|(name, value)| {
                        (self.binding.name(name), Some(self.binding.escape(value)))
                    });
                let null = event.tombstone && event.data.is_empty();
                Ok(vec![Message {
                    topic: self.topic.render(event)?,
                    key: match &event.binary_key[..] {
                        [] => event.key().map(|key| key.as_bytes().into()),
                        bytes => Some(bytes.into()),
                    },
                    partition: None,
                    timestamp: None,
                    headers: headers.collect(),
                    content_type: event.content_type.as_deref(),
                    body: (!null).then(|| event.data.as_slice().into()),
                }])
            }
        }
    }

    /// Appends the event's lines: JSON objects, each ending in a line feed. On an error the
    /// caller cuts off what was appended.
    pub fn lines(&self, event: &Event, out: &mut Vec<u8>) -> Result<(), String> {
        match &self.format {
            Format::Debezium(format) => format.lines(event, &self.topic, out),
            Format::CloudEvents => {
                cloudevents::write_json(event, out);
                out.push(b'\n');
                Ok(())
            }
        }
    }

    /// Whether its messages can be read back as the events that they were made of.
    pub fn is_reversible(&self) -> bool {
        matches!(self.format, Format::CloudEvents)
    }

    /// The event's topic or, without an event, the only one.
    pub fn topic_of(&self, event: Option<&Event>) -> Option<String> {
        match event {
            Some(event) => self.topic.render(event).ok(),
            None => self.topic.fixed().map(str::to_owned),
        }
    }

    /// The media type of a JSON array of such lines.
    pub fn batch_content_type(&self) -> &'static str {
        match self.format {
            Format::CloudEvents => "application/cloudevents-batch+json",
            Format::Debezium(_) => cloudevents::JSON,
        }
    }
}
