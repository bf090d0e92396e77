//! Turns settlements in any order into a position that is safe to store.

use std::collections::VecDeque;

use crate::Position;

/// The most records that may lie between the oldest unsettled one and the newest.
const WINDOW: usize = 1 << 18;

/// Follows a log's contiguous settled prefix. `T` is a place to resume from, such as an offset.
#[derive(Debug)]
pub struct Tracker<T> {
    first: u64,
    window: VecDeque<(bool, Option<T>)>,
    reached: Option<T>,
}

impl<T> Default for Tracker<T> {
    fn default() -> Self {
        Self {
            first: 0,
            window: VecDeque::new(),
            reached: None,
        }
    }
}

impl<T> Tracker<T> {
    /// Notes the next record.
    pub fn issue(&mut self) -> Position {
        self.window.push_back((false, None));
        Position(self.first + self.window.len() as u64 - 1)
    }

    /// Notes that `place` is safe once every record issued so far is settled.
    pub fn mark(&mut self, place: T) {
        match self.window.back_mut() {
            Some((_, after)) => *after = Some(place),
            None => self.reached = Some(place),
        }
    }

    pub fn settle(&mut self, position: Position) {
        let index = position.0.checked_sub(self.first);
        if let Some((settled, _)) = index.and_then(|index| self.window.get_mut(index as usize)) {
            *settled = true;
        }
        while let Some((_, after)) = self.window.pop_front_if(|(settled, _)| *settled) {
            self.first += 1;
            self.reached = after.or(self.reached.take());
        }
    }

    /// The furthest safe place, if it has moved since the last call.
    pub fn take_reached(&mut self) -> Option<T> {
        self.reached.take()
    }

    /// Whether every record is settled.
    pub fn is_empty(&self) -> bool {
        self.window.is_empty()
    }

    /// Whether the reader must wait for a settlement: one stuck record would otherwise let the
    /// window grow for as long as other keys flow.
    pub fn is_full(&self) -> bool {
        self.window.len() >= WINDOW
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_reached_only_when_all_before_it_is_settled() {
        let mut tracker = Tracker::default();
        let (a, b) = (tracker.issue(), tracker.issue());
        tracker.mark("first commit");
        let c = tracker.issue();
        tracker.mark("second commit");
        tracker.settle(c);
        tracker.settle(a);
        assert_eq!(tracker.take_reached(), None);
        tracker.settle(b);
        assert_eq!(tracker.take_reached(), Some("second commit"));
        tracker.mark("idle");
        assert_eq!(tracker.take_reached(), Some("idle"));
    }
}
