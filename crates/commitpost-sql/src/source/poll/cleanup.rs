//! Finds what keeps the server from cleaning up the rows that polling has marked or deleted.
//!
//! Every scan starts at the first pending row, and so walks past each old version that is still
//! there. No event is endangered, so this fails no check. A statement's text is never read.

use std::time::Duration;

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Row, Statements},
};
use commitpost_core::{Fault, Finding, Report};
use tokio::time::sleep;

use crate::db::{Conn, Database};

const SQL: Statements = Statements(include_str!("cleanup.sql"));

/// A transaction is named at the first age in any case, and at the second if much has piled up.
const OLD_SECONDS: i64 = 30;
const LASTING_SECONDS: i64 = 3;

/// What counts as much: PostgreSQL's dead rows in the table, and MySQL's unpurged transactions.
const MANY_ROWS: i64 = 10_000;
const MANY_TRANSACTIONS: i64 = 100;

/// More than a busy MySQL has when nothing holds it back.
const TOO_MANY_TRANSACTIONS: i64 = 10_000;

/// One whose age is unknown is named if it is still there after so many more looks.
const LOOKS: u32 = 4;
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

pub(super) enum Cleanup {
    Unhindered,
    /// By what, and how to end that.
    HeldBack(String),
    /// This user may not look. It says what would allow that.
    Unknown(&'static str),
}

/// What holds cleanup back the most.
struct Holder {
    /// It changes when the holder moves on.
    identity: String,
    seconds: Option<i64>,
    name: String,
    remedy: String,
}

impl Cleanup {
    pub async fn of(database: &Database, table: &str) -> Result<Self, Fault> {
        match database.dialect() {
            Dialect::Mysql => database.with(purge).await,
            Dialect::Postgres => vacuum(database, table).await,
            Dialect::Sqlite => Ok(Self::Unhindered),
        }
    }

    pub fn add_to(self, report: &mut Report) {
        if let Self::HeldBack(text) = self {
            report.fact("slowed_by", text);
        }
    }

    pub fn finding(self) -> Option<Finding> {
        match self {
            Self::Unhindered => None,
            Self::HeldBack(text) => Some(Finding::warn(format!("polling is slowed by {text}"))),
            Self::Unknown(remedy) => Some(Finding::ok(format!(
                "whether an old transaction slows polling is unknown. {remedy}"
            ))),
        }
    }
}

async fn vacuum(database: &Database, table: &str) -> Result<Cleanup, Fault> {
    let look = |mut conn: Conn| async move {
        let dead = conn.row(SQL, "dead_rows", &params![table]).await?.int(0)?;
        Ok((Holder::find(&mut conn).await?, dead))
    };
    let look = |conn| async move { unless_hidden(look(conn).await) };
    let (holder, dead) = match database.with(look).await? {
        Some((Some(holder), dead)) => (holder, dead),
        Some((None, _)) => return Ok(Cleanup::Unhindered),
        None => {
            return Ok(Cleanup::Unknown(
                "Let this user read pg_stat_activity, pg_prepared_xacts and pg_replication_slots",
            ));
        }
    };
    let mut is_old = holder.is_old(dead >= MANY_ROWS);
    for _ in 0..LOOKS {
        if !is_old || holder.seconds.is_some() {
            break;
        }
        sleep(BETWEEN_LOOKS).await;
        let again = database.with(look).await?.and_then(|(holder, _)| holder);
        is_old = again.is_some_and(|again| again.identity == holder.identity);
    }
    Ok(match is_old {
        true => holder.blame(&format!("vacuum, and {table} has {dead} dead rows")),
        false => Cleanup::Unhindered,
    })
}

async fn purge(mut conn: Conn) -> Result<Cleanup, Error> {
    const GRANT: &str = "To see which, GRANT PROCESS ON *.* to this user";
    let Some(holder) = unless_hidden(Holder::find(&mut conn).await)? else {
        let show = SQL.get(Dialect::Mysql, "unpurged_for_anyone");
        let row = unless_hidden(conn.script_rows(&show).await)?.and_then(|mut rows| rows.pop());
        let count = row.and_then(|row| row.text(1).ok()?.parse::<i64>().ok());
        return Ok(match count {
            Some(count) if count >= TOO_MANY_TRANSACTIONS => Cleanup::HeldBack(format!(
                "{count} transactions that wait for purge, probably behind an old one. {GRANT}"
            )),
            Some(_) | None => Cleanup::Unknown(GRANT),
        });
    };
    let Some(holder) = holder else {
        return Ok(Cleanup::Unhindered);
    };
    let row = unless_hidden(conn.rows(SQL, "unpurged", &[]).await)?.and_then(|mut rows| rows.pop());
    let count = row.and_then(|row| row.int(0).ok());
    let is_old = holder.is_old(count >= Some(MANY_TRANSACTIONS));
    Ok(match (is_old, count) {
        (true, Some(count)) => holder.blame(&format!("purge, for which {count} transactions wait")),
        (true, None) => holder.blame("purge"),
        (false, _) => Cleanup::Unhindered,
    })
}

/// None if this user or this server does not have what was asked for.
fn unless_hidden<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.kind != ErrorKind::Unavailable => Ok(None),
        result => result.map(Some),
    }
}

impl Holder {
    async fn find(conn: &mut Conn) -> Result<Option<Self>, Error> {
        let row = conn.rows(SQL, "holders", &[]).await?.pop();
        row.as_ref().map(Self::read).transpose()
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let text = |column| row.opt_text(column).ok().flatten().unwrap_or_default();
        let (kind, id, seconds) = (text(0), text(1), row.opt_int(5)?);
        let mut details = String::new();
        let client = if kind == "thread" {
            "host"
        } else {
            "application"
        };
        for (label, column) in [("user", 2), (client, 3), ("database", 4)] {
            if !text(column).is_empty() {
                details += &format!("{label} {:?}, ", text(column));
            }
        }
        details += &match seconds {
            Some(seconds) => format!("open for {seconds} s"),
            None => format!("{} transactions old", row.int(6)?),
        };
        let (name, remedy) = match kind {
            "thread" => (
                "the transaction of connection",
                format!("KILL {id} ends it"),
            ),
            "session" => (
                "the transaction of process",
                format!("SELECT pg_terminate_backend({id}) ends it"),
            ),
            "prepared" => (
                "the prepared transaction",
                format!("End it with COMMIT PREPARED {id} or ROLLBACK PREPARED {id}"),
            ),
            "unused slot" => (
                "the unused replication slot",
                format!("Start its standby, or run SELECT pg_drop_replication_slot('{id}')"),
            ),
            other => (
                match other {
                    "slot" => "the standby of the replication slot",
                    _ => "the standby that is fed by process",
                },
                "End the long query there, or turn its hot_standby_feedback off".to_owned(),
            ),
        };
        Ok(Self {
            identity: [kind, id, text(7)].join(" "),
            seconds,
            name: format!("{name} {id} ({details})"),
            remedy,
        })
    }

    fn is_old(&self, has_much_piled_up: bool) -> bool {
        self.seconds >= Some(OLD_SECONDS)
            || has_much_piled_up && self.seconds.is_none_or(|age| age >= LASTING_SECONDS)
    }

    fn blame(&self, held_back: &str) -> Cleanup {
        let Self { name, remedy, .. } = self;
        Cleanup::HeldBack(format!("{name}. It holds back {held_back}. {remedy}"))
    }
}
