//! The rows that were committed before the position. They are delivered before the stream.
//!
//! Our outbox is read by id, up to the highest that existed once the position was taken. The scan
//! first waits for the writers of those ids: a transaction that committed between two pages would
//! show its later rows without its earlier ones (G3). One that has drawn an id and not yet locked its
//! ticket is missed, which is safe, as the key's later events draw ids above the highest. That id is
//! stored with the progress, so that all this holds across restarts too.
//!
//! A user's table has no such id. It is read by one statement, and from its start again if that is
//! interrupted. So is our outbox, by version, when its ids may have been given twice.

use std::time::Duration;

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Row, Value},
};
use commitpost_core::Room;
use tokio::time::timeout;

use super::SQL;
use crate::{
    db::{
        Database,
        mysql::client::{Client, RowStream},
    },
    source::outbox::{Layout, Role, marker, readers::Registered},
};

const PAGE: usize = 4096;

/// The progress with all rows of our outbox, when their ids give no order.
pub(super) const BY_VERSION: &str = "by version";

/// The server may have to sort the table first.
const PATIENCE: Duration = Duration::from_hours(1);

pub(super) struct Backlog {
    client: Client,
    select: String,
    range: Option<Range>,
    /// The progress while there is no range.
    start: String,
    /// The result that is being read, and how many rows it has given.
    page: Option<(RowStream, usize)>,
}

/// The ids that are still due, and the column that has them.
struct Range {
    after: i64,
    last: i64,
    column: usize,
}

/// The highest id, once the writers up to it have ended.
async fn last_id(database: &Database, registered: &Registered) -> Result<i64, Error> {
    let mut conn = database.connect().await?;
    let last = conn.row(SQL, "last_id", &[]).await?.int(0)?;
    let ids = params![registered.settled_id, last];
    loop {
        match conn.rows(SQL, "outlast_tickets", &ids).await {
            Err(error) if error.kind == ErrorKind::Contention => tracing::warn!(
                "it waits for a transaction that has written to the outbox and is still open. \
                 information_schema.innodb_trx lists it"
            ),
            result => return result.map(|_| last),
        }
    }
}

impl Backlog {
    /// `registered` is given for our own outbox.
    pub async fn new(
        database: &Database,
        layout: &Layout,
        registered: Option<&Registered>,
        progress: &str,
    ) -> Result<Self, Error> {
        let quote = |name: &str| Dialect::Mysql.quote(name);
        let names = Vec::from_iter(layout.columns.iter().map(|column| quote(&column.name)));
        let select = format!("SELECT {} FROM {} WHERE", names.join(", "), layout.table);
        // Marks count only if they are this pipeline's own.
        let pending = match registered.is_some_and(|registered| registered.polls) {
            true => "delivered_at IS NULL",
            false => "true",
        };
        let (select, range) = match (registered, layout.index(Role::Id)) {
            (Some(_), _) if progress == BY_VERSION => (
                format!("{select} {pending} ORDER BY aggregate_version, id"),
                None,
            ),
            (Some(registered), Some(column)) => {
                let resumed = progress.split_once("..");
                let (after, last) =
                    match resumed.and_then(|(a, b)| a.parse().ok().zip(b.parse().ok())) {
                        Some(resumed) => resumed,
                        None => (registered.settled_id, last_id(database, registered).await?),
                    };
                let select =
                    format!("{select} {pending} AND id > $1 AND id <= $2 ORDER BY id LIMIT {PAGE}");
                (
                    select,
                    Some(Range {
                        after,
                        last,
                        column,
                    }),
                )
            }
            (None, _) | (_, None) => {
                let (pending, _) = marker(Dialect::Mysql, layout, true)?;
                let order = [Role::Order, Role::Time, Role::Id].into_iter();
                let order = order.filter_map(|role| Some(quote(&layout.column(role)?.name)));
                (
                    format!(
                        "{select} {pending} ORDER BY {}",
                        Vec::from_iter(order).join(", ")
                    ),
                    None,
                )
            }
        };
        let client = database
            .mysql()
            .expect("the source is MySQL")
            .patient_client()
            .await?;
        Ok(Self {
            client,
            select,
            range,
            start: progress.to_owned(),
            page: None,
        })
    }

    /// Where a later term would go on, were every row so far settled.
    pub fn progress(&self) -> String {
        let range = self.range.as_ref();
        range.map_or(self.start.clone(), |Range { after, last, .. }| {
            format!("{after}..{last}")
        })
    }

    /// The next rows, with the layout's columns. None are left once this gives none.
    pub async fn next(&mut self, room: Room) -> Result<Vec<Vec<Value>>, Error> {
        let work = async {
            let (mut rows, mut bytes) = (Vec::new(), 0);
            while rows.len() < room.events.min(1024)
                && bytes < room.bytes
                && let Some(row) = self.fetch().await?
            {
                bytes += row.size();
                rows.push(row.0);
            }
            Ok(rows)
        };
        let silent = |_| Error::new(ErrorKind::Unavailable, "no answer while reading the outbox");
        timeout(PATIENCE, work).await.map_err(silent)?
    }

    async fn fetch(&mut self) -> Result<Option<Row>, Error> {
        loop {
            let (page, count) = match &mut self.page {
                Some(page) => page,
                None => {
                    let bounds = self
                        .range
                        .iter()
                        .flat_map(|range| [range.after, range.last]);
                    let bounds = Vec::from_iter(bounds.map(Value::Int));
                    self.page
                        .insert((self.client.stream(&self.select, &bounds).await?, 0))
                }
            };
            match (page.next(&mut self.client).await?, &mut self.range) {
                (Some(row), range) => {
                    *count += 1;
                    if let Some(range) = range {
                        range.after = row.int(range.column)?;
                    }
                    return Ok(Some(row));
                }
                (None, Some(_)) if *count == PAGE => self.page = None,
                (None, _) => return Ok(None),
            }
        }
    }
}
