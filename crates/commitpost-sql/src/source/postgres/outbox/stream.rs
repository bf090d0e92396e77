//! One term on an outbox table: the slot's stream, and the fences behind it.

use std::time::Duration;

use async_trait::async_trait;
use commitpost::sql::Dialect;
use commitpost_core::{Fault, Reader};
use tokio::time::sleep;

use super::{SQL, fence::Fence, rows::Rows};
use crate::{
    db::{Conn, Database},
    source::{log_outbox::OutboxStream, outbox::readers::Registered, postgres::log::SlotTail},
};

/// The pause between one fence and the next.
const FENCE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct SlotStream {
    pub database: Database,
    pub table: String,
    /// As it was before the term.
    pub reader: Registered,
    pub tail: SlotTail<Rows>,
    pub drain_fence: Option<Fence>,
}

impl SlotStream {
    async fn record(&self, fence: &Fence) -> Result<(), Fault> {
        self.tail.check_tables().await?;
        fence
            .record(&self.database, &self.table, &self.reader.pipeline)
            .await
    }
}

#[async_trait]
impl OutboxStream for SlotStream {
    fn tail(&self) -> &dyn Reader {
        &self.tail
    }

    async fn keep_fencing(&self) -> Result<(), Fault> {
        // Even an empty outbox needs a fence, to end a switch from polling.
        let mut due = self.reader.polls;
        loop {
            sleep(FENCE_INTERVAL).await;
            if let Some(fence) = Fence::raise(&self.database, &self.reader.pipeline, due).await? {
                fence.until_firm(&self.database).await?;
                self.tail.catch_up().await?;
                self.record(&fence).await?;
                due = false;
            }
        }
    }

    async fn finish_drain(&self) -> Result<bool, Fault> {
        let has_drained = self.tail.has_drained();
        if let (true, Some(fence)) = (has_drained, &self.drain_fence) {
            self.record(fence).await?;
        }
        Ok(has_drained)
    }

    async fn until_visible(&self, transactions: Vec<u32>) -> Result<(), Fault> {
        let work = |mut conn: Conn| async move {
            let xids = [Dialect::Postgres.list(transactions)];
            while conn.row(SQL, "any_committing", &xids).await?.int(0)? != 0 {
                sleep(Duration::from_millis(50)).await;
            }
            Ok(())
        };
        self.database.with(work).await
    }
}
