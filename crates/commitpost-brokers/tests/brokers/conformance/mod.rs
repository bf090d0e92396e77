//! One suite for every sink and source. A broker's module implements these traits, and names the
//! groups of tests that apply to it with `conformance!`.

#![allow(async_fn_in_trait)]

pub mod sink;
pub mod source;

use std::sync::Arc;

use commitpost_core::Sink;
use commitpost_testkit::Proxy;
use serde_json::{Value, json};

use crate::support::{self, Input};

/// What a test will do, so that those that do no harm can share a server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Calm,
    NetworkFaults,
    Restart,
}

/// A message, as the broker's own client sees it.
#[derive(Debug, PartialEq, Eq)]
pub struct Stored {
    pub id: String,
    pub key: String,
    pub payload: Vec<u8>,
}

pub trait Broker {
    /// A server with an empty topic for this test alone, called `topic`.
    async fn start(topic: &str, need: Need) -> Self;

    fn url(&self) -> String;

    fn sink_settings(topic: &str) -> Value {
        json!({"topic": topic})
    }

    fn source_settings(topic: &str) -> Value {
        json!({"topics": [topic]})
    }

    /// Each key's messages in order. A test calls it once, at its end.
    async fn stored(&self, topic: &str) -> Vec<Stored>;
}

pub trait Networked: Broker {
    /// A payload of this size is too large. One of half this size is not.
    const TOO_LARGE: usize;

    fn proxy(&self) -> &Proxy;

    fn proxied_url(&self) -> String;

    /// Kills the server and starts it on the same data.
    async fn restart(&mut self);
}

pub trait Readable: Broker {
    /// Adds a message with no headers, as another application might.
    async fn publish_foreign(&self, topic: &str, body: &[u8]);
}

pub struct Rig<B> {
    pub broker: B,
    pub topic: String,
}

impl<B: Broker> Rig<B> {
    pub async fn new(topic: &str, need: Need) -> Self {
        Self {
            broker: B::start(topic, need).await,
            topic: topic.to_owned(),
        }
    }

    pub fn sink_at(&self, url: &str) -> Arc<dyn Sink> {
        support::sink(url, B::sink_settings(&self.topic))
    }

    pub fn sink(&self) -> Arc<dyn Sink> {
        self.sink_at(&self.broker.url())
    }

    /// The pipeline is named after the topic.
    pub fn input_at(&self, url: &str) -> Input {
        Input::named(
            &self.topic,
            url,
            B::source_settings(&self.topic),
            Arc::default(),
        )
    }

    pub fn input(&self) -> Input {
        self.input_at(&self.broker.url())
    }

    /// The same pipeline in another relay, with a direct connection.
    pub fn successor(&self, input: &Input) -> Input {
        input.elsewhere(&self.broker.url(), B::source_settings(&self.topic))
    }

    pub async fn stored(&self) -> Vec<Stored> {
        self.broker.stored(&self.topic).await
    }
}

#[macro_export]
macro_rules! conformance {
    ($broker:ty: $($group:ident),+) => { $(conformance!(@$group $broker);)+ };
    (@sink $broker:ty) => { conformance!(@tests $broker, sink,
        odd_keys_and_binary_payloads_arrive_intact: Calm,
        each_key_arrives_in_order: Calm); };
    (@networked_sink $broker:ty) => { conformance!(@tests $broker, sink,
        an_oversized_event_between_two_good_ones_is_rejected_alone: Calm,
        nothing_of_a_busy_key_is_stored_past_a_refused_event: Calm,
        a_lost_acknowledgement_is_not_durable: NetworkFaults,
        a_black_holed_sink_recovers_after_a_reset: NetworkFaults,
        a_broker_killed_mid_batch_loses_nothing: Restart); };
    (@source $broker:ty) => { conformance!(@tests $broker, source,
        events_come_back_as_they_were_sent: Calm,
        a_foreign_message_becomes_a_malformed_event: Calm,
        unsettled_events_come_first_in_the_next_term: Calm,
        a_reader_follows_new_events_within_its_room: Calm,
        a_drain_ends_and_leaves_nothing_to_read_again: Calm); };
    (@leased_source $broker:ty) => { conformance!(@tests $broker, source,
        a_drain_elsewhere_waits_for_the_reader: Calm); };
    (@networked_source $broker:ty) => { conformance!(@tests $broker, source,
        a_frozen_reader_that_wakes_up_takes_nothing_away: NetworkFaults,
        a_black_holed_reader_ends_its_term: NetworkFaults,
        a_reader_continues_after_the_broker_is_killed: Restart); };
    (@tests $broker:ty, $module:ident, $($(#[$attribute:meta])? $test:ident: $need:ident),+) => { $(
        $(#[$attribute])?
        #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
        async fn $test() {
            use $crate::conformance::{Need, Rig, $module};
            $module::$test(Rig::<$broker>::new(stringify!($test), Need::$need).await).await;
        }
    )+ };
}
