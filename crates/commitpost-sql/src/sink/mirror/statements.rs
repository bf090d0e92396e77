//! Turns changes into statements, in order. Neighbours that are alike share one.

use std::collections::HashSet;

use commitpost::sql::{Dialect, Value};

use super::{
    change::{MirrorAction, MirrorChange},
    table::{MOST_PARAMS, MOST_ROWS, MirrorTable},
    value::ValueKind,
};
use crate::db::Call;

pub(super) struct WriteBatch<'a> {
    dialect: Dialect,
    calls: Vec<Call>,
    run: Option<StatementRun<'a>>,
}

/// Upserts of the same columns, or deletes.
struct StatementRun<'a> {
    copy: &'a MirrorTable,
    /// None for deletes.
    columns: Option<Vec<usize>>,
    subjects: HashSet<Option<&'a str>>,
    params: Vec<Value>,
}

impl<'a> WriteBatch<'a> {
    pub fn new(dialect: Dialect) -> Self {
        let (calls, run) = (Vec::new(), None);
        Self {
            dialect,
            calls,
            run,
        }
    }

    pub fn add(&mut self, change: &MirrorChange<'a>) {
        let (copy, subject) = (change.copy, change.subject);
        let is_written = |(at, _): &(usize, Value)| {
            let column = &copy.columns[*at];
            !column.is_computed && (change.action == MirrorAction::Upsert || !column.is_fixed)
        };
        let written = change.values.iter().filter(|cell| is_written(cell));
        let (columns, mut values): (Vec<_>, Vec<_>) = written.cloned().unzip();
        match change.action {
            MirrorAction::Delete => self.join(copy, None, subject, change.key.clone()),
            MirrorAction::Upsert => self.join(copy, Some(columns), subject, values),
            MirrorAction::Update if columns.is_empty() => {}
            MirrorAction::Update => {
                values.extend_from_slice(&change.key);
                let assignments = self.assignments(copy, &columns);
                let condition = self.by_key(copy, columns.len());
                let update = format!("UPDATE {} SET {assignments} WHERE {condition}", copy.name);
                self.push(update, values);
            }
        }
    }

    pub fn take(&mut self) -> Vec<Call> {
        self.end_run();
        std::mem::take(&mut self.calls)
    }

    fn push(&mut self, statement: String, params: Vec<Value>) {
        self.end_run();
        self.calls.push(Call::execute(statement, params));
    }

