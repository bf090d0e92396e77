//! How long a pipeline's `settled_id` holds good on PostgreSQL (G2).
//!
//! An id alone proves nothing once the sequence has gone back, as it does in a move by logical
//! replication, with `setval` or with `RESTART IDENTITY`. So each fence is recorded with the server's
//! time, and a row counts as settled only if it was also created by then. A writer can give any
//! `created_at`, so the fence records the outbox's first row too. Pruning only moves that up. If it
//! has moved down or is another event, and its time does not show that, no row counts as settled.

use std::time::Duration;

use commitpost::{
    params,
    sql::{Error, ErrorKind, Statements, Value},
};
use jiff::Timestamp;

use crate::db::Conn;

const SQL: Statements = Statements(include_str!("postgres_proof.sql"));

/// For reading the whole archive.
const SCAN_DEADLINE: Duration = Duration::from_mins(30);

pub(crate) struct Proof {
    pub pipeline: String,
    /// No row that was created after this is known to be settled. None if no row is.
    pub until: Option<Timestamp>,
    /// Whether the outbox's first row shows that ids have started again.
    pub restarted: bool,
}

impl Proof {
    /// One for each pipeline that has a fence on record.
    pub async fn all(conn: &mut Conn) -> Result<Vec<Self>, Error> {
        let mut proofs = Vec::new();
        for row in conn.rows(SQL, "proofs", &[]).await? {
            let until = row.opt_int(1)?.map(Timestamp::from_microsecond).transpose();
            proofs.push(Self {
                pipeline: row.text(0)?.to_owned(),
                until: until.map_err(|error| Error::new(ErrorKind::Statement, error))?,
                restarted: row.int(2)? != 0,
            });
        }
        Ok(proofs)
    }

    pub async fn of(conn: &mut Conn, pipeline: &str) -> Result<Option<Self>, Error> {
        let mut all = Self::all(conn).await?.into_iter();
        Ok(all.find(|proof| proof.pipeline == pipeline))
    }
}

/// A time as a parameter that `created_at` is compared with.
pub(crate) fn bound(until: Option<Timestamp>) -> Value {
    (until.map_or("-infinity".to_owned(), |until| until.to_string())).into()
}

/// The highest id up to which every row is settled: `settled_id`, unless ids were used again.
pub(crate) async fn proven_id(conn: &mut Conn, pipeline: &str, id: i64) -> Result<i64, Error> {
    let until = Proof::of(conn, pipeline)
        .await?
        .and_then(|proof| proof.until);
    let usual = std::mem::replace(&mut conn.deadline, SCAN_DEADLINE);
    let row = conn.row(SQL, "proven_id", &params![id, bound(until)]).await;
    conn.deadline = usual;
    row?.int(0)
}
