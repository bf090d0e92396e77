//! Our outbox as the record of what was committed, and of how far one pipeline has got with it.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use commitpost::{
    params,
    sql::{Dialect, Error, Executor, Row, Statements, Value},
};
use commitpost_core::{Event, Fault, Settings};
use jiff::Timestamp;

use super::{
    LargePayloads, Layout, Mapping, Role,
    postgres_proof::Proof,
    readers::{self, Registered},
};
use crate::{
    db::{Conn, Database, policies},
    schema,
    state::Selector,
};

const SQL: Statements = Statements(include_str!("archive.sql"));

/// The ids that one statement looks through, so that a rare match makes no long statement.
const WINDOW: i64 = 100_000;
const PAGE_BYTES: usize = 2 << 20;
const PAGE_ROWS: usize = 1000;

/// For the statements that must read the whole table.
const LONG: Duration = Duration::from_mins(30);

#[derive(Clone)]
pub struct Entry {
    pub row: i64,
    /// Whether it is proven that each of the pipeline's sinks took it, or that it was parked.
    pub settled: bool,
    pub event: Arc<Event>,
}

/// The aggregates of one type that pruning has cut into.
pub struct Shortfall {
    pub aggregate_type: String,
    pub lack_some: i64,
    pub lack_last: i64,
}

pub struct Archive {
    /// The `source` of its events.
    pub source: String,
    database: Database,
    layout: Layout,
    large: LargePayloads,
    pipeline: String,
    /// How many rows to ask for in the next page.
    fitting: AtomicUsize,
}

impl Archive {
    /// Whether a database source with these settings reads our outbox.
    pub fn is_read_by(settings: &Settings) -> bool {
        let table = settings.peek("table").and_then(|name| name.as_str());
        table.is_none_or(|name| Mapping::OWN.contains(&name))
            && ["capture", "message_prefix"]
                .iter()
                .all(|key| settings.peek(key).is_none())
    }

    /// A payload above `max_event_size` is left in its row.
    pub async fn open(
        database: &Database,
        pipeline: &str,
        max_event_size: u64,
    ) -> Result<Self, Fault> {
        let work = |mut conn: Conn| async move {
            let mapping = Mapping {
                max_event_size,
                ..Mapping::default()
            };
            let layout = Layout::discover(&mut conn, &mapping).await?;
            policies::check(&mut conn, &layout.table, &[policies::Command::Select]).await?;
            Ok(Self {
                large: LargePayloads::new(database, &layout, None),
                layout,
                source: schema::source(&mut conn).await?,
                database: database.clone(),
                pipeline: pipeline.to_owned(),
                fitting: AtomicUsize::new(PAGE_ROWS),
            })
        };
        database.with(work).await
    }

    pub async fn last_row(&self) -> Result<i64, Fault> {
        self.database.int(SQL, "last_row", &[]).await
    }

    /// A row after which the pipeline will read every one, provided that no relay is running it.
    /// `polls` is its mode from now on.
    pub async fn last_behind(&self, polls: bool) -> Result<i64, Fault> {
        let work = |mut conn: Conn| async move {
            let readers = readers::list(&mut conn, &self.layout).await?;
            let own = readers
                .iter()
                .find(|reader| reader.pipeline == self.pipeline);
            let statement = match own {
                // Its position in the log can be ahead of what is on record here.
                Some(own) if !own.polls => "last_row",
                None if !(polls && readers.iter().any(|reader| reader.polls)) => return Ok(0),
                Some(_) | None => "last_marked",
            };
            conn.rows(SQL, statement, &[])
                .await?
                .pop()
                .map_or(Ok(0), |row| row.int(0))
        };
        self.database.with(work).await
    }

    /// The next entries after the row `after`, up to the row `last`. It moves `after` past them, and
    /// can be empty before that reaches `last`.
    pub async fn page(
        &self,
        selector: &Selector,
        after: &mut i64,
        last: i64,
    ) -> Result<Vec<Entry>, Fault> {
        let start = *after;
        let work = |mut conn: Conn| async move {
            let end = match conn
                .row(SQL, "next_row", &params![start])
                .await?
                .opt_int(0)?
            {
                Some(next) if selector.ids.is_empty() => last.min(next.saturating_add(WINDOW)),
                Some(_) | None => last,
            };
            let (sql, values) = self.statement("page", selector, start, end);
            let sql = sql.replace("{limit}", &self.fitting.load(Relaxed).to_string());
            let entries = self.entries(&mut conn, &sql, &values, PAGE_BYTES).await?;
            let bytes: usize = entries.iter().map(|entry| entry.event.weight()).sum();
            if let Some(average) = bytes.checked_div(entries.len()) {
                // In powers of two, so that few statements are prepared.
                let fitting = (PAGE_BYTES / average.max(1)).max(1);
                self.fitting
                    .store(PAGE_ROWS.min(1 << fitting.ilog2()), Relaxed);
            }
            Ok((entries.last().map_or(end, |entry| entry.row), entries))
        };
        let (end, entries) = self.database.with(work).await?;
        *after = end;
        Ok(entries)
    }

