//! The pipeline's durable consumer on one stream, within the limits that the server sets.

use std::time::Duration;

use commitpost_core::Fault;
use serde_json::{Value, json};

use super::{
    api::{Consumer, StreamInfo},
    connection::Connection,
    reader::{StreamCursor, StreamTopics},
};

/// JetStream's code for a `max_ack_pending` above a limit. The description ends in that limit.
const TOO_MANY_PENDING: u32 = 10121;

/// The consumer, if it exists. Fails if the route cannot be read through it.
pub async fn find(
    connection: &Connection,
    route: &StreamTopics,
    info: &StreamInfo,
) -> Result<Option<Consumer>, Fault> {
    let StreamTopics {
        stream, pipeline, ..
    } = route;
    let is_queue = info.config.retention == "workqueue";
    if is_queue && route.topics.len() > 1 {
        return Err(Fault::fatal(format!(
            "the work queue {stream} can be read for one of `topics` only. Use one topic with a \
             wildcard, or a pipeline for each"
        )));
    }
    let Some(found) = connection.consumer(stream, pipeline).await? else {
        return Ok(None);
    };
    let config = &found.config;
    let sees_all = config.filter_subject.is_empty() && !is_queue;
    let fits = sees_all || config.filter_subject == filter(route);
    let flaw = if !config.deliver_subject.is_empty() || config.headers_only {
        "is not a pull consumer of whole messages"
    } else if !config.priority_groups.is_empty() {
        "has priority groups"
    } else if config.ack_policy != "explicit" {
        "does not use explicit acknowledgements"
    } else if fits && config.filter_subjects.is_empty() {
        return Ok(Some(found));
    } else if route.transform.is_some() {
        "was made for other subjects than the stream's subject_transform makes of `topics`"
    } else {
        "was made for other subjects than `topics`"
    };
    Err(Fault::fatal(format!(
        "the consumer {pipeline} of the stream {stream} {flaw}. Rename the pipeline, or run \
         `commitpost drop {pipeline}` to read the stream again from its start"
    )))
}

/// The consumer, which is made if it is missing.
pub async fn open(
    connection: &Connection,
    route: &StreamTopics,
    place: Option<StreamCursor>,
) -> Result<Consumer, Fault> {
    let info = connection.stream(&route.stream).await?;
    if let Some(found) = find(connection, route, &info).await? {
        return Ok(found);
    }
    let mut pending = 65_536_u64;
    let mut config = json!({
        "durable_name": route.pipeline,
        "filter_subject": filter(route),
        "deliver_policy": "all",
        "ack_policy": "explicit",
        "ack_wait": 300_000_000_000_u64,
        "max_deliver": -1,
    });
    // Such a stream deletes the consumer at every long stop, which is no reason to start over.
    let expires = info.config.consumer_limits.inactive_threshold > 0;
    if let Some(place) = place.filter(|_| expires && info.config.retention == "limits") {
        config["deliver_policy"] = "by_start_sequence".into();
        config["opt_start_seq"] = (place.sequence + 1).into();
    }
    let verb = format!(
        "CONSUMER.DURABLE.CREATE.{}.{}",
        route.stream, route.pipeline
    );
    // The server, the account and the stream can each have a limit, and a refusal names one.
    loop {
        config["max_ack_pending"] = pending.into();
        let request = json!({"stream_name": route.stream, "config": config});
        let refusal = match connection.try_call(&verb, request).await? {
            Ok(made) => return Ok(made),
            Err(refusal) => refusal,
        };
        let limit = refusal.description.rsplit(' ').next();
        pending = limit
            .and_then(|limit| limit.parse().ok())
            .filter(|&limit| refusal.err_code == TOO_MANY_PENDING && limit < pending)
            .ok_or_else(|| refusal.fault(&verb))?;
    }
}

fn filter(route: &StreamTopics) -> &str {
    match route.filter() {
        ">" => "",
        filter => filter,
    }
}

impl Consumer {
    /// The largest pull request that the consumer allows, up to about `bytes` and `wait`.
    pub fn pull(&self, bytes: usize, wait: Duration) -> Pull {
        let config = &self.config;
        // A pull for fewer bytes than the next message has would never bring it, so where the
        // consumer allows few, the number of messages is what bounds memory.
        let (batch, bytes) = match (1..bytes).contains(&config.max_bytes) {
            true => (32, 0),
            false => (1024, bytes),
        };
        let batch = match config.max_batch {
            0 => batch,
            most => batch.min(most),
        };
        let wait = match config.max_expires {
            0 => wait,
            most => wait.min(Duration::from_nanos(most)),
        };
        Pull {
            batch,
            request: json!({"batch": batch, "max_bytes": bytes, "expires": wait.as_nanos() as u64}),
        }
    }

    /// The reason that the consumer sends nothing, if it is paused.
    pub fn pause(&self, route: &StreamTopics) -> Option<String> {
        let (stream, name) = (&route.stream, &route.pipeline);
        self.paused.then(|| {
            format!(
                "the consumer {name} of the stream {stream} is paused. Run `nats consumer resume \
                 {stream} {name}`"
            )
        })
    }
}

pub struct Pull {
    pub batch: usize,
    pub request: Value,
}
