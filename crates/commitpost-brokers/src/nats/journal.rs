//! Reads streams back through a consumer of our own that acknowledges nothing.

use std::time::Duration;

use async_nats::jetstream::{
    self,
    consumer::{AckPolicy, DeliverPolicy, pull},
    stream::{DiscardPolicy, Info, RetentionPolicy, Stream},
};
use commitpost_core::{Expiry, Fault, Stored, Visitor};
use commitpost_formats::Decoder;
use futures_util::TryStreamExt;
use jiff::Timestamp;

use super::{
    api::StreamConfig,
    connection::Connection,
    subjects::{has_wildcard, matches},
};
use crate::link::step;

const WANTED_BYTES: usize = 2 << 20;

pub(super) async fn read(
    connection: &Connection,
    filter: &str,
    decoder: Decoder,
    visit: Visitor<'_>,
) -> Result<Option<Expiry>, Fault> {
    let context = jetstream::new(connection.client.clone());
    let mut expiries = Vec::new();
    for (name, partition) in connection.streams_of(filter).await?.into_iter().zip(0..) {
        let mut stream = context.get_stream(&name).await.map_err(Fault::outage)?;
        // Under any other retention, an extra consumer would keep messages alive or take them from
        // the real consumer.
        if stream.cached_info().config.retention == RetentionPolicy::Limits {
            let config = connection.stream(&name).await?.config;
            let reading = read_stream(&stream, &config, filter, partition, decoder, visit).await;
            reading.map_err(|fault| fault.about(format!("stream {name}")))?;
        }
        let info = stream.info().await.map_err(Fault::outage)?;
        let first = connection
            .next_stored(&name, ">", info.state.first_sequence.max(1))
            .await?;
        expiries.extend(expiry(info, first.map(|message| message.time)));
    }
    Ok(expiries.into_iter().max_by_key(|expiry| expiry.until))
}

async fn read_stream(
    stream: &Stream,
    config: &StreamConfig,
    filter: &str,
    partition: u32,
    decoder: Decoder,
    visit: Visitor<'_>,
) -> Result<(), Fault> {
    let state = &stream.cached_info().state;
    let filters = config.stored_as(&[filter.to_owned()])?;
    let wanted = pull::Config {
        description: Some("commitpost reading the stream back".to_owned()),
        deliver_policy: DeliverPolicy::All,
        ack_policy: AckPolicy::None,
        // Older servers refuse a wildcard that is wider than the stream.
        filter_subject: match &filters[..] {
            [only] if !has_wildcard(only) => only.clone(),
            _ => String::new(),
        },
        inactive_threshold: match config.consumer_limits.inactive_threshold {
            0 => Duration::from_secs(60),
            most => Duration::from_nanos(most),
        },
        memory_storage: true,
        ..pull::Config::default()
    };
    let mut consumer = stream
        .create_consumer(wanted)
        .await
        .map_err(Fault::outage)?;
    let most = match consumer.cached_info().config.max_batch {
        most @ 1..1000 => most as usize,
        _ => 1000,
    };
    let (mut count, mut taken, mut sequence) = (most.min(16), 0, 0);
    while sequence < state.last_sequence {
        let fetch = async {
            let batch = consumer.fetch().max_messages(count).messages().await;
            batch
                .map_err(Fault::outage)?
                .try_collect::<Vec<_>>()
                .await
                .map_err(Fault::outage)
        };
        let messages = step(fetch).await?;
        let lost = || Fault::outage("the server sent messages that did not arrive. Try again");
        if messages.is_empty() {
            let info = consumer.info().await.map_err(Fault::outage)?;
            match (info.delivered.consumer_sequence == taken, info.num_pending) {
                (false, _) => return Err(lost()),
                (true, 0) => break,
                (true, _) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
        let sizes = messages.iter().map(|message| message.length);
        count = (WANTED_BYTES / sizes.fold(1, usize::max)).clamp(1, most);
        for message in messages {
            let info = message.info().map_err(Fault::outage)?;
            (taken, sequence) = (taken + 1, info.stream_sequence);
            if info.consumer_sequence != taken {
                return Err(lost());
            }
            if filters.iter().any(|one| matches(one, &message.subject)) {
                let headers = super::headers(&message);
                let place = format!("stream {} sequence {sequence}", config.name);
                let event = super::decode(decoder, headers, &message.payload, || place.clone());
                visit(Stored {
                    event,
                    partition,
                    place,
                });
            }
        }
    }
    // If this fails, the server deletes the inactive consumer later.
    let _ = stream.delete_consumer(&consumer.cached_info().name).await;
    Ok(())
}

/// `first` is when the oldest message that is left was stored.
fn expiry(Info { config, state, .. }: &Info, first: Option<Timestamp>) -> Option<Expiry> {
    let capped =
        config.discard == DiscardPolicy::Old && (config.max_messages > 0 || config.max_bytes > 0);
    let (until, cause) = if config.retention != RetentionPolicy::Limits {
        (None, "the stream drops what its consumers have read")
    } else if config.max_messages_per_subject > 0 {
        (None, "the stream has a limit for each subject")
    } else if state.first_sequence <= 1 {
        return None;
    } else if capped {
        (first, "the stream drops its oldest messages at its limit")
    } else if !config.max_age.is_zero() {
        (
            Timestamp::now().checked_sub(config.max_age).ok(),
            "they are past the stream's max_age",
        )
    } else {
        return None;
    };
    Some(Expiry {
        until: until.unwrap_or(Timestamp::MAX),
        cause,
    })
}
