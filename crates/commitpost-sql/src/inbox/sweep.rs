//! Removes the rows below a table's floor, by handing the effect a delete for each.
//!
//! It takes many transactions, so the event that raised the floor is answered `Durable` only after
//! the last. If the sweep is interrupted, the event comes again and the sweep is repeated.

use std::{sync::Arc, time::Instant};

use commitpost_core::Event;

use super::sink::{Failure, InboxSink, SHIFT};
use crate::capture::{Outline, removal};

impl InboxSink {
    /// Says whether it got to the end within one call's time.
    pub(super) async fn sweep(&self, floor: &Event) -> Result<bool, Failure> {
        if floor.version.is_none() {
            return Ok(true);
        }
        let outline: Outline = serde_json::from_slice(&floor.data).map_err(|error| {
            Failure::Events(
                Vec::new(),
                format!("it does not describe its table: {error}"),
            )
        })?;
        let (inbox, started) = (&self.options.inbox, Instant::now());
        let mut paused = self.sweeping.lock().await;
        let resumed = paused.take().filter(|(id, _)| *id == floor.id);
        let mut next = Some(resumed.map(|(_, subject)| subject).unwrap_or_default());
        while let Some(from) = next {
            if started.elapsed() > SHIFT {
                *paused = Some((floor.id.clone(), from));
                return Ok(false);
            }
            let mut conn = self.begin().await?;
            let swept = inbox.sweep(&mut conn, floor, &from, self.stride()).await;
            let swept = swept.map_err(|error| self.ours(error))?;
            let deletes = swept
                .gone
                .iter()
                .filter_map(|subject| removal(floor, &outline, subject));
            self.finish(conn, deletes.map(Arc::new).collect()).await?;
            next = swept.next;
        }
        let mut conn = self.begin().await?;
        let last = async {
            if inbox.is_swept_bare(&mut conn, floor).await? {
                self.effect().empty(&mut conn, floor).await?;
            }
            conn.commit().await
        };
        last.await.map_err(|error| self.theirs(error, Vec::new()))?;
        Ok(true)
    }
}
