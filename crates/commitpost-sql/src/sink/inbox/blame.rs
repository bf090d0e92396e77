//! Applies a batch that has failing events, in a number of round trips that does not grow with them.
//!
//! A [`Trial`] runs every event's statements and is rolled back. Those that passed are then applied
//! as any batch is, so a wrong trial can delay an event, but not repeat it or reorder its key (G3, G5).
//!
//! An event that fails there may only be the victim of another, so it is a suspect, and is answered
//! as not tried. When it comes again it runs first in the trial and is undone at once. So an event is
//! rejected only if it fails by itself on what is committed, with its inbox record locked.
//!
//! Where no trial shows a failure, the batch is halved until the event at fault stands alone.

use std::{collections::HashSet, sync::Arc, time::Instant};

use commitpost::sql::{Dialect, ErrorKind};
use commitpost_core::{Event, Key, Outcome, bisect, change};

use super::{
    sink::{Failure, InboxSink, SHIFT, persistently},
    suspects::Suspicion,
    trial::{Trial, TrialResult},
};

struct Batch {
    members: Vec<Member>,
    /// The members that may yet be applied in this call, in order.
    open: Vec<usize>,
}

struct Member {
    event: Arc<Event>,
    key: Key,
    suspicion: Option<Suspicion>,
    /// Whether a trial has left it out, so that it waits for the next call.
    is_put_off: bool,
    outcome: Outcome,
}

impl Batch {
    fn open_events(&self) -> Vec<Arc<Event>> {
        let open = self.open.iter();
        open.map(|&at| self.members[at].event.clone()).collect()
    }

    fn suspects(&self) -> Vec<usize> {
        let open = self.open.iter().copied();
        open.filter(|&at| self.members[at].suspicion.is_some())
            .collect()
    }

    /// The open members, without the suspects, those put off, and what follows on their keys.
    fn unsuspected(&self) -> Vec<usize> {
        let (mut stopped, mut open) = (HashSet::new(), self.open.clone());
        open.retain(|&at| {
            let member = &self.members[at];
            if member.suspicion.is_some() || member.is_put_off {
                stopped.insert(member.key);
            }
            !stopped.contains(&member.key)
        });
        open
    }
}

impl InboxSink {
    /// Whether it finds a batch's failing events at little cost. SQLite has no round trips to save,
    /// and a failure there can end the transaction.
    pub fn has_trial(&self) -> bool {
        self.effect().has_trial() && self.database.dialect() != Dialect::Sqlite
    }

    /// Answers each event. `started` is when the sink's call began.
    pub(super) async fn sift(&self, events: Vec<Arc<Event>>, started: Instant) -> Vec<Outcome> {
        let open = Vec::from_iter(0..events.len());
        let members = {
            let (suspects, mut met) = (self.suspects(), HashSet::new());
            let member = |event: Arc<Event>| {
                let key = Key::of(&event);
                Member {
                    suspicion: suspects.of(key).filter(|_| met.insert(key)),
                    is_put_off: false,
                    outcome: Outcome::NotTried,
                    event,
                    key,
                }
            };
            Vec::from_iter(events.into_iter().map(member))
        };
        let mut batch = Batch { members, open };
        if self.retry_singly(&mut batch, started).await {
            self.apply_open(&mut batch).await;
        }
        let mut suspects = self.suspects();
        for member in &batch.members {
            match (&member.outcome, member.suspicion) {
                (Outcome::Durable, _) => suspects.clear(member.key),
                (_, Some(suspicion)) => suspects.add(member.key, suspicion),
                (_, None) => {}
            }
        }
        batch.members.into_iter().map(|it| it.outcome).collect()
    }

    /// Gives a transaction to each suspect that needs one. False if the database is away.
    async fn retry_singly(&self, batch: &mut Batch, started: Instant) -> bool {
        let (mut stopped, mut is_mended) = (HashSet::new(), false);
        for member in &mut batch.members {
            if member.suspicion != Some(Suspicion::Transaction) {
                continue;
            }
            if is_mended {
                member.suspicion = None;
                continue;
            }
            if started.elapsed() < SHIFT {
                member.outcome = self.deliver(vec![member.event.clone()]).await;
            }
            match member.outcome {
                // The cause has probably been put right for the others too.
                Outcome::Durable => {
                    self.suspects().clear_all(Suspicion::Transaction);
                    is_mended = true;
                }
                Outcome::Unavailable { .. } => return false,
                _ => drop(stopped.insert(member.key)),
            }
        }
        let Batch { members, open } = batch;
        open.retain(|&at| {
            members[at].outcome != Outcome::Durable && !stopped.contains(&members[at].key)
        });
        true
    }

