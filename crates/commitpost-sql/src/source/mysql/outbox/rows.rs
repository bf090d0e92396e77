//! An outbox's rows as events, the same from the binlog as from a query.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use commitpost::sql::Value;
use commitpost_core::{Event, Fault, Position, Room};

use super::backlog::Backlog;
use crate::{
    db::{Database, mysql::cursor::ByteCursor},
    source::{
        mysql::binlog::{BinlogDecoder, Commit, RowsEvent, TableChange, TableMap, refine},
        outbox::{Layout, Role},
    },
};

/// The row of each record that is not settled.
pub(super) type Unsettled = Arc<Mutex<HashMap<Position, Value>>>;

pub(super) struct Rows {
    pub database: Database,
    pub layout: Layout,
    pub backlog: Option<Backlog>,
    /// If settled rows are to be changed: their ids, first by order and then by position.
    pub ids: Option<(VecDeque<Value>, Unsettled)>,
    /// The table as it was last logged, with each column's place in the layout.
    pub slots: Option<(Arc<TableMap>, Vec<Option<usize>>)>,
}

impl Rows {
    fn event(&mut self, values: Vec<Value>) -> Event {
        if let (Some((ids, _)), Some(id)) = (&mut self.ids, self.layout.index(Role::Id)) {
            ids.push_back(values[id].clone());
        }
        self.layout.event(values)
    }

    /// A column that was added since is NULL, unless an event cannot do without it.
    fn slots(&self, table: &TableMap) -> Result<Vec<Option<usize>>, Fault> {
        table.check_names()?;
        let mut slots = vec![None; table.columns.len()];
        let vital =
            [Role::EventId, Role::AggregateId, Role::Payload].map(|role| self.layout.index(role));
        for (slot, column) in self.layout.columns.iter().enumerate() {
            match table.find(&column.name) {
                Some(index) => slots[index] = Some(slot),
                None if vital.contains(&Some(slot)) => {
                    let (table, name) = (&table.name, &column.name);
                    let text =
                        format!("a row was written to {table} before it had the column {name:?}");
                    return Err(Fault::Fatal(text));
                }
                None => {}
            }
        }
        Ok(slots)
    }

    fn inserted(&mut self, change: &RowsEvent, out: &mut Vec<Event>) -> Result<(), Fault> {
        let (table, slots) = match self.slots.take() {
            Some((table, slots)) if Arc::ptr_eq(&table, &change.table) => (table, slots),
            Some(_) | None => (change.table.clone(), self.slots(&change.table)?),
        };
        // What a minimal image leaves out has its default, which in our own table is nothing.
        let is_needed = |&index: &usize| match self.layout.own {
            true => slots[index].is_some() && slots[index] == self.layout.index(Role::Version),
            false => slots[index].is_some(),
        };
        change.check_has((0..slots.len()).filter(is_needed))?;
        let mut rows = ByteCursor(&change.rows);
        while !rows.0.is_empty() {
            let mut values = vec![Value::Null; self.layout.columns.len()];
            change.read_image(&mut rows, 0, &slots, &mut values)?;
            for (column, value) in self.layout.columns.iter().zip(&mut values) {
                refine(&column.type_name, value);
            }
            out.push(self.event(values));
        }
        self.slots = Some((table, slots));
        Ok(())
    }
}

#[async_trait]
impl BinlogDecoder for Rows {
    async fn backlog(&mut self, room: Room, out: &mut Vec<Event>) -> Result<Option<String>, Fault> {
        let Some(mut backlog) = self.backlog.take() else {
            return Ok(None);
        };
        let rows = backlog.next(room).await;
        let rows = rows.map_err(|error| self.database.fault(error))?;
        if rows.is_empty() {
            return Ok(None);
        }
        out.extend(rows.into_iter().map(|values| self.event(values)));
        Ok(Some(self.backlog.insert(backlog).progress()))
    }

    async fn translate(
        &mut self,
        _: &Commit,
        item: TableChange,
        out: &mut Vec<Event>,
    ) -> Result<(), Fault> {
        match item {
            TableChange::Rows(change) => self.inserted(&change, out),
            // Rows that have been inserted are events, whatever becomes of them.
            TableChange::Truncate(_) | TableChange::Redefinition(_) => Ok(()),
        }
    }

    fn issued(&mut self, position: Position) {
        if let Some((ids, unsettled)) = &mut self.ids {
            let row = ids.pop_front().map(|id| (position, id));
            unsettled.lock().expect("no holder panics").extend(row);
        }
    }
}
