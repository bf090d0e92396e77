//! Whether the ids of our outbox on MySQL still mean what a fence said of them (G2).
//!
//! A fence says that every row up to an id is settled. That holds only while no id is given twice,
//! but a dump can leave the tickets' counter behind, and `TRUNCATE` resets it. Until the counter
//! passes the fence again, it shows this itself. For the time after that, each fence records the
//! events in the outbox's first row and in its own last: a counter that has come round puts
//! another event at one of the two ids, or below the first.

use commitpost::{
    params,
    sql::{Error, Statements},
};
use serde::{Deserialize, Serialize};

use crate::{db::Conn, schema::Counter};

const SQL: Statements = Statements(include_str!("mysql_ids.sql"));

/// Where the records are in the source's state table, under each pipeline's name.
const SCOPE: &str = "commitpost.fences";

/// Each is an id and its row's event id, which is empty if it has no row.
#[derive(Serialize, Deserialize)]
struct FenceEnds {
    first: (i64, String),
    last: (i64, String),
}

/// Every row up to `id` is settled. That also ends a switch from polling.
pub(crate) async fn record_fence(
    conn: &mut Conn,
    table: &str,
    pipeline: &str,
    id: i64,
) -> Result<(), Error> {
    let first = conn.row(SQL, "first_id", &[]).await?.opt_int(0)?;
    let first = first.map_or(id, |first| first.min(id));
    let events = conn.row(SQL, "events_at", &params![first, id]).await?;
    let ends = FenceEnds {
        first: (first, events.text(0)?.to_owned()),
        last: (id, events.text(1)?.to_owned()),
    };
    let ends = serde_json::to_string(&ends).expect("it is plain data");
    conn.begin().await?;
    conn.run(SQL, "record_ends", &params![SCOPE, pipeline, ends])
        .await?;
    conn.run(SQL, "record_fence", &params![table, pipeline, id])
        .await?;
    conn.commit().await
}

/// Whether some row at or below a pipeline's fence may be a later one, or soon will be.
pub(crate) async fn are_reused(
    conn: &mut Conn,
    table: &str,
    pipeline: &str,
) -> Result<bool, Error> {
    let fence = conn
        .rows(SQL, "fence", &params![table, pipeline, SCOPE])
        .await?;
    let Some(fence) = fence.first() else {
        return Ok(false);
    };
    if next_id(conn).await? <= fence.int(0)? {
        return Ok(true);
    }
    // The first release recorded none.
    let ends = fence.opt_text(1)?.map(serde_json::from_str);
    let Some(Ok(FenceEnds { first, last })) = ends else {
        return Ok(false);
    };
    let ends = params![first.0, first.1, last.0, last.1];
    Ok(conn.row(SQL, "has_other_events", &ends).await?.int(0)? != 0)
}

/// Whether the first row under the fence was written after `time`, in seconds since 1970.
pub(crate) async fn are_newer(conn: &mut Conn, fence: i64, time: u32) -> Result<bool, Error> {
    let first = conn.rows(SQL, "is_newer", &params![fence, time]).await?;
    Ok(first.first().is_some_and(|row| matches!(row.int(0), Ok(1))))
}

pub(crate) async fn forget_fence(
    conn: &mut Conn,
    table: &str,
    pipeline: &str,
) -> Result<(), Error> {
    conn.run(SQL, "forget_fence", &params![table, pipeline])
        .await?;
    forget_ends(conn, pipeline).await
}

pub(crate) async fn forget_ends(conn: &mut Conn, pipeline: &str) -> Result<(), Error> {
    conn.run(SQL, "forget_ends", &params![SCOPE, pipeline])
        .await
        .map(drop)
}

/// The problem and its repair, if the next ids are below some that rows have.
pub(crate) async fn lagging_counter(conn: &mut Conn) -> Result<Option<String>, Error> {
    let last = conn.row(SQL, "last_id", &[]).await?.int(0)?;
    let next = next_id(conn).await?;
    Ok((next <= last).then(|| {
        format!(
            "the outbox's next id is {next}, but its rows go up to {last}, so inserts will fail. \
             Run ALTER TABLE commitpost_tickets AUTO_INCREMENT = {}",
            last + 1
        )
    }))
}

async fn next_id(conn: &mut Conn) -> Result<i64, Error> {
    Ok(Counter::tickets().drawn(conn).await? + 1)
}
