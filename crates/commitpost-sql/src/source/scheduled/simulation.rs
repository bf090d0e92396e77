//! Several movers and an application on a model of the table, interleaved and killed by a seed.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, HashSet},
    pin::Pin,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use commitpost::sql::{Error, ErrorKind};
use fastrand::Rng;

use super::mover::{Due, Mover, Table};

const KEYS: u8 = 5;
const MOVERS: usize = 3;

/// The owner of the application's locks. The movers are 0 and up.
const APPLICATION: usize = usize::MAX;

#[derive(Default)]
struct World {
    /// In milliseconds.
    clock: i64,
    rows: BTreeMap<i64, Due>,
    locks: HashMap<i64, usize>,
    /// The rows that the outbox refuses.
    refused: HashSet<i64>,
    /// When each row was last written, as a count of steps.
    written: HashMap<i64, u64>,
    step: u64,
    inserted: i64,
    cancelled: HashSet<i64>,
    outbox: Vec<i64>,
}

impl World {
    fn unlock(&mut self, owner: usize) {
        self.locks.retain(|_, holder| *holder != owner);
    }

    /// A row of this mover's transaction enters the outbox.
    fn enter(&mut self, row: Due, scanned: u64) {
        assert!(row.time < self.clock, "{row:?} is early");
        assert!(!self.cancelled.contains(&row.id), "{row:?} was cancelled");
        assert!(!self.outbox.contains(&row.id), "{row:?} enters twice");
        self.rows.remove(&row.id);
        // One that was written after the scan began is no predecessor: this row was due by then.
        let overtaken = self.rows.values().find(|other| {
            other.key == row.key
                && (other.time, other.id) < (row.time, row.id)
                && self.written[&other.id] < scanned
        });
        assert_eq!(overtaken, None, "{row:?} overtakes");
        self.outbox.push(row.id);
    }

    /// One step of the application, which inserts, cancels, postpones, locks and ends its transaction.
    fn act(&mut self, rng: &mut Rng) {
        let free = self.rows.keys().filter(|id| !self.locks.contains_key(id));
        let chosen = rng.choice(Vec::from_iter(free.copied()));
        let time = self.clock + rng.i64(-20..40) / 10 * 10;
        match (rng.u8(..10), chosen) {
            (0 | 1, Some(id)) => {
                self.rows.remove(&id);
                self.cancelled.insert(id);
            }
            (2, Some(id)) => {
                self.rows.entry(id).and_modify(|row| row.time = time);
                self.written.insert(id, self.step);
            }
            (3, Some(id)) => drop(self.locks.insert(id, APPLICATION)),
            (4, _) => self.unlock(APPLICATION),
            _ => {
                self.inserted += 1;
                let (id, key) = (self.inserted, rng.u8(..KEYS).to_string());
                self.rows.insert(id, Due { id, time, key });
                self.written.insert(id, self.step);
                self.refused.extend((rng.u8(..40) == 0).then_some(id));
            }
        }
    }
}

/// It never makes movers take turns, so that the test does not rest on that.
struct Connection<'a> {
    world: &'a RefCell<World>,
    owner: usize,
    scanned: u64,
    copied: Vec<Due>,
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        if let Ok(mut world) = self.world.try_borrow_mut() {
            world.unlock(self.owner);
        }
    }
}

/// Lets the others run.
async fn pause() {
    let mut is_over = false;
    let poll = |_: &mut Context| match std::mem::replace(&mut is_over, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    };
    std::future::poll_fn(poll).await;
}

