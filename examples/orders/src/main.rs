//! One stream of events, and two projections that differ on purpose. See README.md.

mod shop;

use std::{fs, future::pending, io::Write};

use anyhow::{Result, ensure};
use commitpost_relay::Relay;
use rusqlite::Connection;

const PROJECTIONS: &str = "
    CREATE TABLE order_view (id TEXT PRIMARY KEY, status, total);
    CREATE TABLE ledger (entry INTEGER PRIMARY KEY, order_id, reason, amount)";

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::env::set_current_dir(&folder)?;
    let mut db = create("shop.db", shop::TABLES)?;
    let reports = create("reports.db", PROJECTIONS)?;

    let placed = shop::place(&mut db, "A", 1200)?;
    let confirmed = shop::confirm(&mut db, placed)?;
    let again = shop::confirm(&mut db, placed).err();
    let again = again.and_then(|error| error.downcast().ok());
    ensure!(matches!(again, Some(commitpost::Error::VersionConflict)));
    println!("Two clerks confirm order A from the same version. The second gets a conflict.");
    shop::add_item(&mut db, confirmed, 300)?;
    let mistake = shop::place(&mut db, "B", 99)?;
    shop::delete(&mut db, mistake)?;

    Relay::from_toml(include_str!("../relay.toml"))?
        .drain(pending())
        .await?;
    let published = fs::read_to_string("published.jsonl")?;
    let mut events: Vec<_> = published.lines().collect();
    events.sort_by_key(|event| !event.contains("OrderDeleted"));
    let (lost, rest): (Vec<_>, Vec<_>) = events.iter().partition(|e| e.contains("OrderConfirmed"));

    println!("\nA's confirmation is lost on the way, and B's deletion overtakes its placing.");
    consume(&rest).await?;
    show(&reports, "A confirmed 1500", "")?;
    println!(
        "A later state repaired the view, and B stays deleted. The ledger waits for its entry."
    );

    println!("\nThe confirmation is sent again, and so is all the rest.");
    consume(&[lost, rest].concat()).await?;
    show(
        &reports,
        "A confirmed 1500",
        "A OrderConfirmed 1200, A ItemAdded 300",
    )
}

/// What `commitpost init` does, and the application's own tables.
fn create(file: &str, tables: &str) -> Result<Connection> {
    let db = Connection::open(file)?;
    let ours = commitpost::testing::sqlite_schema();
    db.execute_batch(&format!("PRAGMA journal_mode = WAL; {ours} {tables}"))?;
    Ok(db)
}

async fn consume(events: &[&str]) -> Result<()> {
    let mut queue = fs::File::options()
        .create(true)
        .append(true)
        .open("arrived.jsonl")?;
    writeln!(queue, "{}", events.join("\n"))?;
    let consumer = Relay::from_toml(include_str!("../projections.toml"))?;
    Ok(consumer.drain(pending()).await?)
}

/// Prints both projections, which must be as expected.
fn show(reports: &Connection, view: &str, ledger: &str) -> Result<()> {
    for (table, columns, expected) in [
        ("order_view", "id, status, total", view),
        ("ledger", "order_id, reason, amount", ledger),
    ] {
        let select = format!("SELECT concat_ws(' ', {columns}) FROM {table} ORDER BY rowid");
        let mut select = reports.prepare(&select)?;
        let rows = select.query_map([], |row| row.get::<_, String>(0))?;
        let rows = rows.collect::<Result<Vec<_>, _>>()?.join(", ");
        println!("  {table:<10}  [{rows}]");
        ensure!(rows == expected, "{table} should be [{expected}]");
    }
    Ok(())
}

#[test]
fn the_story_holds() -> Result<()> {
    main()
}
