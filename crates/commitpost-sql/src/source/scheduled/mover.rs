//! Decides which due rows move together, and what to do about those that cannot.
//!
//! One transaction locks some rows, copies them to the outbox and deletes them. So each enters once,
//! whoever dies, and a cancel either deleted the row before it was locked or finds none.
//!
//! A scan lists the due rows in order, and leaves out only whole keys. A row moves only if each
//! earlier row of its key in the scan has moved, or moves with it, unchanged. So a key's rows keep
//! their order. There is no cursor, which a late commit could fall behind.
//!
//! The transaction passes over what is locked instead of waiting, so it is in no deadlock. A key
//! with a row that is locked or refused is left out of the next scans for a while. A batch that fails
//! is halved until the row to blame is alone.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    time::{Duration, Instant},
};

use commitpost::sql::{Error, ErrorKind};

const SCAN_ROWS: usize = 1024;
const MOST_ROWS: usize = 512;

/// A batch grows while it takes less than this, apart from its round trips. It holds its aggregates'
/// locks meanwhile.
const BATCH_TIME: Duration = Duration::from_millis(50);

/// After this long it scans again, and so sees the keys whose wait is over.
const ROUND_TIME: Duration = Duration::from_millis(250);

/// Each is a parameter of the scan.
const MOST_WAITING_KEYS: usize = 16_384;

/// How long a key is left out, and how much longer for each other key that is. The second part
/// keeps the tries of many such keys to a small share of the time.
type Wait = (Duration, Duration);
const PASSED_OVER: Wait = (Duration::from_millis(200), Duration::from_micros(200));
const TIMED_OUT: Wait = (Duration::from_millis(200), Duration::from_millis(40));
const REFUSED: Wait = (Duration::from_secs(3), Duration::from_millis(40));

/// A row that is due.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Due {
    pub id: i64,
    /// In milliseconds since 1970.
    pub time: i64,
    /// Stands for its aggregate.
    pub key: String,
}

/// The table of scheduled events, through one connection. Dropping it rolls back.
#[allow(async_fn_in_trait, reason = "it is never used as an unknown type")]
pub trait Table {
    /// The first rows that are due, in order, apart from those of these keys.
    async fn scan(&mut self, skipped: Vec<&str>, limit: usize) -> Result<Vec<Due>, Error>;

    /// Starts a transaction. False if another relay is moving rows, which makes ours needless.
    async fn begin(&mut self) -> Result<bool, Error>;

    /// Locks those of the rows that are still due and that nobody has locked. Gives them as they are now.
    async fn claim(&mut self, ids: &[i64]) -> Result<Vec<Due>, Error>;

    /// Copies claimed rows to the outbox, in order, and deletes them.
    async fn transfer(&mut self, ids: &[i64]) -> Result<(), Error>;

    async fn record_error(&mut self, id: i64, error: &str) -> Result<(), Error>;

    async fn end(&mut self, commit: bool) -> Result<(), Error>;
}

/// What one call of [`Mover::round`] came to.
#[derive(Debug, PartialEq, Eq)]
pub enum Round {
    /// Nothing is due, apart from the keys that are left out.
    Idle,
    /// Another relay is moving rows.
    Busy,
    /// Nothing moved, and no more keys can be left out.
    Stuck,
    /// It moved this many rows, and there may be more.
    Moved(usize),
}

pub struct Mover {
    /// The keys that scans leave out, and until when.
    waiting: HashMap<String, Instant>,
    batch: usize,
    /// Only rows that were due by this time move.
    ceiling: i64,
    has_seen_due_rows: bool,
}

impl Default for Mover {
    fn default() -> Self {
        Self::until(i64::MAX)
    }
}

impl Mover {
    /// One that moves only what is due by this time, in milliseconds since 1970.
    pub fn until(ceiling: i64) -> Self {
        Self {
            waiting: HashMap::new(),
            batch: 16,
            ceiling,
            has_seen_due_rows: false,
        }
    }