    /// The newest first. Large events make them fewer.
    pub async fn latest(&self, selector: &Selector, limit: u32) -> Result<Vec<Entry>, Fault> {
        let work = |mut conn: Conn| async move {
            let (sql, values) = self.statement("latest", selector, 0, i64::MAX);
            let sql = sql.replace("{limit}", &limit.to_string());
            self.entries(&mut conn, &sql, &values, 8 * PAGE_BYTES).await
        };
        self.database.with(work).await
    }

    pub async fn count(&self, selector: &Selector, last: i64) -> Result<u64, Fault> {
        let work = |mut conn: Conn| async move {
            conn.deadline = LONG;
            let (sql, values) = self.statement("count", selector, 0, last);
            conn.query(&sql, &values)
                .await?
                .pop()
                .map_or(Ok(0), |row| row.int(0))
        };
        Ok(self.database.with(work).await? as u64)
    }

    /// The last version that each of these aggregates has been given. That outlasts pruning.
    pub async fn versions(
        &self,
        aggregate_type: &str,
        keys: &[&str],
    ) -> Result<HashMap<String, i64>, Fault> {
        let storable = |text: &&str| !text.contains('\0');
        let keys = self
            .database
            .dialect()
            .list(keys.iter().copied().filter(storable));
        let values = &params![Some(aggregate_type).filter(storable), keys];
        let work = |mut conn: Conn| async move {
            let pair = |row: &Row| Ok((row.text(0)?.to_owned(), row.int(1)?));
            conn.rows(SQL, "versions", values)
                .await?
                .iter()
                .map(pair)
                .collect()
        };
        self.database.with(work).await
    }

    /// One for each aggregate type that was ever written.
    pub async fn shortfalls(&self) -> Result<Vec<Shortfall>, Fault> {
        let shortfall = |row: &Row| {
            Ok(Shortfall {
                aggregate_type: row.text(0)?.to_owned(),
                lack_some: row.int(1)?,
                lack_last: row.int(2)?,
            })
        };
        let work = |mut conn: Conn| async move {
            conn.deadline = LONG;
            conn.rows(SQL, "shortfall", &[])
                .await?
                .iter()
                .map(shortfall)
                .collect()
        };
        self.database.with(work).await
    }

    fn statement(
        &self,
        name: &str,
        selector: &Selector,
        after: i64,
        last: i64,
    ) -> (String, Vec<Value>) {
        let dialect = self.database.dialect();
        // PostgreSQL would refuse the whole list for one that is no UUID.
        let possible =
            |id: &&String| dialect != Dialect::Postgres || uuid::Uuid::try_parse(id).is_ok();
        let ids =
            (!selector.ids.is_empty()).then(|| dialect.list(selector.ids.iter().filter(possible)));
        let text = |text: &Option<String>| text.as_ref().map(Value::from);
        let time = |time: Option<Timestamp>| {
            time.map(|time| time.strftime("%Y-%m-%d %H:%M:%S%.6f").to_string().into())
        };
        let conditions = [
            ("ids", ids),
            ("key", text(&selector.key)),
            ("aggregate_type", text(&selector.aggregate_type)),
            ("event_type", text(&selector.event_type)),
            ("since", time(selector.since)),
            ("until", time(selector.until)),
        ];
        let (mut chosen, mut values) = (Vec::new(), Vec::from(params![after, last]));
        for (condition, value) in conditions {
            let Some(value) = value else { continue };
            values.push(value);
            let sql = SQL
                .get(dialect, condition)
                .replace("{time}", &SQL.get(dialect, "time"));
            chosen.push(sql.replace(&dialect.param(0), &dialect.param(values.len())));
        }
        let columns = self
            .layout
            .columns
            .iter()
            .map(|column| self.layout.read(column, dialect.quote(&column.name)));
        let mut columns = Vec::from_iter(columns);
        self.large.select(&mut columns, "0");
        let sql = SQL
            .get(dialect, name)
            .replace("{chosen}", &chosen.join(" "));
        (sql.replace("{columns}", &columns.join(", ")), values)
    }

    async fn entries(
        &self,
        conn: &mut Conn,
        sql: &str,
        values: &[Value],
        max_bytes: usize,
    ) -> Result<Vec<Entry>, Error> {
        let mut readers = readers::list(conn, &self.layout).await?.into_iter();
        let reader = readers.find(|reader| reader.pipeline == self.pipeline);
        let proof = match conn.dialect() {
            Dialect::Postgres => Proof::of(conn, &self.pipeline).await?,
            Dialect::Mysql | Dialect::Sqlite => None,
        };
        let index = |role| self.layout.index(role).expect("our outbox has every role");
        let entry = |values: Row| {
            let row = values.int(index(Role::Id))?;
            let settled = match &reader {
                Some(Registered { polls: true, .. }) => {
                    values.0[index(Role::Marker)] != Value::Null
                }
                Some(Registered { settled_id, .. }) => row <= *settled_id,
                None => false,
            };
            let event = self
                .large
                .event(&self.layout, values.0, row.into(), |values| {
                    self.layout.event(values)
                });
            let event = Arc::new(event);
            let polls = reader.as_ref().is_some_and(|reader| reader.polls);
            let is_covered = proof.as_ref().is_none_or(|proof| event.time <= proof.until);
            let settled = settled && (polls || is_covered);
            Ok(Entry {
                row,
                settled,
                event,
            })
        };
        let rows = conn.query_bounded(sql, values, max_bytes).await?;
        rows.into_iter().map(entry).collect()
    }
}
