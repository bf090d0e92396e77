//! The pipelines that read an outbox, and pruning, which waits for all of them.

use std::time::Duration;

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Executor, Statements},
};
use commitpost_core::{AD_HOC_PIPELINE, Fault, Report, Settings};

use super::Layout;
use crate::{Conn, Database, lease, postgres::outbox::proof};

const SQL: Statements = Statements(include_str!("readers.sql"));

/// A row of `outbox_readers`.
#[derive(Clone, Debug)]
pub struct Registered {
    pub pipeline: String,
    pub polls: bool,
    pub settled_id: i64,
}

/// Takes `retention`: how long delivered rows of our outbox stay as the archive.
pub fn retention(settings: &mut Settings) -> Result<Duration, Fault> {
    Ok(settings
        .duration("retention")?
        .unwrap_or(Duration::from_hours(7 * 24)))
}

pub async fn list(conn: &mut Conn, layout: &Layout) -> Result<Vec<Registered>, Error> {
    let mut readers = Vec::new();
    for row in conn.rows(SQL, "list", &params![&layout.table]).await? {
        readers.push(Registered {
            pipeline: row.text(0)?.to_owned(),
            polls: row.text(1)? == "poll",
            settled_id: row.int(2)?,
        });
    }
    Ok(readers)
}

/// Records that a pipeline reads the table in `mode`, which is `poll` or `log`.
pub async fn join(
    conn: &mut Conn,
    layout: &Layout,
    pipeline: &str,
    mode: &str,
    retention: Duration,
) -> Result<(), Error> {
    let row = params![&layout.table, pipeline, mode, retention.as_millis() as i64];
    conn.run(SQL, "join", &row).await.map(drop)
}

pub async fn leave(conn: &mut Conn, pipeline: &str) -> Result<bool, Error> {
    Ok(conn.run(SQL, "leave", &params![pipeline]).await? > 0)
}

/// Refuses a second polling pipeline: the two would share the rows' marks, and each would get only
/// some of the events. A finished `run --from URL --to URL` is in nobody's way.
pub(super) async fn check_sole_poller(
    conn: &mut Conn,
    layout: &Layout,
    pipeline: &str,
) -> Result<Vec<Registered>, Error> {
    let readers = list(conn, layout).await?;
    for Registered {
        pipeline: other, ..
    } in readers.iter().filter(|r| r.polls && r.pipeline != pipeline)
    {
        if other != AD_HOC_PIPELINE
            || !lease::live(conn, other).await?.is_empty()
            || conn.row(SQL, "has_parked", &params![other]).await?.int(0)? != 0
        {
            let text = format!(
                "the pipeline {other:?} already polls {}, and a second would get only some of the \
                 events. Add your sink to that pipeline, use mode = \"log\", or retire it with \
                 `commitpost drop {other} --from URL`",
                layout.table
            );
            return Err(Error::new(ErrorKind::Statement, text));
        }
    }
    Ok(readers)
}

pub(super) async fn join_as_poller(
    conn: &mut Conn,
    layout: &Layout,
    pipeline: &str,
    retention: Duration,
) -> Result<(), Error> {
    for reader in check_sole_poller(conn, layout, pipeline).await? {
        if reader.polls && reader.pipeline != pipeline {
            leave(conn, &reader.pipeline).await?;
        } else if !reader.polls && reader.pipeline == pipeline && layout.own {
            // It read the log until now, which marks no rows. Any marks are an earlier poller's.
            let settled = params![match conn.dialect() {
                Dialect::Postgres => proof::proven_id(conn, pipeline, reader.settled_id).await?,
                Dialect::Mysql | Dialect::Sqlite => reader.settled_id,
            }];
            while conn.dialect() != Dialect::Sqlite
                && conn.run(SQL, "unmark_unsettled", &settled).await? > 0
            {}
            while conn.run(SQL, "mark_settled", &settled).await? > 0 {}
        }
    }
    let joined = join(conn, layout, pipeline, "poll", retention).await;
    if joined.is_err() {
        // The unique index settles a race. This puts the refusal into words.
        check_sole_poller(conn, layout, pipeline).await?;
    }
    joined
}

/// Names the log pipeline that is furthest behind, since pruning goes no further than it has.
pub async fn report(conn: &mut Conn, layout: &Layout, report: &mut Report) -> Result<(), Error> {
    let tailing = list(conn, layout)
        .await?
        .into_iter()
        .filter(|reader| !reader.polls);
    if let Some(last) = tailing
        .min_by_key(|reader| reader.settled_id)
        .filter(|_| layout.own)
    {
        report.fact("pruning_waits_for", last.pipeline);
    }
    Ok(())
}

/// Prunes our outbox now and then, for ever. A failure is only logged: it endangers no event.
pub async fn keep_pruning(database: &Database, layout: &Layout, retention: Duration) -> ! {
    loop {
        if let Err(fault) = prune(database, layout).await {
            tracing::warn!("cannot prune the outbox: {fault}");
        }
        tokio::time::sleep((retention / 2).clamp(Duration::from_secs(1), Duration::from_secs(60)))
            .await;
    }
}

/// Deletes the rows of our outbox that every reader has settled and whose retention is over.
pub async fn prune(database: &Database, layout: &Layout) -> Result<(), Fault> {
    let work = |mut conn: Conn| async move {
        let cutoff = conn.row(SQL, "cutoff", &params![&layout.table]).await?;
        let Some(cutoff) = cutoff.opt_text(0)?.filter(|_| layout.own) else {
            return Ok(());
        };
        let mut after = 0;
        loop {
            let chunk = conn.row(SQL, "next_chunk", &params![after, cutoff]).await?;
            let (Some(last), Some(1)) = (chunk.opt_int(0)?, chunk.opt_int(1)?) else {
                return Ok(());
            };
            let mut chosen = params![after, last, cutoff, &layout.table].to_vec();
            if database.dialect() == Dialect::Postgres {
                chosen.push(proof::prunable_until(&mut conn, layout).await?);
            }
            if database.dialect() == Dialect::Mysql {
                let rows = conn.rows(SQL, "prunable", &chosen).await?;
                chosen = vec![Dialect::Mysql.list(rows.into_iter().flat_map(|row| row.0))];
            }
            conn.run(SQL, "prune", &chosen).await?;
            after = last;
        }
    };
    database.with(work).await
}
