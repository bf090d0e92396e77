//! An outbox with no table: each event is a JSON object given to `pg_logical_emit_message`.

use async_trait::async_trait;
use commitpost_core::{Event, Fault, Room, Version};
use commitpost_formats::cloudevents::{JSON, extensions_from_headers};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::charset::ServerEncoding;
use crate::{
    db::postgres::replication::{
        Lsn,
        pgoutput::{Message, Relation},
    },
    source::postgres::log::{WalChange, WalDecoder},
};

pub(super) struct Messages {
    pub prefix: String,
    pub source: String,
    pub charset: ServerEncoding,
}

/// The outbox table's columns, or Debezium's.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Content<'a> {
    #[serde(alias = "id")]
    event_id: Option<String>,
    #[serde(alias = "aggregatetype")]
    aggregate_type: String,
    #[serde(alias = "aggregateid", borrow)]
    aggregate_id: &'a RawValue,
    #[serde(alias = "type")]
    event_type: String,
    aggregate_version: Option<u64>,
    schema_version: Option<u32>,
    tombstone: Option<bool>,
    headers: Option<&'a RawValue>,
    payload: Option<&'a RawValue>,
}

impl Messages {
    /// The error says why the content is not an event.
    fn event(&self, id: &str, content: &[u8], time: i64) -> Result<Event, String> {
        let content = self.charset.decode(content)?;
        let content: Content<'_> = serde_json::from_str(&content).map_err(|e| e.to_string())?;
        let key = content.aggregate_id.get();
        let key = match key.parse::<i128>() {
            Ok(_) => key.to_owned(),
            Err(_) => serde_json::from_str(key).map_err(|_| "aggregate_id is not text")?,
        };
        let id = content.event_id.as_deref().unwrap_or(id);
        if [id, &content.event_type, &content.aggregate_type].contains(&"") {
            return Err("event_id, event_type and aggregate_type cannot be empty".into());
        }
        let mut event = Event::new(id, &self.source, content.event_type);
        event.aggregate_type = Some(content.aggregate_type);
        event.subject = Some(key);
        event.version = content.aggregate_version.map(|own| Version(own.into()));
        event.previous = event.version.map(|own| Version(own.0.saturating_sub(1)));
        event.time = Timestamp::from_microsecond(time).ok();
        event.schema_version = content.schema_version;
        event.tombstone = content.tombstone == Some(true);
        if let Some(headers) = content.headers {
            event.extensions = extensions_from_headers(headers.get());
        }
        if let Some(payload) = content.payload {
            event.content_type = Some(JSON.to_owned());
            event.data = payload.get().into();
        }
        Ok(event)
    }

    /// The same on every reading (G4). The time keeps it unique if a restore reuses the position.
    fn id(&self, at: Lsn, time: i64) -> String {
        let hash = Sha256::digest(format!("{} {at} {time}", self.source));
        let bytes = std::array::from_fn(|index| hash[index]);
        let id = uuid::Builder::from_custom_bytes(bytes).into_uuid();
        id.to_string()
    }
}

#[async_trait]
impl WalDecoder for Messages {
    async fn backlog(&mut self, _: Room, _: &mut Vec<Event>) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    async fn describe(&mut self, _: Relation) -> Result<(), Fault> {
        Ok(())
    }

    fn translate(&mut self, change: WalChange<'_>, out: &mut Vec<Event>) -> Result<(), Fault> {
        if let Message::Emitted {
            transactional,
            at,
            prefix,
            content,
        } = change.message
            && prefix == self.prefix.as_bytes()
        {
            let time = change.transaction.filter(|_| transactional).map(|t| t.time);
            let id = self.id(at, time.unwrap_or(0));
            let event = match time {
                Some(time) => self.event(&id, content, time),
                None => Err(
                    "it is not transactional, so its writer may have rolled back. Pass \
                             true as the first argument of pg_logical_emit_message"
                        .to_owned(),
                ),
            };
            out.push(event.unwrap_or_else(|cause| {
                let cause = format!("the message at {at} is not an event: {cause}");
                Event::malformed(id, content.to_vec(), cause)
            }));
        }
        Ok(())
    }
}
