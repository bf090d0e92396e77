//! What `doctor` says about streams, an account's limits and a user's permissions.
//!
//! A client cannot list its permissions. So each subject is tried with a message that the server
//! turns down for another reason, which it comes to only if the subject is allowed.

use async_nats::{HeaderMap, header::NATS_EXPECTED_STREAM};
use commitpost_core::{Fault, Finding, describe};
use serde_json::json;

use super::{
    api::{Account, StreamConfig, StreamInfo, no_stream, stream_name},
    connection::{Connection, NatsServer, PUBLISH_DENIED},
    subjects::{has_wildcard, overlap},
};
use crate::link::step;

/// How many of a templated sink's subjects are tried.
const SUBJECTS_TRIED: usize = 32;

pub struct Inspection<'a> {
    server: &'a NatsServer,
    connection: Connection,
    findings: &'a mut Vec<Finding>,
}

impl<'a> Inspection<'a> {
    pub async fn new(
        server: &'a NatsServer,
        findings: &'a mut Vec<Finding>,
    ) -> Result<Self, Fault> {
        let connection = server.connect().await?;
        Ok(Self {
            server,
            connection,
            findings,
        })
    }

    /// Connects anew after each refusal, since a connection records only its first error.
    pub async fn connection(&mut self) -> Result<Connection, Fault> {
        if self.connection.is_troubled() {
            self.connection = self.server.connect().await?;
        }
        Ok(self.connection.clone())
    }

