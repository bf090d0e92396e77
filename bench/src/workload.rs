//! The database and the events that the benchmarks share.

use std::time::Duration;

use commitpost_testkit::{Postgres, Proxy, tokio_postgres::Client};

use crate::relay::Relay;

/// Durable commits, and room enough that no checkpoint falls into a run.
pub const SETTINGS: &[&str] = &[
    "fsync = on",
    "shared_buffers = 1GB",
    "max_wal_size = 8GB",
    "checkpoint_timeout = 60min",
];

/// A server with commitpost's tables and those of `workload.sql`.
pub async fn postgres() -> (Postgres, Client) {
    let postgres = Postgres::with(SETTINGS).await;
    Relay::new("").run(&["init", &postgres.url()]).await;
    let client = postgres.client().await;
    let schema = include_str!("workload.sql");
    client.batch_execute(schema).await.unwrap();
    (postgres, client)
}

/// A link with delay to a server on loopback. It runs on this thread, which must not block meanwhile.
pub async fn link(port: u16, millis_each_way: u64) -> Proxy {
    let link = Proxy::new(port).await;
    link.delay(Duration::from_millis(millis_each_way));
    link
}

/// For the server of [`postgres`] at its own port or at a link's.
pub fn postgres_url(port: u16) -> String {
    format!("postgres://postgres@127.0.0.1:{port}/postgres")
}

/// Commits events of 256 bytes to the outbox, 100 a transaction, over `keys` keys in turn.
pub async fn fill_outbox(client: &Client, events: usize, keys: usize) {
    let fill = format!("CALL fill_outbox({events}, {keys})");
    client.batch_execute(&fill).await.unwrap();
    settle(client).await;
}

/// Does now the upkeep that would otherwise fall into the measurement.
pub async fn settle(client: &Client) {
    for upkeep in ["VACUUM ANALYZE", "CHECKPOINT"] {
        client.batch_execute(upkeep).await.unwrap();
    }
}
