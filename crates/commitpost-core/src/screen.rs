//! What a step before a sink does with the events that it refuses.

use std::{collections::HashSet, sync::Arc};

use crate::{Event, Key, Outcome};

/// The answers for the events of a batch that did not get past a step.
pub struct Screen(Vec<Option<Outcome>>);

impl Screen {
    /// Takes the step's result for each event, and returns those that go on. After a failure, the
    /// later events of its key are not tried.
    pub fn new<T>(
        events: &[Arc<Event>],
        results: impl IntoIterator<Item = Result<T, Outcome>>,
    ) -> (Vec<T>, Self) {
        let (mut passed, mut failed) = (Vec::with_capacity(events.len()), HashSet::new());
        let answers = events
            .iter()
            .zip(results)
            .map(|(event, result)| match result {
                _ if !failed.is_empty() && failed.contains(&Key::of(event)) => {
                    Some(Outcome::NotTried)
                }
                Ok(item) => {
                    passed.push(item);
                    None
                }
                Err(Outcome::Filtered) => Some(Outcome::Filtered),
                Err(failure) => {
                    failed.insert(Key::of(event));
                    Some(failure)
                }
            });
        let answers = answers.collect();
        (passed, Self(answers))
    }

    /// The whole batch's answers, given those for the events that went on.
    pub fn merge(self, answers: Vec<Outcome>) -> Vec<Outcome> {
        let mut answers = answers.into_iter();
        let all = self.0.into_iter();
        all.filter_map(|own| own.or_else(|| answers.next()))
            .collect()
    }
}