    pub fn note(&mut self, finding: Finding) {
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// Notes what the streams of `filter` do with a message that they acknowledged.
    pub async fn streams(&mut self, filter: &str, create: bool) -> Result<Vec<StreamInfo>, Fault> {
        let (connection, mut streams) = (self.connection().await?, Vec::new());
        for name in connection.streams_of(filter).await? {
            let stream = connection.stream(&name).await?;
            durability(&stream).into_iter().for_each(|f| self.note(f));
            streams.push(stream);
        }
        if streams.is_empty() && !create {
            self.note(Finding::fail(no_stream(filter)));
        }
        Ok(streams)
    }

    /// Checks that a stream for `filter` can be made. Unless it is `exact`, events choose its name.
    pub async fn creation(&mut self, filter: &str, exact: bool) -> Result<(), Fault> {
        let subject = format!("$JS.API.STREAM.CREATE.{}", stream_name(filter));
        let is_full = |account: Account| {
            let limits = account.limits;
            limits.max_storage == 0 || (1..=account.streams).contains(&limits.max_streams)
        };
        let finding = match self.refusal(subject, "{").await? {
            Some(reason) if exact => Finding::fail(reason),
            Some(_) => Finding::warn(format!(
                "this user may not make every stream that {filter} can need. Allow it to publish \
                 to $JS.API.STREAM.CREATE.*"
            )),
            None => match self.account(1).await?.map(is_full) {
                Some(true) => Finding::fail(format!(
                    "the account has no room for a stream for {filter}. Raise its max_streams or \
                     max_file"
                )),
                Some(false) => {
                    Finding::ok(format!("a stream for {filter} will be made on first use"))
                }
                None => Finding::warn(format!(
                    "a stream for {filter} will be made on first use if the account's limits \
                     allow it. To read them, allow this user to publish to $JS.API.INFO"
                )),
            },
        };
        self.note(finding);
        Ok(())
    }

    /// Checks every request that reading a stream takes, and says whether all are allowed.
    pub async fn reading(&mut self, stream: &str, pipeline: &str) -> Result<bool, Fault> {
        let mut allowed = true;
        for (subject, body) in [
            (format!("$JS.API.STREAM.INFO.{stream}"), ""),
            (format!("$JS.API.STREAM.MSG.GET.{stream}"), "{"),
            (format!("$JS.API.CONSUMER.INFO.{stream}.{pipeline}"), ""),
            (
                format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{pipeline}"),
                "{",
            ),
            // An in-progress acknowledgement of a sequence number that no message has, which
            // changes nothing.
            (format!("$JS.ACK.{stream}.{pipeline}.1.0.0.0.0"), "+WPI"),
        ] {
            if let Some(reason) = self.refusal(subject, body).await? {
                self.note(Finding::fail(reason));
                allowed = false;
            }
        }
        Ok(allowed)
    }

    /// Checks that a consumer can be made, on a stream that may not exist yet.
    pub async fn new_consumer(
        &mut self,
        name: &str,
        pipeline: &str,
        stream: Option<&StreamInfo>,
    ) -> Result<(), Fault> {
        let subject = format!("$JS.API.CONSUMER.DURABLE.CREATE.{name}.{pipeline}");
        if let Some(reason) = self.refusal(subject, "{").await? {
            self.note(Finding::fail(reason));
        }
        let Some(StreamInfo { config, state, .. }) = stream else {
            return Ok(());
        };
        let account = self.account(config.num_replicas).await?.unwrap_or_default();
        let limits = [config.max_consumers, account.limits.max_consumers];
        if limits
            .iter()
            .any(|most| (1..=state.consumer_count).contains(most))
        {
            self.note(Finding::fail(format!(
                "the stream {name} has all the consumers that it may have. Raise max_consumers on \
                 the stream or its account"
            )));
        }
        Ok(())
    }

    /// Checks the subjects that a sink's `pattern` stands for, as far as the streams tell them.
    pub async fn publishing(&mut self, pattern: &str, streams: &[StreamInfo]) -> Result<(), Fault> {
        let mut subjects = Vec::new();
        for StreamInfo { config, state, .. } in streams {
            subjects.extend(config.subjects.iter().filter_map(|s| overlap(s, pattern)));
            if (1..=SUBJECTS_TRIED as u64).contains(&state.num_subjects) {
                let (verb, query) = (
                    format!("STREAM.INFO.{}", config.name),
                    json!({"subjects_filter": pattern}),
                );
                let used = self
                    .connection()
                    .await?
                    .call::<StreamInfo>(&verb, query)
                    .await?;
                subjects.extend(used.into_iter().flat_map(|s| s.state.subjects.into_keys()));
            }
        }
        subjects.extend(subjects.is_empty().then(|| pattern.to_owned()));
        subjects.sort();
        subjects.dedup();
        let untried = subjects.split_off(subjects.len().min(SUBJECTS_TRIED));
        let mut denied = Vec::new();
        for subject in &subjects {
            if !self.may_publish(subject.replace(['*', '>'], "any")).await? {
                denied.push(subject.as_str());
            }
        }
        let text = format!(
            "this user may not publish to {}. Allow that in its publish permissions",
            denied.join(", ")
        );
        let none_allowed = denied.len() == subjects.len() && untried.is_empty();
        if none_allowed && !denied.iter().all(|subject| has_wildcard(subject)) {
            self.note(Finding::fail(text));
        } else if !denied.is_empty() {
            self.note(Finding::warn(format!("{text}, if events go there")));
        }
        Ok(())
    }

    /// The account's limits, or `None` if this user may not read them. Only `create` needs that
    /// right.
    async fn account(&mut self, replicas: u32) -> Result<Option<Account>, Fault> {
        match self.refusal("$JS.API.INFO".to_owned(), "").await? {
            Some(_) => Ok(None),
            None => self.connection.account(replicas).await.map(Some),
        }
    }

    /// Why the request is not allowed. Its answer goes to an inbox of its own, as a pull's does.
    async fn refusal(
        &mut self,
        subject: String,
        body: &'static str,
    ) -> Result<Option<String>, Fault> {
        let connection = self.connection().await?;
        let client = &connection.client;
        let inbox = client.new_inbox();
        let _answers = client
            .subscribe(inbox.clone())
            .await
            .map_err(Fault::outage)?;
        let sent = client.publish_with_reply(subject, inbox, body.into());
        sent.await.map_err(Fault::outage)?;
        // An allowed request may get no answer, but a refusal comes before the next one's answer.
        // The client passes it on from another task, for which a second round trip leaves time.
        for _ in 0..2 {
            let answered = connection.streams_of("commitpost.doctor").await;
            if connection.is_troubled() {
                let (reason, _) = connection.trouble().await;
                return match reason.contains("Violation") {
                    true => Ok(Some(reason)),
                    false => Err(Fault::Outage(reason)),
                };
            }
            answered?;
        }
        Ok(None)
    }

    /// The server checks the subject and then the reply subject, and no client may use this one.
    /// So no subscriber gets the message. A stream would refuse it too, for its header.
    async fn may_publish(&mut self, subject: String) -> Result<bool, Fault> {
        let connection = self.connection().await?;
        let mut headers = HeaderMap::new();
        headers.insert(NATS_EXPECTED_STREAM, "commitpost.doctor");
        let (client, reply) = (&connection.client, "_R_.commitpost.doctor");
        let sent = client.publish_with_reply_and_headers(subject, reply, headers, "".into());
        sent.await
            .map_err(|error| Fault::outage(describe(&error)))?;
        let (reason, _) = step(async { Ok(connection.trouble().await) }).await?;
        match reason.contains("Violation") {
            true => Ok(!reason.contains(PUBLISH_DENIED)),
            false => Err(Fault::Outage(reason)),
        }
    }
}

fn durability(StreamInfo { config, state, .. }: &StreamInfo) -> Vec<Finding> {
    let StreamConfig {
        name,
        storage,
        discard,
        num_replicas,
        ..
    } = config;
    let mut findings = vec![Finding::ok(format!(
        "stream {name}: {storage} storage, {num_replicas} replica(s), discard policy {discard}"
    ))];
    let mut warn = |risk: bool, text: &str| {
        findings.extend(risk.then(|| Finding::warn(format!("stream {name} {text}"))));
    };
    warn(
        storage == "memory",
        "is in memory, so a restart empties it. Use file storage",
    );
    warn(
        storage != "memory" && *num_replicas < 2,
        "has one replica, and JetStream acknowledges before it syncs. Its sync interval is 2 \
         minutes unless the server says otherwise, which a client cannot see. Use 3 replicas, \
         or `sync_interval: always` (NATS 2.10 or later), or a power cut can lose events",
    );
    warn(
        config.max_msgs_per_subject > 0
            || (discard == "old" && (config.max_msgs > 0 || config.max_bytes > 0)),
        "drops its oldest messages at its limit, read or not. Set its discard policy to new, \
         with no limit per subject",
    );
    let age = format!(
        "drops messages after {} s, read or not",
        config.max_age / 1_000_000_000
    );
    warn(config.max_age > 0, &age);
    warn(
        config.retention == "interest" && state.consumer_count == 0,
        "has interest retention and no consumer, so it drops each message at once. Start the \
         consumer first",
    );
    warn(
        config.retention == "interest" && config.consumer_limits.inactive_threshold > 0,
        "deletes an idle consumer, and with it the messages that it has not read. Remove the \
         inactive_threshold from its consumer limits",
    );
    if config.no_ack {
        let text = format!("stream {name} sends no acknowledgements. Turn its no_ack off");
        findings.push(Finding::fail(text));
    }
    findings
}
