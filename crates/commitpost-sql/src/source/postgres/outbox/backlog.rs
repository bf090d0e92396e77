//! The rows that were committed before the slot was made. They are delivered before the stream.
//!
//! Our outbox is read by id, up to the highest that existed once the slot did. The scan starts only
//! when no row up to that id can still appear: a transaction that committed between two pages would
//! show its later rows without its earlier ones (G3). The highest id is stored with the progress, so
//! that this holds across restarts too.
//!
//! If ids have been used again they give no order, and the rows that are due go by version.
//!
//! A user's table has no such id. It is read in one snapshot, the slot's own if that is still to be
//! had, and from its start again if that is interrupted. The server keeps the result in a cursor,
//! so that no transaction stays open while a sink is down.

use std::{pin::Pin, sync::Arc, time::Duration};

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind},
};
use commitpost_core::Fault;
use futures_util::TryStreamExt;
use tokio_postgres::{SimpleQueryMessage, SimpleQueryRow, SimpleQueryStream};

use super::{SQL, charset::ServerEncoding, fence::outlast_writers, text::unhex};
use crate::{
    db::{
        Conn,
        postgres::{
            Session,
            replication::{PATIENCE, PINNED_SETTINGS, within},
        },
    },
    source::{
        outbox::{
            Layout, Role, TableColumn, marker,
            postgres_proof::{self as proof, Proof},
            readers::Registered,
        },
        postgres::log::Slot,
    },
};

const PAGE: usize = 1000;
const PAGE_DEADLINE: Duration = Duration::from_secs(300);
const SORT_DEADLINE: Duration = Duration::from_hours(1);

pub(super) struct Backlog {
    slot: Arc<Slot>,
    session: Session,
    plan: Plan,
    prepared: bool,
    /// Whether values come as hex digits, since the driver takes no text but UTF-8.
    pub in_hex: bool,
    /// The page that is being read, and how many rows it has given.
    page: Option<(Pin<Box<SimpleQueryStream>>, usize)>,
}

enum Plan {
    ById {
        /// Up to and including `WHERE` and any first condition.
        select: String,
        id: &'static str,
        id_column: usize,
        after: i64,
        last: Option<i64>,
    },
    Cursor {
        select: String,
        in_snapshot: bool,
    },
}

