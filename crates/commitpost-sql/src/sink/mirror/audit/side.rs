//! Reads the source or the copy, one short query at a time.

use commitpost::sql::{Dialect, Error, ErrorKind, Executor, Row, Statements, Value};
use commitpost_core::Fault;

use crate::{
    db::Database,
    sink::mirror::{
        table::{MOST_ROWS, MirrorTable, pin_settings, restore_settings},
        value::ValueKind,
    },
};

pub(super) const SQL: Statements = Statements(include_str!("audit.sql"));

/// Of one query's result.
const PAGE_ROWS: usize = 2000;
const PAGE_BYTES: usize = 4 << 20;

/// The source's rows under one digest.
const RANGE_ROWS: usize = 5000;

pub(super) struct Side<'a> {
    pub database: &'a Database,
    pub table: MirrorTable,
    /// The table's column for each captured field.
    pub columns: Vec<usize>,
    pub is_source: bool,
}

/// The keys after one and up to another, in the table's own order.
#[derive(Clone, Default)]
pub(super) struct KeyRange {
    pub after: Option<Vec<Value>>,
    pub last: Option<Vec<Value>>,
}

/// What a row is read with. It starts with its key either way.
#[derive(Clone, Copy)]
pub(super) enum Width {
    Key,
    Whole,
}

/// A page's range goes on after its last row. It is None once the rows have ended.
pub(super) struct Pages {
    pub range: Option<KeyRange>,
    limit: usize,
}

impl Pages {
    /// The first page is small, since its rows may be large.
    pub fn of(range: &KeyRange) -> Self {
        let (range, limit) = (Some(range.clone()), 16);
        Self { range, limit }
    }
}

