//! A sink that fails in every way its declared limits allow, and judges what it receives.

use std::{sync::Arc, time::Duration};

use commitpost_core::{
    Event, Key, Limits, Order, Outcome,
    engine::{Isolation, OnPoison, Policy},
};
use fastrand::Rng;

use super::index;

pub struct ModelSink {
    pub limits: Limits,
    pub down: bool,
    pub isolation: Isolation,
    policy: Policy,
    only_orders: bool,
    events: Vec<Fate>,
}

#[derive(Clone, Default)]
struct Fate {
    /// What the sink says to it for as long as it is poison.
    poison: Option<Outcome>,
    refusals: u32,
    received: bool,
    discarded: bool,
}

impl ModelSink {
    pub fn new(rng: &mut Rng, log: &[Arc<Event>], policy: Policy) -> Self {
        let order = if rng.bool() {
            Order::Prefix
        } else {
            Order::OnePerKey
        };
        let limits = Limits {
            order,
            batch: rng.usize(1..8),
            concurrency: rng.usize(1..5),
            deadline: None,
        };
        let only_orders = rng.u8(..4) == 0;
        let waits = rng.usize(..5).saturating_sub(2);
        let isolation = Isolation {
            retry: Vec::from_iter((0..waits).map(|_| Duration::from_millis(rng.u64(500..5000)))),
            stores_waits: rng.u8(..8) > 0,
            spools: rng.u8(..4) > 0,
            max_spool: [0, 4000, u64::MAX, u64::MAX][rng.usize(..4)],
            source_passes_keys: rng.bool(),
            window: rng.bool().then(|| rng.usize(1..10)),
            patience: Duration::ZERO,
            retries_with_others: rng.bool(),
        };
        let fate = |_| {
            let poison = match rng.u8(..40) {
                0..=2 => Some(Outcome::Rejected("400".into())),
                3 => Some(Outcome::Unclear("500".into())),
                _ => None,
            };
            Fate {
                poison,
                ..Fate::default()
            }
        };
        Self {
            limits,
            down: false,
            isolation,
            policy,
            only_orders,
            events: log.iter().map(fate).collect(),
        }
    }

    pub fn wants(&self, event: &Event) -> bool {
        !self.only_orders || event.aggregate_type.as_deref() == Some("order")
    }

    pub fn has(&self, event: &Event) -> bool {
        self.events[index(event)].received
    }

    pub fn has_blamed(&self, event: &Event) -> bool {
        let attempts = match self.isolation.retry.len() {
            0 => self.policy.max_attempts,
            waits => waits as u32 + 1,
        };
        self.events[index(event)].refusals >= attempts
    }

    pub fn cure(&mut self, event: &Event) {
        self.events[index(event)].poison = None;
    }

    pub fn excuse(&mut self, event: &Event) {
        self.events[index(event)].discarded = true;
    }

    pub fn heal(&mut self) {
        self.down = false;
        self.events.iter_mut().for_each(|fate| fate.poison = None);
    }

    pub fn send(
        &mut self,
        events: &[Arc<Event>],
        log: &[Arc<Event>],
        rng: &mut Rng,
        faulty: bool,
    ) -> Vec<Outcome> {
        assert!(events.len() <= self.limits.batch);
        if self.policy.on_poison == OnPoison::Hold {
            let buried =
                |event: &Arc<Event>| self.events[index(event)].discarded && !self.has(event);
            assert!(!events.iter().any(buried), "a discarded event was sent");
        }
        self.take(events, log, rng, faulty)
    }

    /// A batch of a term that has crashed.
    pub fn arrive_late(&mut self, events: &[Arc<Event>], log: &[Arc<Event>], rng: &mut Rng) {
        self.take(events, log, rng, true);
    }

    pub fn check_complete(&self, log: &[Arc<Event>]) {
        for (event, fate) in log.iter().zip(&self.events) {
            assert!(
                fate.discarded || fate.received == self.wants(event),
                "event {} went astray",
                event.id
            );
        }
    }

    fn take(
        &mut self,
        events: &[Arc<Event>],
        log: &[Arc<Event>],
        rng: &mut Rng,
        faulty: bool,
    ) -> Vec<Outcome> {
        let mut outcomes = vec![Outcome::unavailable("down"); events.len()];
        let mut turns: Vec<_> = (0..events.len()).filter(|_| !self.down).collect();
        if self.limits.order == Order::OnePerKey {
            rng.shuffle(&mut turns);
        }
        let mut failed = Vec::new();
        for turn in turns {
            let (event, luck) = (&events[turn], if faulty { rng.u8(..30) } else { 29 });
            let fate = &mut self.events[index(event)];
            outcomes[turn] = match (&fate.poison, luck) {
                _ if self.limits.order == Order::Prefix && failed.contains(&Key::of(event)) => {
                    Outcome::NotTried
                }
                (_, 2..6) if events[..turn].iter().any(|e| Key::of(e) == Key::of(event)) => {
                    Outcome::NotTried
                }
                (_, 0) => Outcome::unavailable("dropped"),
                (Some(refusal), _) => {
                    fate.refusals += 1;
                    refusal.clone()
                }
                (None, _) => {
                    self.receive(event, log);
                    outcomes[turn] = if luck == 1 {
                        Outcome::unavailable("answer lost")
                    } else {
                        Outcome::Durable
                    };
                    continue;
                }
            };
            failed.push(Key::of(event));
        }
        outcomes
    }

    fn receive(&mut self, event: &Event, log: &[Arc<Event>]) {
        let place = index(event);
        assert_eq!(event, &*log[place], "G4: the event changed");
        assert!(self.wants(event));
        let passed_over = |event: &Event| {
            self.events[index(event)].discarded
                || (self.policy.on_poison == OnPoison::Skip && self.has_blamed(event))
        };
        if !self.has(event) && !passed_over(event) {
            // Only a dead letter, and what is held behind one, may be passed at a barrier.
            let is_dead = |key| {
                let mut own = log.iter().filter(|other| Key::of(other) == key);
                own.any(|other| self.has_blamed(other) || self.events[index(other)].discarded)
            };
            let comes_first = |earlier: &&Arc<Event>| {
                Key::of(earlier) == Key::of(event)
                    || ((earlier.barrier || event.barrier)
                        && self.wants(earlier)
                        && !self.has(earlier)
                        && !is_dead(Key::of(earlier)))
            };
            for earlier in log[..place].iter().filter(comes_first) {
                assert!(
                    self.has(earlier) || passed_over(earlier),
                    "G3: {place} overtook {}",
                    earlier.id
                );
            }
        }
        self.events[place].received = true;
    }
}
