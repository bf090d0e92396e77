//! `doctor` for a mirror: has the server check the statements that `run` will send to each copy.

use commitpost::{
    inbox::FLOOR,
    params,
    sql::{Error, Executor, Value},
};
use commitpost_core::{Event, Finding};

use super::{
    Mirror, SQL,
    change::{MirrorAction, MirrorChange},
    statements::WriteBatch,
    table_of,
};
use crate::{
    db::{Conn, Database},
    sink::inbox::{Effect, rehearsal},
};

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
        for sample in &samples {
            match self.rehearse(database, sample).await {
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

    async fn rehearse(&self, database: &Database, event: &Event) -> Result<Vec<Finding>, Error> {
        let mut conn = database.connect().await?;
        let copy = &self.copy(&mut conn, event).await?;
        let source = event.origin.as_ref().map(|origin| &origin.table);
        let columns = match source {
            Some(source) => {
                let names = Vec::from_iter(source.fields.iter().map(|field| field.name.as_str()));
                copy.fit(event, &names, true)?
            }
            None => (0..copy.columns.len()).collect(),
        };
        let mut statements = WriteBatch::new(conn.dialect());
        for action in [MirrorAction::Upsert, MirrorAction::Delete] {
            statements.add(&MirrorChange {
                copy,
                event,
                subject: None,
                action,
                key: vec![Value::Null; copy.key.len()],
                values: columns.iter().map(|&at| (at, Value::Null)).collect(),
            });
        }
        let calls = statements.take();
        let selected = Vec::from_iter(columns.iter().map(|&at| copy.selected(at))).join(", ");
        let (read, key) = copy.lookup(&selected, &[&vec![Value::Null; copy.key.len()]]);
        conn.begin().await?;
        for (index, params) in &calls.calls {
            rehearsal::statement(&mut conn, &calls.statements[*index], params.len()).await?;
        }
        rehearsal::statement(&mut conn, &read, key.len()).await?;
        conn.rollback().await?;

        let (table, name) = (table_of(event), &copy.name);
        let mut findings = vec![Finding::ok(format!("{table} can be copied to {name}"))];
        if let Some(names) = copy.interceptors(&mut conn).await? {
            findings.push(Finding::warn(format!(
                "the mirror pauses if {names} changes or drops a write to {name}"
            )));
        }
        if source.is_some_and(|source| copy.merges_keys_of(source)) {
            findings.push(Finding::warn(copy.merging()));
        }
        Ok(findings)
    }
}
