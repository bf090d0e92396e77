//! The producer: each change to an order commits together with its event.

use commitpost::{blocking, outbox::NewEvent};
use rusqlite::{Connection, params};
use serde_json::json;

pub const TABLES: &str = "CREATE TABLE orders (id TEXT PRIMARY KEY, status, total, version)";

/// An order as someone read it.
#[derive(Clone, Copy)]
pub struct Order {
    pub id: &'static str,
    total: i64,
    version: i64,
}

pub fn place(db: &mut Connection, id: &'static str, total: i64) -> anyhow::Result<Order> {
    let version = 0;
    save(db, Order { id, total, version }, "OrderPlaced", "placed", 0)
}

pub fn confirm(db: &mut Connection, order: Order) -> anyhow::Result<Order> {
    save(db, order, "OrderConfirmed", "confirmed", order.total)
}

pub fn add_item(db: &mut Connection, mut order: Order, price: i64) -> anyhow::Result<Order> {
    order.total += price;
    save(db, order, "ItemAdded", "confirmed", price)
}

pub fn delete(db: &mut Connection, order: Order) -> anyhow::Result<()> {
    let tx = db.transaction()?;
    let event = NewEvent::new("order", order.id, "OrderDeleted").tombstone();
    blocking::enqueue(&tx, event.version(order.version + 1))?;
    tx.execute("DELETE FROM orders WHERE id = ?", [order.id])?;
    Ok(tx.commit()?)
}

/// The event claims the version after the one that was read. If someone else has changed the order
/// since, that fails with `VersionConflict`, and neither the row nor the event is written.
fn save(
    db: &mut Connection,
    mut order: Order,
    event_type: &str,
    status: &str,
    charged: i64,
) -> anyhow::Result<Order> {
    order.version += 1;
    let tx = db.transaction()?;
    let row = params![order.id, status, order.total, order.version];
    tx.execute("REPLACE INTO orders VALUES (?, ?, ?, ?)", row)?;
    let state = json!({ "status": status, "total": order.total, "charged": charged });
    let event = NewEvent::new("order", order.id, event_type).json(&state)?;
    blocking::enqueue(&tx, event.version(order.version))?;
    tx.commit()?;
    Ok(order)
}
