//! Lets a few callers at a time use a connection, in the order in which they came.
//!
//! One that is stuck, or keeps its connection for long, stops counting, so that it delays the others
//! only briefly (G10). A ceiling keeps a server on which everything is stuck from being exhausted.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use tokio::{sync::oneshot, time::timeout};

/// A holder is stuck when it has not finished a statement for this long.
const STUCK: Duration = Duration::from_secs(1);
const LONG_TURN: Duration = Duration::from_secs(5);

/// The most holders, as a multiple of the width.
const CEILING: usize = 3;

/// How often a waiter looks whether a holder has stopped counting.
const LOOK: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Gate(Arc<Mutex<Line>>);

#[derive(Default)]
struct Line {
    width: usize,
    last_id: u64,
    waiting: VecDeque<(u64, oneshot::Sender<()>)>,
    holders: Vec<Holder>,
}

struct Holder {
    id: u64,
    admitted: Instant,
    answered: Instant,
}

/// A place in the line, and then the right to one connection. Dropping it gives up either.
pub(crate) struct Turn {
    gate: Gate,
    id: u64,
}

impl Gate {
    pub(crate) fn new(width: usize) -> Self {
        let line = Line {
            width,
            ..Line::default()
        };
        Self(Arc::new(Mutex::new(line)))
    }

    pub(crate) fn width(&self) -> usize {
        self.line().width
    }

    pub(crate) fn holders(&self) -> usize {
        self.line().holders.len()
    }

    /// It never narrows.
    pub(crate) fn widen_to(&self, width: usize) {
        let mut line = self.line();
        line.width = line.width.max(width);
    }

    /// None if the turn has not come within `patience`.
    pub(crate) async fn enter(&self, patience: Duration) -> Option<Turn> {
        let (admit, mut admitted) = oneshot::channel();
        let (gate, id) = (self.clone(), self.line().join(admit));
        let (turn, came) = (Turn { gate, id }, Instant::now());
        while timeout(LOOK, &mut admitted).await.is_err() {
            if came.elapsed() > patience {
                return None;
            }
            self.line().advance();
        }
        Some(turn)
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().expect("no holder panics")
    }
}

impl Line {
    fn join(&mut self, admit: oneshot::Sender<()>) -> u64 {
        self.last_id += 1;
        self.waiting.push_back((self.last_id, admit));
        self.advance();
        self.last_id
    }

    /// A waiter is a holder from here on. So one whose future is not being polled stops counting too.
    fn advance(&mut self) {
        let now = Instant::now();
        let counts = |it: &&Holder| now - it.answered < STUCK && now - it.admitted < LONG_TURN;
        while self.holders.len() < self.width * CEILING
            && self.holders.iter().filter(counts).count() < self.width
            && let Some((id, admit)) = self.waiting.pop_front()
        {
            self.holders.push(Holder {
                id,
                admitted: now,
                answered: now,
            });
            admit.send(()).ok();
        }
    }
}

impl Turn {
    /// Notes that the server has answered.
    pub(crate) fn answered(&self) {
        let mut line = self.gate.line();
        if let Some(holder) = line.holders.iter_mut().find(|it| it.id == self.id) {
            holder.answered = Instant::now();
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut line = self.gate.line();
        line.waiting.retain(|(id, _)| *id != self.id);
        line.holders.retain(|holder| holder.id != self.id);
        line.advance();
    }
}
