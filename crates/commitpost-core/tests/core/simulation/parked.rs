//! The table of parked events, as the state database keeps it.

use std::{sync::Arc, time::Duration};

use commitpost_core::{
    Event, Fingerprint, Key,
    engine::{Answer, Engine, Exchange, Letter, Page, PageEnd, Released, RowId},
};
use fastrand::Rng;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Dead,
    Held,
    Skipped,
    Retry,
    Discard,
    Discarded,
}

struct Row {
    id: RowId,
    place: (usize, Key),
    fingerprint: Fingerprint,
    state: State,
    stored: Vec<u8>,
    attempts: u32,
    retry_at: Option<Duration>,
}

impl Row {
    fn is_queued(&self) -> bool {
        !matches!(self.state, State::Skipped | State::Discarded)
    }

    fn event(&self) -> Arc<Event> {
        Arc::new(Event::from_stored(&self.stored).unwrap())
    }
}

#[derive(Default)]
pub struct Table {
    rows: Vec<Row>,
    last_id: i64,
}

fn state(letter: Option<&Letter>) -> State {
    letter.map_or(State::Held, |letter| {
        if letter.holds {
            State::Dead
        } else {
            State::Skipped
        }
    })
}

impl Table {
    pub fn has(&self, sink: usize, event: Fingerprint) -> bool {
        self.rows
            .iter()
            .any(|row| (row.place.0, row.fingerprint) == (sink, event))
    }

    pub fn is_clear(&self) -> bool {
        self.rows.iter().all(|row| row.state == State::Discarded)
    }

    pub fn load(&self, engine: &mut Engine) {
        let mut places = Vec::new();
        for row in &self.rows {
            let (sink, key) = row.place;
            if row.state == State::Discarded {
                engine.discard(sink, row.fingerprint);
            } else if row.is_queued() && !places.contains(&row.place) {
                places.push(row.place);
                engine.hold(
                    sink,
                    key,
                    row.state == State::Dead && row.retry_at.is_none(),
                );
                if row.state != State::Dead {
                    engine.release(sink, key);
                }
            }
        }
    }

    /// When the next stored wait ends.
    pub fn next_retry(&self) -> Option<Duration> {
        let waiting = self.rows.iter().filter(|row| row.state == State::Dead);
        waiting.filter_map(|row| row.retry_at).min()
    }

    pub fn requests(&mut self, now: Duration) -> Vec<(usize, Key)> {
        for row in &mut self.rows {
            if row.state == State::Dead && row.retry_at.is_some_and(|at| at <= now) {
                row.state = State::Retry;
            }
        }
        let asked = self
            .rows
            .iter()
            .filter(|row| matches!(row.state, State::Retry | State::Discard));
        asked.map(|row| row.place).collect()
    }

    /// An operator's request on some dead letter.
    pub fn ask(&mut self, state: State, rng: &mut Rng) -> Option<(usize, Arc<Event>)> {
        let letters = self
            .rows
            .iter_mut()
            .filter(|row| matches!(row.state, State::Dead | State::Skipped));
        let row = rng.choice(letters.collect::<Vec<_>>())?;
        row.state = state;
        Some((row.place.0, row.event()))
    }

    pub fn retry_all(&mut self) {
        for row in self
            .rows
            .iter_mut()
            .filter(|row| matches!(row.state, State::Dead | State::Skipped))
        {
            row.state = State::Retry;
        }
    }

    pub fn event(&self, id: RowId) -> (usize, Arc<Event>) {
        let row = self.rows.iter().find(|row| row.id == id).unwrap();
        (row.place.0, row.event())
    }

    pub fn exchange(&mut self, exchange: Exchange, now: Duration, rng: &mut Rng) -> Answer {
        let retry_at = |letter: &Letter| letter.retry_after.map(|wait| now + wait);
        for park in &exchange.parks {
            let fingerprint = Fingerprint::of(&park.event);
            if !self.has(park.sink, fingerprint) {
                self.last_id += 1;
                self.rows.push(Row {
                    id: RowId(self.last_id),
                    place: (park.sink, park.key),
                    fingerprint,
                    state: state(park.letter.as_ref()),
                    stored: park.event.to_stored(),
                    attempts: park.letter.as_ref().map_or(0, |letter| letter.attempts),
                    retry_at: park.letter.as_ref().and_then(retry_at),
                });
            }
        }
        for (id, letter) in &exchange.failed {
            let row = self.rows.iter_mut().find(|row| row.id == *id).unwrap();
            assert!(letter.attempts > row.attempts, "attempts were forgotten");
            (row.state, row.attempts) = (state(Some(letter)), letter.attempts);
            row.retry_at = retry_at(letter);
        }
        self.rows
            .retain(|row| !exchange.delivered.contains(&row.id));

        let mut answer = Answer::default();
        for park in exchange
            .parks
            .iter()
            .filter(|park| state(park.letter.as_ref()) != State::Skipped)
        {
            if !self
                .rows
                .iter()
                .any(|row| (row.place, row.state) == ((park.sink, park.key), State::Dead))
            {
                answer.unblocked.push((park.sink, park.key));
            }
        }
        for (sink, key) in exchange.loads {
            let mut page = Page {
                sink,
                key,
                rows: Vec::new(),
                end: PageEnd::Nothing,
            };
            let size = rng.usize(..5);
            for row in self
                .rows
                .iter_mut()
                .filter(|row| row.place == (sink, key) && row.is_queued())
            {
                if row.state == State::Dead || page.rows.len() == size {
                    page.end = match (row.state, row.retry_at) {
                        (State::Dead, None) => PageEnd::DeadLetter,
                        (State::Dead, Some(_)) => PageEnd::Waiting,
                        _ => PageEnd::More,
                    };
                    break;
                } else if row.state == State::Discard {
                    row.state = State::Discarded;
                    answer.discarded.push((sink, row.fingerprint));
                } else {
                    page.rows.push(Released {
                        row: row.id,
                        attempts: row.attempts,
                        event: row.event(),
                    });
                }
            }
            answer.pages.push(page);
        }
        answer
    }
}
