//! The shop's files, and what can be counted from them. No figure comes from anywhere else.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result};
use rusqlite::Connection;
use serde::Serialize;
use serde_json::Value;

pub const SHOP: &str = "shop.db";
pub const QUEUE: &str = "queue.jsonl";
pub const BILLING: &str = "billing.db";

pub fn create(dir: &Path) -> Result<()> {
    open(dir, SHOP)?.execute_batch(include_str!("shop.sql"))?;
    open(dir, BILLING)?.execute_batch(include_str!("billing.sql"))?;
    Ok(fs::write(dir.join(QUEUE), "")?)
}

pub fn open(dir: &Path, database: &str) -> rusqlite::Result<Connection> {
    Connection::open(dir.join(database))
}

/// The order that each whole line of the queue is about.
pub fn queued(dir: &Path) -> Result<Vec<u32>> {
    let queue = fs::read_to_string(dir.join(QUEUE))?;
    let lines = queue.split_inclusive('\n').filter(|l| l.ends_with('\n'));
    let order = |line| {
        let event: Value = serde_json::from_str(line)?;
        let subject = event["subject"].as_str();
        Ok(subject.context("an event has no subject")?.parse()?)
    };
    lines.map(order).collect()
}

/// Whether the relay has noted every event of the outbox as delivered.
pub fn all_marked(dir: &Path) -> Result<bool> {
    let none = "SELECT count(*) = count(delivered_at) FROM commitpost_outbox";
    Ok(open(dir, SHOP)?.query_row(none, [], |row| row.get(0))?)
}

/// The orders in the outbox, and whether the relay has noted each as delivered.
pub fn marks(dir: &Path) -> Result<BTreeMap<u32, bool>> {
    let shop = open(dir, SHOP)?;
    let mut select = shop.prepare(
        "SELECT CAST(aggregate_id AS INTEGER), delivered_at IS NOT NULL FROM commitpost_outbox",
    )?;
    let rows = select.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// What the shop's files record about one order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OrderRecord {
    pub committed: bool,
    pub deliveries: usize,
    pub charges: usize,
}

/// Reads from the end of the chain to its start, so that an order on its way is never a phantom.
pub fn trails(dir: &Path) -> Result<BTreeMap<u32, OrderRecord>> {
    let numbers = |database, select| -> rusqlite::Result<Vec<u32>> {
        let database = open(dir, database)?;
        let mut select = database.prepare(select)?;
        select.query_map([], |row| row.get(0))?.collect()
    };
    let mut trails = BTreeMap::<u32, OrderRecord>::new();
    for order in numbers(BILLING, "SELECT order_id FROM charges")? {
        trails.entry(order).or_default().charges += 1;
    }
    for order in queued(dir)? {
        trails.entry(order).or_default().deliveries += 1;
    }
    for order in numbers(SHOP, "SELECT id FROM orders")? {
        trails.entry(order).or_default().committed = true;
    }
    Ok(trails)
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Totals {
    pub committed: usize,
    /// Committed, and not in the queue.
    pub lost: usize,
    /// In the queue, and not committed.
    pub phantom: usize,
    /// Deliveries beyond an order's first.
    pub duplicates: usize,
    pub charges: usize,
    /// Orders that were not charged once if committed and never if not.
    pub mischarged: usize,
}

impl Totals {
    pub fn of(trails: &BTreeMap<u32, OrderRecord>) -> Self {
        let sum = |of: fn(&OrderRecord) -> usize| trails.values().map(of).sum();
        Self {
            committed: sum(|trail| trail.committed.into()),
            lost: sum(|trail| (trail.committed && trail.deliveries == 0).into()),
            phantom: sum(|trail| (!trail.committed && trail.deliveries > 0).into()),
            duplicates: sum(|trail| trail.deliveries.saturating_sub(1)),
            charges: sum(|trail| trail.charges),
            mischarged: sum(|trail| (trail.charges != usize::from(trail.committed)).into()),
        }
    }

    pub fn is_right(&self) -> bool {
        self.committed > 0 && self.lost + self.phantom + self.mischarged == 0
    }
}