impl Side<'_> {
    pub async fn page(&self, pages: &mut Pages, width: Width) -> Result<Vec<Row>, Fault> {
        let Some(mut range) = pages.range.take() else {
            return Ok(Vec::new());
        };
        let (selected, cursor) = (self.selected(width), self.cursor());
        let (from, params) = self.ordered(&range);
        let query = format!("SELECT {selected}, {cursor} {from} LIMIT {}", pages.limit);
        let rows = self.query(&query, &params).await;
        let rows = rows.map_err(|error| self.fault(error))?;
        let bytes: usize = rows.iter().map(Row::size).sum();
        if let Some(Row(last)) = rows.last()
            && (rows.len() == pages.limit || bytes >= PAGE_BYTES)
        {
            let after = last[last.len() - self.table.key.len()..].to_vec();
            if after.contains(&Value::Null) || range.after.as_ref() == Some(&after) {
                let text = "its rows cannot be read in the order of their key";
                return Err(self.fault(Error::new(ErrorKind::Statement, text)));
            }
            range.after = Some(after);
            pages.range = Some(range);
            // In powers of two, so that few statements are prepared.
            let fitting = (PAGE_BYTES / bytes.div_ceil(rows.len()).max(1)).clamp(1, PAGE_ROWS);
            pages.limit = 1 << fitting.ilog2();
        }
        Ok(rows)
    }

    /// Hands on the rows that have these keys. A key that the table's types cannot hold has none.
    pub async fn lookup(
        &self,
        keys: &[&[Value]],
        width: Width,
        mut take: impl FnMut(&Row) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let (selected, mut parts) = (self.selected(width), Vec::from_iter(keys.chunks(MOST_ROWS)));
        while let Some(keys) = parts.pop() {
            let (query, params) = self.table.lookup(&selected, keys);
            let is_cut = |rows: &[Row]| rows.iter().map(Row::size).sum::<usize>() >= PAGE_BYTES;
            match self.query(&query, &params).await {
                Ok(rows) if keys.len() == 1 || !is_cut(&rows) => {
                    rows.iter().try_for_each(&mut take)?
                }
                Err(error) if !blames_value(&error) => return Err(self.fault(error)),
                Err(_) if keys.len() == 1 => {}
                Ok(_) | Err(_) => parts.extend(keys.chunks(keys.len().div_ceil(2))),
            }
        }
        Ok(())
    }

    /// The next range, which has no end if few rows are left.
    pub async fn range_after(&self, after: Option<Vec<Value>>) -> Result<KeyRange, Fault> {
        let mut range = KeyRange { after, last: None };
        let ((from, params), cursor) = (self.ordered(&range), self.cursor());
        let query = format!("SELECT {cursor} {from} LIMIT 1 OFFSET {}", RANGE_ROWS - 1);
        let rows = self.query(&query, &params).await;
        range.last = rows
            .map_err(|error| self.fault(error))?
            .pop()
            .map(|row| row.0);
        Ok(range)
    }

    /// The number of a range's rows and a hash of their text, if the server can give one. Equal
    /// digests mean equal rows. Unequal ones mean nothing, as two servers may print a value differently.
    pub async fn digest(&self, range: &KeyRange) -> Result<Option<(u64, String)>, Fault> {
        let dialect = self.table.dialect;
        let cells = Vec::from_iter(self.columns.iter().map(|&at| self.cell(at)));
        let line = match dialect {
            Dialect::Mysql => format!("concat({})", cells.join(", ")),
            Dialect::Postgres => cells.join(" || "),
            Dialect::Sqlite => return Ok(None),
        };
        let ((from, params), most) = (self.ordered(range), 2 * RANGE_ROWS as i64);
        let digest = SQL.get(dialect, "digest");
        let query = format!("SELECT {digest} FROM (SELECT {line} AS line {from} LIMIT {most}) r");
        let read = async {
            let Some(row) = self.query(&query, &params).await?.pop() else {
                return Ok(None);
            };
            let (count, hash) = (row.int(0)?, row.text(2)?.to_owned());
            Ok::<_, Error>((count < most && count == row.int(1)?).then_some((count as u64, hash)))
        };
        match read.await {
            Err(error) if error.kind == ErrorKind::Denied => Err(self.fault(error)),
            // Reading the rows themselves shows what is wrong, if anything is.
            result => Ok(result.ok().flatten()),
        }
    }

    /// A value as text that shows where it ends.
    fn cell(&self, at: usize) -> String {
        let column = self.table.column(at);
        if self.table.dialect == Dialect::Postgres {
            let text = format!("format('%s', {column})");
            return format!(
                "CASE WHEN num_nulls({column}) = 0 THEN length({text}) || ':' || {text} ELSE '-' END"
            );
        }
        let exact = match self.table.columns[at].kind {
            ValueKind::Bytes => format!("concat(char(92), 'x', lower(hex({column})))"),
            ValueKind::Bits => format!("{column} + 0"),
            // Their own text may have fewer digits than they do.
            ValueKind::Single | ValueKind::Double => format!("CAST({column} AS DOUBLE)"),
            _ => column.clone(),
        };
        let text = format!("CONVERT({exact} USING utf8mb4)");
        format!("IF({column} <=> NULL, '-', concat(char_length({text}), ':', {text}))")
    }

    fn selected(&self, width: Width) -> String {
        let rest = match width {
            Width::Key => &[][..],
            Width::Whole => &self.columns,
        };
        let all = self.table.key.iter().chain(rest);
        Vec::from_iter(all.map(|&at| self.table.selected(at))).join(", ")
    }

    /// The key's values in the form that keeps their order.
    fn cursor(&self) -> String {
        let part = |&at: &usize| match self.sorts_by_number(at) {
            true => format!("CAST({} AS UNSIGNED)", self.table.column(at)),
            false => self.table.selected(at),
        };
        Vec::from_iter(self.table.key.iter().map(part)).join(", ")
    }

    /// An `ENUM` or a `SET` does even in the character set `binary`, where its values are bytes.
    fn sorts_by_number(&self, at: usize) -> bool {
        let column = &self.table.columns[at];
        let has_labels =
            column.declared.starts_with("enum(") || column.declared.starts_with("set(");
        column.kind == ValueKind::Bits || (self.table.dialect == Dialect::Mysql && has_labels)
    }

    /// A query's clauses from `FROM` to `ORDER BY`, and their parameters.
    fn ordered(&self, range: &KeyRange) -> (String, Vec<Value>) {
        let table = &self.table;
        let key = Vec::from_iter(table.key.iter().map(|&at| table.column(at)));
        let (mut conditions, mut params) = (vec!["true".to_owned()], Vec::new());
        for (bound, strict, last) in [(&range.after, ">", ">"), (&range.last, "<", "<=")] {
            let Some(bound) = bound else { continue };
            let numbered = table.key.iter().zip(params.len() + 1..);
            let values = Vec::from_iter(numbered.map(|(&at, number)| table.compared(at, number)));
            params.extend_from_slice(bound);
            if table.dialect != Dialect::Mysql {
                conditions.push(format!(
                    "({}) {last} ({})",
                    key.join(", "),
                    values.join(", ")
                ));
                continue;
            }
            // MySQL uses no index to compare whole rows.
            let (mut equal, mut ways) = (String::new(), Vec::new());
            for (index, (column, value)) in key.iter().zip(&values).enumerate() {
                let operator = if index + 1 == key.len() { last } else { strict };
                ways.push(format!("{equal}{column} {operator} {value}"));
                equal += &format!("{column} = {value} AND ");
            }
            conditions.push(format!("({})", ways.join(" OR ")));
        }
        let (name, conditions, key) = (&table.name, conditions.join(" AND "), key.join(", "));
        (
            format!("FROM {name} t WHERE {conditions} ORDER BY {key}"),
            params,
        )
    }

    async fn query(&self, query: &str, params: &[Value]) -> Result<Vec<Row>, Error> {
        let mut conn = self.database.connect().await?;
        let is_postgres = conn.dialect() == Dialect::Postgres;
        if is_postgres {
            conn.begin_reading().await?;
            conn.script(&SQL.get(Dialect::Postgres, "reading")).await?;
            if self.is_source {
                conn.script(&SQL.get(Dialect::Postgres, "source")).await?;
            }
        }
        pin_settings(&mut conn).await?;
        let rows = conn.query_bounded(query, params, PAGE_BYTES).await;
        match &rows {
            Err(error) if error.kind == ErrorKind::Unavailable => {}
            _ if is_postgres => conn.rollback().await?,
            _ => restore_settings(&mut conn).await?,
        }
        rows
    }

    pub fn fault(&self, error: Error) -> Fault {
        Fault::fatal(format!("{}: {}: {error}", self.database, self.table.name))
    }
}

/// MySQL calls text that a column's character set lacks a wrong mix of collations.
fn blames_value(error: &Error) -> bool {
    error.kind == ErrorKind::Data || matches!(error.code.as_deref(), Some("1267" | "1270" | "1271"))
}
