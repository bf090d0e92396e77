//! What an inbox remembers of given events, and making it forget them all.

use std::{collections::HashMap, sync::Arc, time::Duration};

use commitpost::{
    inbox::{
        Policy,
        tables::{self, aggregate, fingerprint},
    },
    params,
    sql::{Error, Executor, Row, Statements},
};
use commitpost_core::{Event, Version};
use jiff::Timestamp;

use super::letters::PREFIX;
use crate::{db::Conn, state::Selector};

const SQL: Statements = Statements(include_str!("recall.sql"));

#[derive(Clone, Debug)]
pub enum InboxStatus {
    /// With the time, if the inbox keeps one.
    Applied(Option<Timestamp>),
    /// The aggregate is at this later version, and the inbox has no record of the event itself.
    Passed(Version),
    /// For an earlier event. The aggregate is at this version.
    Waiting(Version),
    /// Parked, and about to be applied.
    Ready,
    Dead {
        id: String,
        error: String,
    },
    Discarded,
    /// Older than the horizon.
    Forgotten,
    Absent,
}

/// One for each event. An event goes from parked to applied to forgotten, and is looked for in that
/// order, so one that moves meanwhile is still found.
pub async fn standings(
    conn: &mut Conn,
    consumer: &str,
    policy: Policy,
    events: &[Arc<Event>],
) -> Result<Vec<InboxStatus>, Error> {
    let dialect = conn.dialect();
    let list = |text: fn(&Event) -> String| {
        let texts = events.iter().map(|event| text(event));
        let mut texts = Vec::from_iter(texts.filter(|text| !text.contains('\0')));
        texts.sort_unstable();
        texts.dedup();
        dialect.list(texts)
    };
    let (mut parked, mut applied, mut versions) = (HashMap::new(), HashMap::new(), HashMap::new());
    for row in conn
        .rows(SQL, "parked", &params![consumer, list(fingerprint)])
        .await?
    {
        let standing = match row.text(1)? {
            "waiting" => InboxStatus::Waiting(Version(0)),
            "ready" => InboxStatus::Ready,
            "discarded" => InboxStatus::Discarded,
            _ => InboxStatus::Dead {
                id: format!("{PREFIX}{}", row.int(2)?),
                error: row.text(3)?.to_owned(),
            },
        };
        parked.insert(row.text(0)?.to_owned(), standing);
    }
    let keys = params![
        consumer,
        list(|event| aggregate(event).0),
        list(|event| aggregate(event).1)
    ];
    for row in conn.rows(SQL, "versions", &keys).await? {
        versions.extend(Some(pair(&row)?).zip(tables::version(&row, 2)?));
    }
    for row in conn
        .rows(
            SQL,
            "applied",
            &params![consumer, list(|event| event.id.clone())],
        )
        .await?
    {
        applied.insert(pair(&row)?, row.opt_int(2)?.and_then(time));
    }
    let horizon = horizon(conn, consumer).await?;

    let standing = |event: &Arc<Event>| {
        let at = versions.get(&aggregate(event)).copied();
        let reached = at.filter(|&at| event.version.is_some_and(|version| version <= at));
        let stamp = applied.get(&(event.id.clone(), event.source.clone()));
        match (stamp, parked.get(&fingerprint(event)), reached) {
            (Some(&stamp), ..) => InboxStatus::Applied(stamp),
            (_, _, Some(_)) if policy == Policy::Latest && at == event.version => {
                InboxStatus::Applied(None)
            }
            (_, Some(InboxStatus::Waiting(_)), _) => InboxStatus::Waiting(at.unwrap_or_default()),
            (_, Some(parked), _) => parked.clone(),
            _ if horizon.is_some() && event.time <= horizon => InboxStatus::Forgotten,
            (_, _, Some(at)) => InboxStatus::Passed(at),
            (None, None, None) => InboxStatus::Absent,
        }
    };
    Ok(events.iter().map(standing).collect())
}

/// The inbox cannot tell whether it has applied an event of this time or before.
pub async fn horizon(conn: &mut Conn, consumer: &str) -> Result<Option<Timestamp>, Error> {
    let row = conn.rows(SQL, "horizon", &params![consumer]).await?.pop();
    Ok(row.map(|row| row.int(0)).transpose()?.and_then(time))
}

/// The next page of the ids that were applied from one source.
pub async fn ids_after(
    conn: &mut Conn,
    consumer: &str,
    source: &str,
    after: &str,
) -> Result<Vec<String>, Error> {
    let rows = conn
        .rows(SQL, "ids_after", &params![consumer, source, after])
        .await?;
    rows.iter().map(|row| Ok(row.text(0)?.to_owned())).collect()
}

/// The newest parked events that have the selector's first id, its key or its type. For an id that
/// was applied, all that is left of its event.
pub async fn search(
    conn: &mut Conn,
    consumer: &str,
    selector: &Selector,
    limit: u32,
) -> Result<Vec<Event>, Error> {
    let Selector {
        ids,
        key,
        event_type,
        ..
    } = selector;
    let values = params![
        consumer,
        ids.first(),
        key.as_ref(),
        event_type.as_ref(),
        limit
    ];
    let (sql, mut events) = (SQL.get(conn.dialect(), "search"), Vec::new());
    for row in conn.query_bounded(&sql, &values, 16 << 20).await? {
        events.push(tables::stored(row.text(0)?, row.opt_text(1)?));
    }
    for row in conn
        .rows(SQL, "applied", &params![consumer, conn.dialect().list(ids)])
        .await?
    {
        events.push(Event::new(row.text(0)?, row.text(1)?, ""));
    }
    Ok(events)
}

/// The policy that a consumer's records look like, if it has any.
pub async fn apparent_policy(conn: &mut Conn, consumer: &str) -> Result<Option<Policy>, Error> {
    let row = conn.row(SQL, "traces", &params![consumer]).await?;
    Ok(
        match (row.int(0)? != 0, row.int(1)? != 0, row.int(2)? != 0) {
            (false, false, false) => None,
            (true, false, _) => Some(Policy::Dedupe),
            (false, true, false) => Some(Policy::Latest),
            _ => Some(Policy::Ordered),
        },
    )
}

/// Whether it has taken events of the outbox in its own database.
pub async fn is_fed_locally(conn: &mut Conn, consumer: &str) -> Result<bool, Error> {
    Ok(conn
        .row(SQL, "is_fed_locally", &params![consumer])
        .await?
        .int(0)?
        != 0)
}

/// Deletes all of a consumer's records in one transaction, in the order in which it locks them.
pub async fn reset(conn: &mut Conn, consumer: &str) -> Result<u64, Error> {
    conn.deadline = Duration::from_mins(30);
    conn.begin().await?;
    let mut count = 0;
    for table in ["aggregates", "ids", "parked", "horizons"] {
        let sql = SQL.get(conn.dialect(), "forget").replace("{table}", table);
        count += conn.execute(&sql, &params![consumer]).await?;
    }
    conn.commit().await?;
    Ok(count)
}

fn pair(row: &Row) -> Result<(String, String), Error> {
    Ok((row.text(0)?.to_owned(), row.text(1)?.to_owned()))
}

fn time(millis: i64) -> Option<Timestamp> {
    Timestamp::from_millisecond(millis).ok()
}