    /// One upsert cannot change a row twice.
    fn join(
        &mut self,
        copy: &'a MirrorTable,
        columns: Option<Vec<usize>>,
        subject: Option<&'a str>,
        values: Vec<Value>,
    ) {
        let takes = |run: &StatementRun<'_>| {
            std::ptr::eq(run.copy, copy)
                && run.columns == columns
                && !run.subjects.contains(&subject)
                && run.subjects.len() < MOST_ROWS
                && run.params.len() + values.len() <= MOST_PARAMS
        };
        if !self.run.as_ref().is_some_and(takes) {
            self.end_run();
        }
        let run = self.run.get_or_insert_with(|| StatementRun {
            copy,
            columns,
            subjects: HashSet::new(),
            params: Vec::new(),
        });
        run.subjects.insert(subject);
        run.params.extend(values);
    }

    fn end_run(&mut self) {
        let Some(StatementRun {
            copy,
            columns,
            subjects,
            params,
        }) = self.run.take()
        else {
            return;
        };
        let statement = match columns {
            Some(columns) => self.upsert(copy, &columns, subjects.len()),
            None => {
                let row = |row| self.by_key(copy, row * copy.key.len());
                let rows = Vec::from_iter((0..subjects.len()).map(row));
                format!("DELETE FROM {} WHERE {}", copy.name, rows.join(" OR "))
            }
        };
        self.push(statement, params);
    }

    fn upsert(&self, copy: &MirrorTable, columns: &[usize], rows: usize) -> String {
        let name = |&at: &usize| self.dialect.quote(&copy.columns[at].name);
        let names = |columns: &[usize]| Vec::from_iter(columns.iter().map(name)).join(", ");
        let tuple = |row: usize| {
            let numbered = columns.iter().zip(row * columns.len() + 1..);
            let params = numbered.map(|(&at, number)| copy.assigned(at, number));
            format!("({})", Vec::from_iter(params).join(", "))
        };
        let (table, values) = (&copy.name, Vec::from_iter((0..rows).map(tuple)).join(", "));
        let open = columns
            .iter()
            .filter(|&at| !copy.key.contains(at) && !copy.columns[*at].is_fixed);
        if self.dialect == Dialect::Mysql {
            // Any unique index can conflict. The NULL makes that an error if the row is another's.
            let guard = |at| format!("{0} = IF({0} <=> VALUES({0}), VALUES({0}), NULL)", name(at));
            let rest = open.map(|at| format!("{0} = VALUES({0})", name(at)));
            let key = copy.key.iter().filter(|&at| columns.contains(at));
            let assignments = Vec::from_iter(key.map(guard).chain(rest)).join(", ");
            let columns = names(columns);
            return format!(
                "INSERT INTO {table} ({columns}) VALUES {values} ON DUPLICATE KEY UPDATE {assignments}"
            );
        }
        let open = open.chain(
            copy.key
                .iter()
                .filter(|&&at| copy.columns[at].is_loose && columns.contains(&at)),
        );
        let assignments = Vec::from_iter(open.map(|at| format!("{0} = excluded.{0}", name(at))));
        let action = match assignments.join(", ") {
            none if none.is_empty() => "NOTHING".to_owned(),
            some => format!("UPDATE SET {some}"),
        };
        let overriding = if self.dialect == Dialect::Postgres {
            "OVERRIDING SYSTEM VALUE"
        } else {
            ""
        };
        let (columns, key) = (names(columns), names(&copy.key));
        format!(
            "INSERT INTO {table} ({columns}) {overriding} VALUES {values} ON CONFLICT ({key}) DO {action}"
        )
    }

    /// `a = $1, b = $2` and so on.
    fn assignments(&self, copy: &MirrorTable, columns: &[usize]) -> String {
        let assignment = |(&at, number): (&usize, usize)| {
            let name = self.dialect.quote(&copy.columns[at].name);
            format!("{name} = {}", copy.assigned(at, number))
        };
        Vec::from_iter(columns.iter().zip(1..).map(assignment)).join(", ")
    }

    /// Finds the row whose key is spelled as the parameters after `skipped`. To the inbox, another
    /// spelling is another row, whose late delete must not remove this one.
    fn by_key(&self, copy: &MirrorTable, skipped: usize) -> String {
        let equality = |(&at, number): (&usize, usize)| {
            let column = &copy.columns[at];
            let (name, value) = (self.dialect.quote(&column.name), copy.compared(at, number));
            let utf8 = |text| format!("CONVERT({text} USING utf8mb4)");
            let exact = match self.dialect {
                _ if !column.is_loose => return format!("{name} = {value}"),
                Dialect::Postgres => format!("{name}::text COLLATE \"C\" = {value}::text"),
                Dialect::Sqlite => format!("{name} COLLATE BINARY = {value}"),
                // Such a column does not keep the spaces at a value's end.
                Dialect::Mysql if column.kind == ValueKind::Padded => {
                    format!("{} COLLATE utf8mb4_bin = {}", utf8(&name), utf8(&value))
                }
                Dialect::Mysql => {
                    format!("CAST({} AS BINARY) = CAST({value} AS BINARY)", utf8(&name))
                }
            };
            format!("{name} = {value} AND {exact}")
        };
        Vec::from_iter(copy.key.iter().zip(skipped + 1..).map(equality)).join(" AND ")
    }
}