    async fn apply_open(&self, batch: &mut Batch) {
        let has_trial = self.has_trial()
            && !(batch.members.iter()).any(|member| change::is_about_table(&member.event));
        let is_tried = has_trial && batch.open.len() > 1;
        if is_tried {
            let expects_more = self.suspects().expects_more;
            let mut answer = None;
            if !expects_more && batch.suspects().is_empty() {
                let whole = self.deliver(batch.open_events()).await;
                answer = Some(whole).filter(|it| !matches!(it, Outcome::Rejected(_)));
            }
            if answer.is_none() {
                answer = self.weed(batch).await.err();
            }
            if let Some(answer) = answer {
                for &at in &batch.open {
                    batch.members[at].outcome = answer.clone();
                }
                return;
            }
        }
        let answers = bisect(&batch.open_events(), |part| self.deliver(part)).await;
        for (&at, answer) in batch.open.iter().zip(answers) {
            let member = &mut batch.members[at];
            if matches!(answer, Outcome::Rejected(_)) {
                member.suspicion = Some(match has_trial && !is_tried {
                    true if self.suspects().fail_at_commit => Suspicion::StrictTrial,
                    true => member.suspicion.unwrap_or(Suspicion::Trial),
                    false => Suspicion::Transaction,
                });
            }
            member.outcome = answer;
        }
    }

    /// Leaves open what passes a trial. The error answers the whole batch.
    async fn weed(&self, batch: &mut Batch) -> Result<(), Outcome> {
        // If all are new suspects, there is nothing to wait for before they are judged.
        for _ in 0..2 {
            for member in &mut batch.members {
                member.is_put_off = false;
            }
            let (suspects, rest) = (batch.suspects(), batch.unsuspected());
            let is_strict =
                |&at: &usize| batch.members[at].suspicion == Some(Suspicion::StrictTrial);
            let trial = Trial {
                alone: suspects.len(),
                checks_deferred: self.suspects().fail_at_commit || suspects.iter().any(is_strict),
            };
            let order = [&suspects[..], &rest[..]].concat();
            let events = Vec::from_iter(order.iter().map(|&at| batch.members[at].event.clone()));
            let results = match persistently(|| self.try_out(&events, trial)).await {
                Ok(results) => results,
                Err(Failure::Events(..)) => break,
                Err(Failure::Contention(cause) | Failure::Outage(cause)) => {
                    return Err(Outcome::unavailable(cause));
                }
            };
            let (mut rejected, mut cleared, mut new) = (false, false, false);
            let mut stopped = HashSet::new();
            for (at, result) in order.into_iter().zip(results) {
                let member = &mut batch.members[at];
                // What follows a failure on its key says nothing.
                if stopped.contains(&member.key) {
                    continue;
                }
                stopped.extend((!matches!(result, TrialResult::Passed)).then_some(member.key));
                match (member.suspicion, result) {
                    (_, TrialResult::Unknown) => member.is_put_off = true,
                    // It may need the one that was cleared, and is judged once that has committed.
                    (Some(_), TrialResult::Failed(_)) if cleared => {}
                    (Some(_), TrialResult::Failed(cause)) => {
                        (member.outcome, rejected) = (Outcome::Rejected(cause), true);
                    }
                    (Some(_), TrialResult::Passed) => (member.suspicion, cleared) = (None, true),
                    (None, TrialResult::Failed(_)) if trial.checks_deferred => {
                        (member.suspicion, new) = (Some(Suspicion::StrictTrial), true);
                    }
                    (None, TrialResult::Failed(_)) => {
                        (member.suspicion, new) = (Some(Suspicion::Trial), true);
                    }
                    (None, TrialResult::Passed) => {}
                }
            }
            let expects_more = new && (rejected || !cleared);
            self.suspects().expects_more = expects_more;
            self.suspects().fail_at_commit &= expects_more;
            if rejected || !batch.unsuspected().is_empty() {
                batch.open = batch.unsuspected();
                break;
            }
        }
        Ok(())
    }

    /// An event that the inbox does not let through passes.
    async fn try_out(
        &self,
        events: &[Arc<Event>],
        mut trial: Trial,
    ) -> Result<Vec<TrialResult<String>>, Failure> {
        let mut conn = self.begin().await?;
        let admitted = self.options.inbox.admit(&mut conn, events).await;
        let admitted = admitted.map_err(|error| self.unadmitted(error))?.events;
        // They keep their order. A sink's inbox has no upcasts, which would replace them.
        let mut given = events.iter().enumerate();
        let place = |event: &Arc<Event>| Some(given.find(|(_, it)| Arc::ptr_eq(it, event))?.0);
        let places: Option<Vec<usize>> = admitted.iter().map(place).collect();
        let places = places.ok_or_else(|| Failure::Events(Vec::new(), String::new()))?;
        trial.alone = places.partition_point(|&place| place < trial.alone);
        let found = self.effect().try_each(&mut conn, &admitted, trial).await;
        if (found.as_ref()).is_err_and(|error| error.kind == ErrorKind::Unavailable) {
            self.shorten_stride();
        }
        // After an error, dropping the connection rolls back.
        let found = found.map_err(|error| self.theirs(error, Vec::new()))?;
        conn.rollback().await.map_err(|error| self.ours(error))?;
        let mut results = Vec::from_iter(events.iter().map(|_| TrialResult::Passed));
        for (place, result) in places.into_iter().zip(found) {
            results[place] = match result {
                TrialResult::Passed => TrialResult::Passed,
                TrialResult::Unknown => TrialResult::Unknown,
                TrialResult::Failed(error) => match self.theirs(error, Vec::new()) {
                    Failure::Events(_, cause) => TrialResult::Failed(cause),
                    blameless => return Err(blameless),
                },
            };
        }
        Ok(results)
    }
}
