//! `rebuild` on an outbox that has been swapped: its rows are delivered from the table again.
//!
//! That waits until the stream has reached the request. The rows of the old table are only in the
//! binlog, and must not come after their successors in the new one (G3).

use std::time::Duration;

use commitpost_core::{Fault, Store};
use tokio::time::sleep;

use super::rows::Rows;
use crate::{
    source::mysql::binlog::{BinlogTail, Gtids},
    state::stored,
};

const NAME: &str = "mysql.rebuild";

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn request(store: &dyn Store, executed: &Gtids) -> Result<(), Fault> {
    stored::save(store, NAME, executed).await
}

/// The transactions that came before the request, if there is one.
pub(super) async fn requested(store: &dyn Store) -> Result<Option<Gtids>, Fault> {
    stored::load(store, NAME, "Delete it and run `commitpost rebuild`").await
}

pub(super) async fn forget(store: &dyn Store) -> Result<(), Fault> {
    stored::forget(store, NAME).await
}

/// Returns when the next term can carry a request out.
pub(super) async fn until_due(
    store: &dyn Store,
    tail: &BinlogTail<Rows>,
    is_requested: bool,
) -> Result<(), Fault> {
    loop {
        sleep(INTERVAL).await;
        if (is_requested || tail.has_swaps())
            && let Some(before) = requested(store).await?
            && tail.has_settled(&before).await?
        {
            return Ok(());
        }
    }
}