impl Table for Connection<'_> {
    async fn scan(&mut self, skipped: Vec<&str>, limit: usize) -> Result<Vec<Due>, Error> {
        pause().await;
        let world = self.world.borrow();
        self.scanned = world.step;
        let is_due = |row: &&Due| row.time < world.clock && !skipped.contains(&&*row.key);
        let mut rows = Vec::from_iter(world.rows.values().filter(is_due).cloned());
        rows.sort_by_key(|row| (row.time, row.id));
        rows.truncate(limit.min(6));
        Ok(rows)
    }

    async fn begin(&mut self) -> Result<bool, Error> {
        pause().await;
        Ok(true)
    }

    async fn claim(&mut self, ids: &[i64]) -> Result<Vec<Due>, Error> {
        let mut claimed = Vec::new();
        for id in ids {
            pause().await;
            let world = &mut *self.world.borrow_mut();
            let row = world.rows.get(id).filter(|row| row.time < world.clock);
            if let Some(row) = row.filter(|_| !world.locks.contains_key(id)) {
                world.locks.insert(*id, self.owner);
                claimed.push(row.clone());
            }
        }
        Ok(claimed)
    }

    async fn transfer(&mut self, ids: &[i64]) -> Result<(), Error> {
        pause().await;
        let world = self.world.borrow();
        if ids.iter().any(|id| world.refused.contains(id)) {
            return Err(Error::new(ErrorKind::Data, "refused"));
        }
        self.copied = Vec::from_iter(ids.iter().filter_map(|id| world.rows.get(id)).cloned());
        self.copied.sort_by_key(|row| (row.time, row.id));
        Ok(())
    }

    async fn record_error(&mut self, _: i64, _: &str) -> Result<(), Error> {
        Ok(())
    }

    async fn end(&mut self, commit: bool) -> Result<(), Error> {
        pause().await;
        let mut world = self.world.borrow_mut();
        for row in self.copied.drain(..).filter(|_| commit) {
            world.enter(row, self.scanned);
        }
        world.unlock(self.owner);
        Ok(())
    }
}

fn relay(world: &RefCell<World>, owner: usize) -> Pin<Box<dyn Future<Output = ()> + '_>> {
    Box::pin(async move {
        let (mut mover, start) = (Mover::default(), Instant::now());
        let mut connection = Connection {
            world,
            owner,
            scanned: 0,
            copied: Vec::new(),
        };
        loop {
            let now = start + Duration::from_millis(world.borrow().clock as u64 * 20);
            mover.round(&mut connection, now).await.unwrap();
        }
    })
}

#[test]
fn each_row_is_cancelled_or_enters_once_in_order_and_not_early() {
    let (mut entered, mut cancelled) = (0, 0);
    for seed in 0..200 {
        let (mut rng, world) = (Rng::with_seed(seed), RefCell::new(World::default()));
        let mut relays = Vec::from_iter((0..MOVERS).map(|owner| relay(&world, owner)));
        for step in 1..4000 {
            let (owner, is_calm) = (rng.usize(..MOVERS), step > 2000);
            world.borrow_mut().step = step;
            match rng.u8(..100) {
                0..15 => world.borrow_mut().clock += 1,
                15..25 if !is_calm => world.borrow_mut().act(&mut rng),
                25 if !is_calm => relays[owner] = relay(&world, owner),
                _ => {
                    let context = &mut Context::from_waker(Waker::noop());
                    assert!(relays[owner].as_mut().poll(context).is_pending());
                }
            }
        }
        drop(relays);

        // What is left waits behind a row of its own key that is locked or refused.
        let world = world.borrow();
        for row in world.rows.values() {
            let blocks = |other: &Due| {
                (other.key == row.key && (other.time, other.id) <= (row.time, row.id))
                    && (world.refused.contains(&other.id) || world.locks.contains_key(&other.id))
            };
            assert!(
                world.rows.values().any(blocks),
                "seed {seed}: {row:?} is left"
            );
        }
        let accounted = world.outbox.len() + world.cancelled.len() + world.rows.len();
        assert_eq!(accounted as i64, world.inserted, "seed {seed}");
        entered += world.outbox.len();
        cancelled += world.cancelled.len();
    }
    assert!(entered > 1000 && cancelled > 1000, "{entered} {cancelled}");
}