    /// Whether some key's rows were locked or refused, and are yet to be tried again.
    pub fn has_waiting_keys(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Until it has, an error may only mean that this database or user does no scheduling.
    pub fn has_seen_due_rows(&self) -> bool {
        self.has_seen_due_rows
    }

    /// Scans once, and moves what it can of that.
    pub async fn round(&mut self, table: &mut impl Table, now: Instant) -> Result<Round, Error> {
        self.waiting.retain(|_, until| *until > now);
        let skipped = self.waiting.keys().map(String::as_str).collect();
        let mut queue = VecDeque::from(table.scan(skipped, SCAN_ROWS).await?);
        queue.retain(|row| row.time <= self.ceiling);
        if queue.is_empty() {
            return Ok(Round::Idle);
        }
        self.has_seen_due_rows = true;
        let (mut moved, began) = (0, Instant::now());
        while !queue.is_empty() && began.elapsed() < ROUND_TIME {
            let rows = Vec::from_iter(queue.iter().take(self.batch).cloned());
            let started = Instant::now();
            if !table.begin().await? {
                table.end(false).await?;
                return Ok(Round::Busy);
            }
            let allowed = BATCH_TIME + started.elapsed() * 2;
            // If the attempt ends this call, its size may have been the cause.
            let size = std::mem::replace(&mut self.batch, 1);
            let (blocked, wait) = match attempt(table, &rows).await {
                Ok((count, blocked)) => {
                    table.end(true).await?;
                    moved += count;
                    self.batch = match started.elapsed() {
                        took if took > allowed * 4 => size.div_ceil(2),
                        took if took < allowed && rows.len() == size => (size * 2).min(MOST_ROWS),
                        _ => size,
                    };
                    (blocked, PASSED_OVER)
                }
                Err(error) if may_blame_a_row(&error) => {
                    table.end(false).await?;
                    let [row] = &rows[..] else {
                        self.batch = rows.len() / 2;
                        continue;
                    };
                    let wait = match error.kind {
                        ErrorKind::Contention => TIMED_OUT,
                        _ => record(table, row, &error).await.map(|()| REFUSED)?,
                    };
                    (HashSet::from([&*row.key]), wait)
                }
                Err(error) => return Err(error),
            };
            queue.drain(..rows.len());
            queue.retain(|row| !blocked.contains(&*row.key));
            let until = now + began.elapsed() + wait.0 + wait.1 * self.waiting.len() as u32;
            let room = MOST_WAITING_KEYS - self.waiting.len();
            let blocked = blocked.into_iter().take(room);
            self.waiting
                .extend(blocked.map(|key| (key.to_owned(), until)));
        }
        Ok(match (moved, self.waiting.len()) {
            (0, MOST_WAITING_KEYS) => Round::Stuck,
            _ => Round::Moved(moved),
        })
    }
}

/// Gives the number of rows that moved, and the keys of the others.
async fn attempt<'a>(
    table: &mut impl Table,
    rows: &'a [Due],
) -> Result<(usize, HashSet<&'a str>), Error> {
    let ids = Vec::from_iter(rows.iter().map(|row| row.id));
    let claimed = HashSet::<Due>::from_iter(table.claim(&ids).await?);
    let (mut moving, mut blocked) = (Vec::new(), HashSet::new());
    for row in rows {
        if claimed.contains(row) && !blocked.contains(&*row.key) {
            moving.push(row.id);
        } else {
            blocked.insert(&*row.key);
        }
    }
    if !moving.is_empty() {
        table.transfer(&moving).await?;
    }
    Ok((moving.len(), blocked))
}

/// An application's trigger or constraint on the outbox can fail in many ways.
fn may_blame_a_row(error: &Error) -> bool {
    match error.kind {
        ErrorKind::Contention | ErrorKind::Data | ErrorKind::Statement | ErrorKind::Missing => true,
        ErrorKind::Denied | ErrorKind::Unavailable | ErrorKind::Login => false,
    }
}

/// Leaves the error for `status` and `trace`, unless the row is locked.
async fn record(table: &mut impl Table, row: &Due, error: &Error) -> Result<(), Error> {
    table.begin().await?;
    let text = String::from_iter(error.message.chars().filter(|&c| c != '\0').take(1000));
    let recorded = table.record_error(row.id, &text).await;
    table.end(recorded.is_ok()).await
}