impl Backlog {
    /// `registered` is given for our own outbox.
    pub async fn new(
        slot: Arc<Slot>,
        layout: &Layout,
        registered: Option<&Registered>,
        progress: &str,
        snapshot: Option<&str>,
    ) -> Result<Self, Fault> {
        let ask = |mut conn: Conn| async move { ServerEncoding::holds_any_bytes(&mut conn).await };
        let in_hex = slot.database.with(ask).await?;
        let value = |column: &TableColumn| match (Dialect::Postgres.quote(&column.name), in_hex) {
            (name, false) => name,
            (name, true) => format!(
                "CASE num_nulls({name}) WHEN 0 THEN encode(convert_to(concat({name}), 'SQL_ASCII'), 'hex') END"
            ),
        };
        let names = Vec::from_iter(layout.columns.iter().map(value));
        let select = format!("SELECT {} FROM {} WHERE", names.join(", "), layout.table);
        let plan = match (registered, layout.index(Role::Id)) {
            (Some(registered), Some(id_column)) => {
                let resumed = progress.split_once("..");
                let resumed = resumed.and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)));
                // Marks count only if they are this pipeline's own.
                let (select, id, settled) = match registered.polls {
                    true => (format!("{select} delivered_at IS NULL AND"), "(id + 0)", 0),
                    false => (select, "id", registered.settled_id),
                };
                Plan::ById {
                    select,
                    id,
                    id_column,
                    after: resumed.map_or(settled, |(after, _)| after),
                    last: resumed.map(|(_, last)| last),
                }
            }
            (None, _) | (_, None) => {
                let work = |mut conn: Conn| async move {
                    let (pending, _) = marker(Dialect::Postgres, layout, true)?;
                    let row = conn.row(SQL, "table_id", &params![&layout.table]).await?;
                    let order = order(layout, row.int(1)? != 0);
                    Ok(format!("{select} {pending} ORDER BY {order}"))
                };
                Plan::Cursor {
                    select: slot.database.with(work).await?,
                    in_snapshot: snapshot.is_some(),
                }
            }
        };
        let connect = within(PATIENCE, async {
            let session = slot.target().connect().await?;
            let lasting = format!("{PINNED_SETTINGS}; SET idle_session_timeout = 0");
            session.client.batch_execute(&lasting).await?;
            if let Some(snapshot) = snapshot {
                let import = format!(
                    "BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{}'",
                    snapshot.replace('\'', "''")
                );
                session.client.batch_execute(&import).await?;
            }
            Ok(session)
        });
        Ok(Self {
            session: connect.await.map_err(|error| slot.database.fault(error))?,
            slot,
            plan,
            prepared: false,
            in_hex,
            page: None,
        })
    }

    /// Where a later term would go on, were every row so far settled.
    pub fn progress(&self) -> String {
        match self.plan {
            Plan::ById {
                after,
                last: Some(last),
                ..
            } => format!("{after}..{last}"),
            Plan::ById { last: None, .. } | Plan::Cursor { .. } => String::new(),
        }
    }

    /// The next row, with the layout's columns.
    pub async fn next(&mut self) -> Result<Option<SimpleQueryRow>, Fault> {
        if !std::mem::replace(&mut self.prepared, true) {
            self.prepare().await?;
        }
        let row = within(PAGE_DEADLINE, self.fetch()).await;
        row.map_err(|error| self.slot.database.fault(error))
    }

    async fn prepare(&mut self) -> Result<(), Fault> {
        let (slot, database) = (&self.slot, &self.slot.database);
        // A commit from before the slot can still be invisible, while it waits for a standby.
        if let Plan::ById { last: None, .. }
        | Plan::Cursor {
            in_snapshot: false, ..
        } = self.plan
        {
            slot.behind_transactions(outlast_writers(database)).await?;
        }
        if let Plan::ById {
            select,
            after: settled @ 1..,
            last: None,
            ..
        } = &self.plan
            && let Some(due) = due_if_reused(slot, *settled).await?
        {
            self.plan = Plan::Cursor {
                select: format!("{select} {due} ORDER BY aggregate_version, outbox.id"),
                in_snapshot: false,
            };
        }
        match &mut self.plan {
            Plan::ById { last: Some(_), .. } => Ok(()),
            Plan::ById { last, .. } => {
                let work =
                    |mut conn: Conn| async move { conn.row(SQL, "last_id", &[]).await?.int(0) };
                *last = Some(database.with(work).await?);
                slot.behind_transactions(outlast_writers(database)).await
            }
            Plan::Cursor {
                select,
                in_snapshot,
            } => {
                let begin = if *in_snapshot { "" } else { "BEGIN;" };
                let declare = format!(
                    "{begin} DECLARE backlog NO SCROLL CURSOR WITH HOLD FOR {select}; COMMIT"
                );
                let run = async { Ok(self.session.client.batch_execute(&declare).await?) };
                (within(SORT_DEADLINE, run).await).map_err(|error| database.fault(error))
            }
        }
    }

    async fn fetch(&mut self) -> Result<Option<SimpleQueryRow>, Error> {
        loop {
            let (page, count) = match &mut self.page {
                Some(page) => page,
                None => {
                    let query = self.plan.page();
                    let page = self.session.client.simple_query_raw(&query).await?;
                    self.page.insert((Box::pin(page), 0))
                }
            };
            match page.try_next().await? {
                Some(SimpleQueryMessage::Row(row)) => {
                    *count += 1;
                    if let Plan::ById {
                        id_column, after, ..
                    } = &mut self.plan
                    {
                        let id = row.try_get(*id_column)?.unwrap_or_default();
                        let id = match self.in_hex.then(|| unhex(id)).flatten() {
                            Some(digits) => String::from_utf8_lossy(&digits).parse::<i64>(),
                            None => id.parse(),
                        };
                        *after = id.map_err(|error| Error::new(ErrorKind::Statement, error))?;
                    }
                    return Ok(Some(row));
                }
                Some(_) => {}
                None if *count < PAGE => return Ok(None),
                None => self.page = None,
            }
        }
    }
}

impl Plan {
    fn page(&self) -> String {
        match self {
            Self::ById {
                select,
                id,
                after,
                last,
                ..
            } => {
                let last = last.unwrap_or(*after);
                format!("{select} {id} > {after} AND {id} <= {last} ORDER BY {id} LIMIT {PAGE}")
            }
            Self::Cursor { .. } => format!("FETCH {PAGE} FROM backlog"),
        }
    }
}

/// If some rows of our outbox up to the id `settled` may be new: the condition for all that are due.
async fn due_if_reused(slot: &Slot, settled: i64) -> Result<Option<String>, Fault> {
    let work = |mut conn: Conn| async move {
        if proof::proven_id(&mut conn, &slot.pipeline, settled).await? == settled {
            return Ok(None);
        }
        tracing::warn!(
            "the outbox's ids up to {settled} may have been used again, so the refill takes in \
             every row that is not known to be older"
        );
        let proof = Proof::of(&mut conn, &slot.pipeline).await?;
        Ok(Some(match proof.and_then(|proof| proof.until) {
            Some(until) => format!("(id > {settled} OR created_at > '{until}')"),
            None => "true".to_owned(),
        }))
    };
    slot.database.with(work).await
}

/// The best evidence that a user's table has of the order in which its rows were written.
fn order(layout: &Layout, commit_times: bool) -> String {
    let name = |role| {
        layout
            .column(role)
            .map(|c| Dialect::Postgres.quote(&c.name))
    };
    let committed = commit_times.then(|| "pg_xact_commit_timestamp(xmin) NULLS FIRST".to_owned());
    let written = "age(xmin) DESC, cmin::text::bigint, ctid".to_owned();
    let keys = [
        name(Role::Order),
        committed,
        name(Role::Time),
        Some(written),
    ];
    keys.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
