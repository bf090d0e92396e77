//! How a lane spares a failing sink, and tells an outage from a poison event.

use super::{Instant, Policy};
use crate::Outcome;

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
}

impl Pacing {
    pub fn observe(
        &mut self,
        batch: u64,
        retry: bool,
        outcomes: &[Outcome],
        now: Instant,
        policy: &Policy,
    ) {
        let (mut took, mut refused) = (false, false);
        for outcome in outcomes {
            match outcome {
                Outcome::Durable => took = true,
                Outcome::Rejected(_) => refused = true,
                Outcome::Unavailable { retry_after, .. } => {
                    self.last_trouble = self.last_trouble.max(batch);
                    let until = now.saturating_add(retry_after.unwrap_or_default());
                    self.asked_until = self.asked_until.max(until);
                }
                Outcome::Unclear(_) | Outcome::NotTried | Outcome::Filtered => {}
            }
        }
        if took {
            self.last_success = self.last_success.max(batch);
            (self.failed_rounds, self.fresh_at, self.retry_at) = (0, now, now);
        } else if !refused && outcomes.iter().any(|outcome| *outcome != Outcome::Filtered) {
            if now >= self.retry_at {
                self.failed_rounds += 1;
                self.retry_at = now + policy.backoff(self.failed_rounds);
            }
            if !retry {
                self.fresh_at = now + policy.backoff_min;
            }
        }
    }

    /// Whether an unclear failure is the event's own: the sink has taken an event that was sent no
    /// earlier than this one's `first` failure, and nothing has failed anew since.
    pub fn blames(&mut self, first: u64) -> bool {
        self.last_trouble = self.last_trouble.max(first);
        self.last_success >= self.last_trouble
    }
}
