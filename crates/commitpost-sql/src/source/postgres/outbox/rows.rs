//! Turns the inserts into an outbox table into events.
//!
//! An event is made from the log's record alone. The row may not be visible yet, or may have been
//! deleted by the transaction that inserted it.

use async_trait::async_trait;
use commitpost::{
    params,
    sql::{Error, Value},
};
use commitpost_core::{Event, Fault, Room};

use super::{
    SQL,
    backlog::Backlog,
    text::{TextForm, unhex},
};
use crate::{
    db::{
        Conn, Database,
        postgres::replication::pgoutput::{Datum, Message, Relation},
    },
    source::{
        outbox::{Layout, Mapping, Role, TableColumn},
        postgres::log::{WalChange, WalDecoder},
    },
};

/// An event would be wrong, and not just older, without these.
const VITAL: [Role; 3] = [Role::EventId, Role::AggregateId, Role::Payload];

pub(super) struct Rows {
    database: Database,
    mapping: Mapping,
    layout: Layout,
    forms: Vec<TextForm>,
    table_id: u32,
    /// For each of the layout's columns, its place in a logged row. None until it is described.
    places: Option<Vec<Option<usize>>>,
    pub backlog: Option<Backlog>,
    /// If rows are to be marked or deleted: one for each event yielded, until they are taken.
    pub written: Option<Vec<Written>>,
}

/// The row behind an event.
pub(super) struct Written {
    pub id: Value,
    pub xid: Option<u32>,
}

impl Rows {
    pub async fn new(conn: &mut Conn, database: Database, mapping: Mapping) -> Result<Self, Error> {
        let layout = Layout::discover(conn, &mapping).await?;
        let row = conn.row(SQL, "table_id", &params![&layout.table]).await?;
        Ok(Self {
            database,
            mapping,
            forms: layout.columns.iter().map(TextForm::of).collect(),
            layout,
            table_id: row.int(0)? as u32,
            places: None,
            backlog: None,
            written: None,
        })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// `row` has a datum for each of the layout's columns.
    fn event(&mut self, row: &[Datum<'_>], xid: Option<u32>) -> Event {
        let value = |(datum, form): (&Datum<'_>, &TextForm)| match *datum {
            Datum::Null | Datum::Unchanged => Value::Null,
            Datum::Text(text) => form.value(text),
            Datum::Garbled(bytes) => bytes.into(),
        };
        let values = Vec::from_iter(row.iter().zip(&self.forms).map(value));
        if let (Some(written), Some(id)) = (&mut self.written, self.layout.index(Role::Id)) {
            let id = values[id].clone();
            written.push(Written { id, xid });
        }
        let mut event = self.layout.event(values);
        for (datum, TableColumn { name, .. }) in row.iter().zip(&self.layout.columns) {
            if let Datum::Garbled(_) = datum
                && self.layout.unread().all(|unread| unread.name != *name)
            {
                event.defect = Some(format!(
                    "the column {name} has text that is not UTF-8. Discard the event, and write it again"
                ));
            }
        }
        event
    }

    /// The table as it was when these rows were logged need not be as it is now. A column that
    /// has been added since reads as null, and one that has been renamed is known by its place.
    /// A generated one would always read as null, so no role may rest on it.
    fn places(
        &self,
        relation: &Relation,
        generated: &[String],
    ) -> Result<Vec<Option<usize>>, Fault> {
        let (logged, current) = (&relation.columns, &self.layout.columns);
        let is_gone = |name: &str| !current.iter().any(|column| column.name == name);
        let place = |(index, column): (usize, &TableColumn)| {
            let same = logged.iter().position(|old| old.name == column.name);
            let alike = !self.layout.own && logged.len() == current.len();
            same.or_else(|| (alike && is_gone(&logged[index].name)).then_some(index))
        };
        let places: Vec<_> = current.iter().enumerate().map(place).collect();
        let vital = VITAL.iter().filter_map(|&role| self.layout.index(role));
        let computed = (0..current.len()).filter(|&index| {
            generated.contains(&current[index].name) && self.layout.makes_event(index)
        });
        match vital.chain(computed).find(|&index| places[index].is_none()) {
            None => Ok(places),
            Some(index) => Err(Fault::Fatal(format!(
                "the log has rows of {} without the column {:?}: it is generated, newer than \
                 they are, or left out of the publication. Map another with `columns`",
                self.layout.table, current[index].name
            ))),
        }
    }
}

#[async_trait]
impl WalDecoder for Rows {
    async fn backlog(&mut self, room: Room, out: &mut Vec<Event>) -> Result<Option<String>, Fault> {
        let Some(mut backlog) = self.backlog.take() else {
            return Ok(None);
        };
        let mut bytes = 0;
        while out.len() < room.events && bytes < room.bytes {
            let Some(row) = backlog.next().await? else {
                return Ok(None);
            };
            let texts = (0..self.forms.len()).map(|index| row.try_get(index));
            let texts = texts.collect::<Result<Vec<_>, _>>().map_err(Fault::fatal)?;
            let event = if backlog.in_hex {
                let values = Vec::from_iter(texts.into_iter().map(|text| unhex(text?)));
                let values = values
                    .iter()
                    .map(|value| value.as_deref().map_or(Datum::Null, Datum::from));
                self.event(&Vec::from_iter(values), None)
            } else {
                let values = texts
                    .into_iter()
                    .map(|text| text.map_or(Datum::Null, Datum::Text));
                self.event(&Vec::from_iter(values), None)
            };
            bytes += event.weight();
            out.push(event);
        }
        Ok(Some(self.backlog.insert(backlog).progress()))
    }

    async fn describe(&mut self, relation: Relation) -> Result<(), Fault> {
        if relation.id != self.table_id {
            return Ok(());
        }
        let mut generated = Vec::new();
        if !self.layout.own {
            let (mapping, table) = (&self.mapping, &params![self.table_id]);
            let work = |mut conn: Conn| async move {
                let mut names = Vec::new();
                for row in conn.rows(SQL, "generated", table).await? {
                    names.push(row.text(0)?.to_owned());
                }
                Ok((Layout::discover(&mut conn, mapping).await?, names))
            };
            (self.layout, generated) = self.database.with(work).await?;
            self.forms = self.layout.columns.iter().map(TextForm::of).collect();
        }
        self.places = Some(self.places(&relation, &generated)?);
        Ok(())
    }

    fn translate(&mut self, change: WalChange<'_>, out: &mut Vec<Event>) -> Result<(), Fault> {
        let row = match change.message {
            Message::Insert { relation, new } if relation == self.table_id => new,
            // An adopted publication may have other tables, and the marks and deletes of this one.
            Message::Insert { .. }
            | Message::Update { .. }
            | Message::Delete { .. }
            | Message::Truncate { .. }
            | Message::Emitted { .. }
            | Message::Type { .. }
            | Message::Begin(_)
            | Message::Commit { .. }
            | Message::Origin { .. }
            | Message::Relation(_) => return Ok(()),
        };
        let misfit = || {
            let table = &self.layout.table;
            Fault::Fatal(format!("the server's Insert message does not fit {table}"))
        };
        let mut values = Vec::with_capacity(self.forms.len());
        for place in self.places.as_ref().ok_or_else(misfit)? {
            values.push(match place.map(|place| row.get(place)) {
                None => Datum::Null,
                Some(Some(Datum::Unchanged) | None) => return Err(misfit()),
                Some(Some(&datum)) => datum,
            });
        }
        out.push(self.event(&values, change.transaction.map(|open| open.xid)));
        Ok(())
    }
}
