//! How a lane spares a failing sink, and tells an outage from a poison event.

use std::time::Duration;

use super::{Instant, Policy};
use crate::Outcome;

/// The longest that a failure keeps back the events that have not been tried.
const FRESH_PAUSE: Duration = Duration::from_millis(100);

/// A sink that took an event this recently is up, whatever it says to others.
const RECENT: Duration = Duration::from_secs(5);

/// When this many keys fail and none succeeds, the trouble is the sink's.
pub(super) const MANY_KEYS: usize = 64;

#[derive(Default)]
pub(super) struct Pacing {
    /// Events that have not been tried wait only briefly: the failure may concern other keys.
    pub fresh_at: Instant,
    /// Retries go in rounds, so that ten thousand waiting keys do not each probe a dead sink.
    pub retry_at: Instant,
    /// What the sink itself asked for. It holds back everything.
    pub asked_until: Instant,
    failed_rounds: u32,
    /// The latest batch of which the sink took something.
    last_success: u64,
    /// The latest batch that showed trouble beyond the events already suspected.
    last_trouble: u64,
    took_at: Option<Instant>,
    /// When it first took something in this term. Events that waited until then waited for a connection.
    pub started_at: Option<Instant>,
    /// Whether its latest answer was more than "unavailable". A timeout is no answer.
    answers: Option<bool>,
}

impl Pacing {
    pub fn observe(
        &mut self,
        batch: u64,
        (retry, timed_out): (bool, bool),
        outcomes: &[Outcome],
        now: Instant,
        policy: &Policy,
    ) {
        let (mut took, mut refused, mut unclear, mut away) = (false, false, false, false);
        for outcome in outcomes {
            match outcome {
                Outcome::Durable => took = true,
                Outcome::Rejected(_) => refused = true,
                Outcome::Unavailable { retry_after, .. } => {
                    away = true;
                    self.last_trouble = self.last_trouble.max(batch);
                    let until = now.saturating_add(retry_after.unwrap_or_default());
                    self.asked_until = self.asked_until.max(until);
                }
                Outcome::Unclear(_) => unclear = true,
                Outcome::NotTried | Outcome::Filtered => {}
            }
        }
        if took || refused || unclear || (away && !timed_out) {
            self.answers = Some(took || refused || unclear);
        }
        if took {
            self.took_at = Some(now);
            self.started_at.get_or_insert(now);
            self.last_success = self.last_success.max(batch);
            (self.failed_rounds, self.fresh_at, self.retry_at) = (0, now, now);
        } else if !refused && outcomes.iter().any(|outcome| *outcome != Outcome::Filtered) {
            if now >= self.retry_at {
                self.failed_rounds += 1;
                self.retry_at = now + policy.backoff(self.failed_rounds);
            }
            if !retry {
                self.fresh_at = now + policy.backoff_min.min(FRESH_PAUSE);
            }
        }
    }

    pub fn has_heard(&self) -> bool {
        self.answers.is_some()
    }

    pub fn is_down(&self) -> bool {
        self.answers == Some(false)
    }

    /// Whether the failures of so many keys may be those keys' own.
    pub fn is_up(&self, failing_keys: usize, now: Instant) -> bool {
        let took_lately = self.took_at.is_some_and(|at| now < at + RECENT);
        (!self.is_down() && failing_keys < MANY_KEYS) || (took_lately && self.failed_rounds < 2)
    }

    /// Whether an unclear failure is the event's own: the sink has taken an event that was sent no
    /// earlier than this one's `first` failure, and nothing has failed anew since.
    pub fn blames(&mut self, first: u64) -> bool {
        self.last_trouble = self.last_trouble.max(first);
        self.last_success >= self.last_trouble
    }
}
