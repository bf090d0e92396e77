//! `mirror = true`: the effect that keeps a copy of captured tables.
//!
//! It runs under the policy `latest`, so it sees a row's change only if that is newer than all it
//! has applied, deletes and the table's floor included (G7), and in the transaction that records
//! this (G5). What is left to do here is to write the changes in order. It never alters the copy:
//! where the copy does not fit, the pipeline waits and says which statement to run.

mod copy;
mod foreign;
mod statements;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use commitpost::{
    inbox::Policy,
    sql::{Dialect, Error, ErrorKind, Executor},
};
use commitpost_core::{Event, Fault, Settings, change};
use copy::Copy;
use statements::Statements;

use crate::{
    Conn, Database,
    capture::{Data, Outline, split_table_name},
    inbox::{Effect, Options},
};

#[derive(Default)]
pub struct Mirror {
    /// The source table that each copy is written for.
    owners: Mutex<HashMap<String, String>>,
}

impl Mirror {
    /// Takes `mirror`, and checks the keys that go with it.
    pub fn read(options: &Options, settings: &mut Settings) -> Result<Option<Self>, Fault> {
        if settings.flag("mirror")? != Some(true) {
            return Ok(None);
        }
        if options.policy != Policy::Latest {
            return Err(Fault::fatal(r#"`mirror` needs inbox = "latest""#));
        }
        match ["handler", "function"]
            .iter()
            .find(|key| settings.peek(key).is_some())
        {
            Some(key) => Err(Fault::fatal(format!("give `mirror` or `{key}`, not both"))),
            None => Ok(Some(Self::default())),
        }
    }

    async fn copy(&self, conn: &mut Conn, event: &Event) -> Result<Copy, Error> {
        let copy = Copy::find(conn, event).await?;
        let table = event.aggregate_type.as_deref().unwrap_or_default();
        let mut owners = self.owners.lock().expect("no holder panics");
        let owner = owners
            .entry(copy.name.clone())
            .or_insert_with(|| table.to_owned());
        match owner == table {
            true => Ok(copy),
            false => Err(Error::new(
                ErrorKind::Statement,
                format!(
                    "{owner} and {table} would both be copied to {}. Create a table with the full \
                     name of each, and run `commitpost rebuild`",
                    copy.name
                ),
            )),
        }
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    let text = format!("a mirror takes only raw changes, from a source with `capture`: {cause}");
    Error::new(ErrorKind::Data, text)
}

/// The insert of a key change that lacks large values. The copy's old row cannot supply them: it
/// may be from before a gap, and two keys' events have no order between them.
fn incomplete(event: &Event, data: &Data<'_>) -> Error {
    let table = event.aggregate_type.as_deref().unwrap_or_default();
    let parts = split_table_name(table).unwrap_or_default();
    let quoted = parts.map(|part| Dialect::Postgres.quote(&part)).join(".");
    let text = format!(
        "the row's key changed, and the log does not repeat its large values in {:?}. On the \
         source, run ALTER TABLE {quoted} REPLICA IDENTITY FULL; and the same for any partition. \
         Then discard this event and run `commitpost snapshot {table}`",
        data.unchanged
    );
    Error::new(ErrorKind::Data, text)
}

#[async_trait]
impl Effect for Mirror {
    async fn apply(&self, conn: &mut Conn, events: &[Arc<Event>]) -> Result<(), Error> {
        let mut copies = HashMap::new();
        for event in events {
            if !change::is_about_row(event) {
                return Err(unreadable(format!("its type is {:?}", event.event_type)));
            }
            if !copies.contains_key(&event.aggregate_type) {
                copies.insert(&event.aggregate_type, self.copy(conn, event).await?);
            }
        }
        let mut statements = Statements::new(conn.dialect());
        for event in events {
            let data: Data<'_> = serde_json::from_slice(&event.data).map_err(unreadable)?;
            if data.op == "insert" && !data.unchanged.is_empty() {
                return Err(incomplete(event, &data));
            }
            statements.add(&copies[&event.aggregate_type], event, &data)?;
        }
        conn.call_all(statements.take()).await
    }

    async fn reshape(&self, conn: &mut Conn, event: &Event) -> Result<(), Error> {
        let outline: Outline = serde_json::from_slice(&event.data).map_err(unreadable)?;
        let names = Vec::from_iter(outline.columns.iter().map(|column| column.name.as_str()));
        self.copy(conn, event)
            .await?
            .fit(event, &names, true)
            .map(drop)
    }

    async fn empty(&self, conn: &mut Conn, event: &Event) -> Result<(), Error> {
        let delete = format!("DELETE FROM {}", self.copy(conn, event).await?.name);
        conn.execute(&delete, &[]).await.map(drop)
    }

    fn obstacle(&self, database: &Database, error: &Error) -> String {
        format!("the mirror in {database} is paused until this is put right: {error}")
    }
}
