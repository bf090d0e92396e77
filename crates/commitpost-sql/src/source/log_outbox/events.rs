//! An outbox's rows as events, the same from the log as from a query.

use std::sync::Arc;

use commitpost::sql::Value;
use commitpost_core::{Event, Fault, Room};

use super::{Backlog, after_ack::AfterAck};
use crate::source::outbox::{Layout, Role};

/// An event would be wrong, and not just older, without these.
const VITAL: [Role; 3] = [Role::EventId, Role::AggregateId, Role::Payload];

/// Few enough to stay in the processor's cache.
const BATCH: usize = 1024;

pub struct RowEvents {
    pub layout: Layout,
    pub backlog: Option<Backlog>,
    pub(super) after_ack: Option<Arc<AfterAck>>,
}

impl RowEvents {
    /// `values` has one for each of the layout's columns. `transaction` is given if the log can
    /// show the row before a statement sees it.
    pub fn event(&self, values: Vec<Value>, transaction: Option<u32>) -> Event {
        if let (Some(after_ack), Some(id)) = (&self.after_ack, self.layout.index(Role::Id)) {
            after_ack.made(values[id].clone(), transaction);
        }
        self.layout.event(values)
    }

    /// Whether a logged row must have this column of the layout. Any other reads as NULL if it was
    /// added later.
    pub fn is_vital(&self, column: usize) -> bool {
        VITAL
            .iter()
            .any(|&role| self.layout.index(role) == Some(column))
    }

    /// Adds the backlog's next rows. Gives its progress, or None with the last.
    pub async fn read_backlog(
        &mut self,
        room: Room,
        out: &mut Vec<Event>,
    ) -> Result<Option<String>, Fault> {
        let Some(mut backlog) = self.backlog.take() else {
            return Ok(None);
        };
        let mut bytes = 0;
        while out.len() < room.events.min(BATCH) && bytes < room.bytes {
            let Some(row) = backlog.next().await? else {
                return Ok(None);
            };
            let make = |values| self.event(values, None);
            let event = match &backlog.large {
                Some(large) => {
                    let id = row.0[backlog.id_column].clone();
                    large.event(&self.layout, row.0, id, make)
                }
                None => make(row.0),
            };
            bytes += event.weight();
            out.push(event);
        }
        Ok(Some(self.backlog.insert(backlog).progress()))
    }
}
