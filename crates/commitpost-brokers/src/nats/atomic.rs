//! JetStream's atomic batches, which a stream stores whole and in order, or not at all.
//!
//! A server that does not know them would store each message by itself, past any that it refused.
//! So they go only to streams whose settings allow them, which no older server reports.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use async_nats::HeaderMap;
use bytes::Bytes;
use commitpost_core::Fault;
use serde::Deserialize;

use super::{
    connection::{Connection, NatsServer},
    subjects::matches,
};
use crate::link::locked;

/// The server's default limit.
pub const MOST_MESSAGES: usize = 1000;

/// How long the streams' settings are cached, and how long reading them may hold up a write.
const FRESH: Duration = Duration::from_secs(60);
const LOOK_UP: Duration = Duration::from_secs(2);

/// How long a stream gets no batch after it refused one. It refuses a batch that has one repeat in
/// it, so after a restart there can be many such.
const REST: Duration = Duration::from_secs(1);

/// A server that fails in the middle of a batch may not answer. This leaves half of a call's deadline
/// for sending the events one by one, and the stream then rests for [`FRESH`].
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct AtomicStreams(tokio::sync::Mutex<Option<(Instant, Arc<[AtomicStream]>)>>);

pub struct AtomicStream {
    subjects: Vec<String>,
    rests_until: Mutex<Option<Instant>>,
}

/// A message as it is published.
pub struct Outgoing {
    pub subject: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl AtomicStreams {
    /// The streams that store some of `patterns` and take atomic batches.
    pub async fn get(&self, server: &NatsServer, patterns: [&str; 2]) -> Arc<[AtomicStream]> {
        let mut cached = self.0.lock().await;
        if let Some((at, streams)) = &*cached
            && at.elapsed() < FRESH
        {
            return streams.clone();
        }
        let mut streams = Vec::new();
        let looking = Box::pin(look_up(server, patterns, &mut streams));
        if let Ok(Err(fault)) = tokio::time::timeout(LOOK_UP, looking).await {
            tracing::debug!("looking for streams that take atomic batches: {fault}");
        }
        cached.insert((Instant::now(), streams.into())).1.clone()
    }

    pub async fn forget(&self) {
        *self.0.lock().await = None;
    }
}

/// On a connection of its own, since a user may publish without the right to ask.
async fn look_up(
    server: &NatsServer,
    patterns: [&str; 2],
    found: &mut Vec<AtomicStream>,
) -> Result<(), Fault> {
    let (connection, mut names) = (server.connect().await?, BTreeSet::new());
    for pattern in BTreeSet::from(patterns) {
        names.extend(connection.streams_of(pattern).await?);
    }
    for name in names {
        if let Ok(stream) = connection.stream(&name).await
            && stream.config.allow_atomic
        {
            found.push(AtomicStream {
                subjects: stream.config.subjects,
                rests_until: Mutex::default(),
            });
        }
    }
    Ok(())
}

impl AtomicStream {
    pub fn stores(&self, subject: &str) -> bool {
        self.subjects.iter().any(|filter| matches(filter, subject))
    }

    pub fn is_resting(&self) -> bool {
        locked(&self.rests_until).is_some_and(|until| Instant::now() < until)
    }

    /// Returns whether the stream has stored them all.
    pub async fn publish(&self, connection: &Connection, messages: Vec<Outgoing>) -> bool {
        let rest = tokio::select! {
            biased;
            stored = commit(connection, messages) => match stored {
                Some(()) => return true,
                None => REST,
            },
            // It may concern one subject, so each key still gets its own try.
            _ = connection.failure() => REST,
            () = tokio::time::sleep(PATIENCE) => FRESH,
        };
        *locked(&self.rests_until) = Some(Instant::now() + rest);
        false
    }
}

/// The cause of a failure does not matter: it shows again when the events are sent one by one.
async fn commit(connection: &Connection, messages: Vec<Outgoing>) -> Option<()> {
    #[derive(Deserialize)]
    struct Ack {
        error: Option<serde::de::IgnoredAny>,
        batch: String,
        count: usize,
    }
    let (client, count) = (&connection.client, messages.len());
    let inbox = client.new_inbox();
    let id = inbox.rsplit('.').next()?;
    for (message, number) in messages.into_iter().zip(1..) {
        let (subject, mut headers, body) = (message.subject, message.headers, message.body);
        headers.insert("Nats-Batch-Id", id);
        headers.insert("Nats-Batch-Sequence", number.to_string());
        if number == count {
            headers.insert("Nats-Batch-Commit", "1");
            let reply = client.request_with_headers(subject, headers, body).await;
            let ack: Ack = serde_json::from_slice(&reply.ok()?.payload).ok()?;
            return (ack.error.is_none() && ack.batch == id && ack.count == count).then_some(());
        }
        client
            .publish_with_headers(subject, headers, body)
            .await
            .ok()?;
    }
    Some(())
}
