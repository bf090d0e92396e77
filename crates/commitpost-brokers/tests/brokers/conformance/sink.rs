//! What every sink must do.

use std::{sync::Arc, time::Duration};

use commitpost_core::{Event, Order, Outcome, Sink, Version};
use commitpost_testkit::PATIENCE;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::{Broker, Networked, Rig};
use crate::support::{Events, altered, assert_in_order, assert_rejected, deliver, event, history};

/// Keys and payloads that a careless binding would bend, or would let out of their place.
pub fn odd_events() -> Events {
    let keys = [
        "",
        " padded ",
        "ключ 🔑",
        "a.b.*.>",
        "#",
        "100%25",
        "nul\0",
        "\"quoted\\",
        "x\r\nce-id: forged\r\n\r\nPUB other 0",
    ];
    let mut events = Vec::from_iter(keys.map(|key| event(key, 1, r#"{"n":9007199254740993}"#)));
    events.push(altered(
        &event("binary", 1, Vec::from_iter(0..=255)),
        |event| {
            event.content_type = Some("application/x-protobuf; v=\"2\"".to_owned());
        },
    ));
    events.push(altered(&event("full", 1, "[]"), |event| {
        event.version = Some(Version(u128::MAX));
        event.time = Some("2026-01-02T03:04:05.123456Z".parse().unwrap());
        event.schema_version = Some(3);
        event.extensions = vec![
            ("tenant".into(), "é\n".into()),
            ("traceparent".into(), "00-a".into()),
        ];
    }));
    events.push(altered(&event("gone", 1, ""), |event| {
        (event.tombstone, event.content_type) = (true, None);
    }));
    events
}

async fn assert_stored_in_order(rig: &Rig<impl Broker>, events: &[Arc<Event>]) {
    let stored = rig.stored().await;
    assert_in_order(events, stored.iter().map(|message| message.id.as_str()));
}

/// Asserts that nothing is answered with durable or rejected, in the time that an answer takes.
async fn assert_no_verdict(sink: &dyn Sink, events: &[Arc<Event>]) {
    let outcomes = timeout(Duration::from_millis(700), sink.send(events)).await;
    for outcome in outcomes.unwrap_or_default() {
        assert!(
            matches!(outcome, Outcome::Unavailable { .. } | Outcome::NotTried),
            "{outcome:?}"
        );
    }
}

pub async fn odd_keys_and_binary_payloads_arrive_intact(rig: Rig<impl Broker>) {
    let events = odd_events();
    deliver(&*rig.sink(), &events).await;
    let stored = rig.stored().await;
    assert_eq!(stored.len(), events.len());
    for event in events {
        let found = stored
            .iter()
            .find(|message| message.id == event.id)
            .unwrap();
        assert_eq!(Some(&found.key), event.subject.as_ref());
        assert_eq!(found.payload, event.data);
    }
}

pub async fn each_key_arrives_in_order(rig: Rig<impl Broker>) {
    let (sink, events) = (rig.sink(), history(20, 1..=20));
    let lanes = sink.limits().concurrency.min(4);
    let share = |lane| Events::from_iter(events.iter().skip(lane).step_by(lanes).cloned());
    let shares = Vec::from_iter((0..lanes).map(share));
    assert_eq!(20 % lanes, 0, "the calls would share keys");
    join_all(shares.iter().map(|share| deliver(&*sink, share))).await;
    assert_stored_in_order(&rig, &events).await;
}

pub async fn an_oversized_event_between_two_good_ones_is_rejected_alone<B: Networked>(rig: Rig<B>) {
    let sink = rig.sink();
    let (large, too_large) = (vec![b'1'; B::TOO_LARGE / 2], vec![b'1'; B::TOO_LARGE]);
    let events = [
        event("a", 1, large),
        event("b", 1, too_large),
        event("c", 1, "{}"),
    ];
    deliver(&*sink, &[event("first", 1, "{}")]).await;
    let outcomes = timeout(PATIENCE, sink.send(&events)).await.unwrap();
    assert_eq!([&outcomes[0], &outcomes[2]], [&Outcome::Durable; 2]);
    assert_rejected(&outcomes[1], &[]);
    let good = [
        event("first", 1, "{}"),
        events[0].clone(),
        events[2].clone(),
    ];
    assert_stored_in_order(&rig, &good).await;
}

/// As many of one key's events as the sink may be given at once.
fn run_of<'a>(sink: &dyn Sink, events: &'a [Arc<Event>]) -> &'a [Arc<Event>] {
    match sink.limits().order {
        Order::Prefix => events,
        Order::OnePerKey => &events[..1],
    }
}

/// A refusal of a connection's very first message is a case of its own.
pub async fn nothing_of_a_busy_key_is_stored_past_a_refused_event<B: Networked>(rig: Rig<B>) {
    let mut expected = Events::new();
    for (is_new, refused) in [(true, 0), (true, 1), (true, 9), (false, 0), (false, 9)] {
        let (sink, key) = (rig.sink(), format!("{is_new}{refused}"));
        if !is_new {
            expected.push(event(&key, 1, "{}"));
            deliver(&*sink, &expected[expected.len() - 1..]).await;
        }
        let mut events = Events::from_iter((2..30).map(|version| event(&key, version, "{}")));
        events[refused] = altered(&events[refused], |it| it.data = vec![b'1'; B::TOO_LARGE]);
        let mut next = 0;
        let until_refused = async {
            loop {
                let outcomes = sink.send(run_of(&*sink, &events[next..])).await;
                let durable = outcomes.iter().take_while(|it| **it == Outcome::Durable);
                let rest = &outcomes[durable.count()..];
                assert!(!rest.contains(&Outcome::Durable), "{outcomes:?}");
                next += outcomes.len() - rest.len();
                if let Some(Outcome::Rejected(_)) = rest.first() {
                    break;
                }
            }
        };
        timeout(PATIENCE, until_refused).await.unwrap();
        assert_eq!(next, refused);
        expected.extend_from_slice(&events[..refused]);
    }
    assert_stored_in_order(&rig, &expected).await;
}

pub async fn a_lost_acknowledgement_is_not_durable(rig: Rig<impl Networked>) {
    let (sink, events) = (rig.sink_at(&rig.broker.proxied_url()), history(5, 1..=3));
    let busy = Events::from_iter((1..=200).map(|version| event("busy", version, "{}")));
    for (before, unheard, after) in [
        (&events[..5], &events[5..10], &events[5..]),
        (&busy[..10], run_of(&*sink, &busy[10..100]), &busy[10..]),
    ] {
        deliver(&*sink, before).await;
        rig.broker.proxy().drop_replies();
        assert_no_verdict(&*sink, unheard).await;
        rig.broker.proxy().cut();
        rig.broker.proxy().heal();
        deliver(&*sink, after).await;
    }
    assert_stored_in_order(&rig, &[events, busy].concat()).await;
}

pub async fn a_black_holed_sink_recovers_after_a_reset(rig: Rig<impl Networked>) {
    let (sink, events) = (rig.sink_at(&rig.broker.proxied_url()), history(5, 1..=3));
    deliver(&*sink, &events[..5]).await;
    rig.broker.proxy().black_hole();
    // First on the open connection, and then while connecting.
    for _ in 0..2 {
        assert_no_verdict(&*sink, &events[5..10]).await;
        sink.reset();
    }
    rig.broker.proxy().heal();
    deliver(&*sink, &events[5..]).await;
    assert_stored_in_order(&rig, &events).await;
}

pub async fn a_broker_killed_mid_batch_loses_nothing(mut rig: Rig<impl Networked>) {
    let (sink, events) = (rig.sink_at(&rig.broker.proxied_url()), history(30, 1..=6));
    deliver(&*sink, &events[..60]).await;
    // With the replies held back, the batch is sure to be unanswered at the kill.
    rig.broker.proxy().drop_replies();
    let kill = async {
        tokio::task::yield_now().await;
        rig.broker.restart().await;
        rig.broker.proxy().cut();
        rig.broker.proxy().heal();
    };
    tokio::join!(deliver(&*sink, &events[60..]), kill);
    assert_stored_in_order(&rig, &events).await;
}
