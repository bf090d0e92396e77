//! `doctor` for a mirror: has the server check the statements that `run` will send to each copy.

use commitpost::{
    inbox::FLOOR,
    params,
    sql::{Error, Value},
};
use commitpost_core::{Event, Finding};

use super::{
    Mirror, SQL,
    change::{MirrorAction, MirrorChange},
    statements::WriteBatch,
    table::MirrorTable,
    table_of,
};
use crate::{
    db::{Conn, Database},
    sink::inbox::{Effect, rehearsal},
};

/// A transaction keeps a lock on each table that it has checked.
const TABLES_AT_ONCE: usize = 100;

impl Mirror {
    /// `samples` has an event of each captured table. Without any, as behind a broker, it looks at
    /// the tables that have come so far.
    pub async fn inspect(&self, database: &Database, mut samples: Vec<Event>) -> Vec<Finding> {
        if samples.is_empty() {
            match database.with(|conn| self.tables_met(conn)).await {
                Ok(met) => samples = met,
                Err(fault) => return vec![Finding::fail(fault)],
            }
        }
        let mut findings = Vec::new();
        if samples.is_empty() {
            let text =
                "no table is known yet, so no copy was checked. Run doctor again once rows come";
            findings.push(Finding::warn(text));
        }
        for some in samples.chunks(TABLES_AT_ONCE) {
            match self.rehearse(database, some).await {
                Ok(found) => findings.extend(found),
                Err(error) => findings.push(Finding::fail(self.obstacle(database, &error))),
            }
        }
        findings
    }

    async fn tables_met(&self, mut conn: Conn) -> Result<Vec<Event>, Error> {
        let mut samples = Vec::new();
        for row in conn
            .rows(SQL, "subjects", &params![&self.consumer, FLOOR])
            .await?
        {
            let mut sample = Event::default();
            sample.aggregate_type = Some(row.text(0)?.to_owned());
            samples.push(sample);
        }
        Ok(samples)
    }

    async fn rehearse(&self, database: &Database, events: &[Event]) -> Result<Vec<Finding>, Error> {
        let mut conn = database.connect().await?;
        let (mut findings, mut copies, mut all) = (Vec::new(), Vec::new(), Vec::new());
        let fail = |error| Finding::fail(self.obstacle(database, &error));
        let found = MirrorTable::copies_for(&mut conn, &Vec::from_iter(events)).await?;
        for (event, copy) in events.iter().zip(found) {
            let copy = copy.and_then(|copy| self.claim(copy, event));
            match copy.and_then(|copy| Ok((statements(&copy, event)?, copy))) {
                Ok((own, copy)) => {
                    copies.push((event, copy, own.len()));
                    all.extend(own);
                }
                Err(error) => findings.push(fail(error)),
            }
        }
        conn.begin().await?;
        let mut flaws = rehearsal::statements(&mut conn, &all).await?.into_iter();
        conn.rollback().await?;

        let tables = Vec::from_iter(copies.iter().map(|(_, copy, _)| copy));
        let interceptors = MirrorTable::interceptors(&mut conn, &tables).await?;
        for ((event, copy, count), interceptors) in copies.iter().zip(interceptors) {
            let own = Vec::from_iter(flaws.by_ref().take(*count).flatten());
            if let Some(flaw) = own.into_iter().next() {
                findings.push(fail(flaw));
                continue;
            }
            let (table, name) = (table_of(event), &copy.name);
            findings.push(Finding::ok(format!("{table} can be copied to {name}")));
            if let Some(names) = interceptors {
                findings.push(Finding::warn(format!(
                    "the mirror pauses if {names} changes or drops a write to {name}"
                )));
            }
            if (event.origin.as_ref()).is_some_and(|origin| copy.merges_keys_of(&origin.table)) {
                findings.push(Finding::warn(copy.merging()));
            }
        }
        Ok(findings)
    }
}

/// What writes and reads a row of the copy, each with its number of parameters.
fn statements(copy: &MirrorTable, event: &Event) -> Result<Vec<(String, usize)>, Error> {
    let columns = match event.origin.as_ref().map(|origin| &origin.table) {
        Some(source) => {
            let names = Vec::from_iter(source.fields.iter().map(|field| field.name.as_str()));
            copy.fit(event, &names, true)?
        }
        None => (0..copy.columns.len()).collect(),
    };
    let mut writes = WriteBatch::new(copy.dialect);
    for action in [MirrorAction::Upsert, MirrorAction::Delete] {
        writes.add(&MirrorChange {
            copy,
            event,
            subject: None,
            action,
            key: vec![Value::Null; copy.key.len()],
            values: columns.iter().map(|&at| (at, Value::Null)).collect(),
        });
    }
    let selected = Vec::from_iter(columns.iter().map(|&at| copy.selected(at))).join(", ");
    let (read, key) = copy.lookup(&selected, &[&vec![Value::Null; copy.key.len()]]);
    let writes = writes.take().into_iter();
    let writes = writes.map(|call| (call.sql.to_string(), call.params.len()));
    Ok(writes.chain([(read, key.len())]).collect())
}
