//! Moves scheduled events into the outbox. It needs no lease and no sink, so every relay does it.

use std::{
    convert::Infallible,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use commitpost::sql::{Error, ErrorKind};
use commitpost_core::Fault;
use commitpost_sql::{
    Database,
    source::scheduled::{Mover, Round, SqlTable},
};
use tokio::time::sleep;

use super::{Goal, LogThrottle, Run};

const INTERVAL: Duration = Duration::from_millis(250);

/// The interval after a failure, and while the table is missing or closed to this user.
const SLOW_INTERVAL: Duration = Duration::from_millis(750);

/// How long a drain waits for rows that are locked or refused.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);

impl Run {
    fn scheduling_database(&self) -> Option<&Database> {
        let database = self.pipeline.source_database.as_ref();
        database.filter(|_| self.pipeline.archived)
    }

    pub(super) async fn keep_moving_scheduled(&self) -> Infallible {
        let Some(database) = self
            .scheduling_database()
            .filter(|_| self.goal == Goal::Follow)
        else {
            return std::future::pending().await;
        };
        while !self.is_prepared.load(Relaxed) {
            sleep(INTERVAL / 10).await;
        }
        let (mut mover, mut throttle) = (Mover::default(), LogThrottle::default());
        let mut is_readable = false;
        loop {
            let began = Instant::now();
            let round = async {
                let mut table = SqlTable::new(database.connect().await?);
                is_readable = is_readable || table.may_be_readable().await?;
                match is_readable {
                    true => mover.round(&mut table, began).await.map(Some),
                    false => Ok(None),
                }
            };
            let rest = match round.await {
                Ok(Some(Round::Moved(_))) => continue,
                // A scan that walks past many waiting rows is slow.
                Ok(Some(Round::Idle | Round::Busy | Round::Stuck)) => INTERVAL.max(began.elapsed()),
                Ok(None) => SLOW_INTERVAL,
                Err(error) => {
                    is_readable = false;
                    if mover.has_seen_due_rows() && throttle.is_news(&error.message) {
                        warn(database, &error);
                    }
                    SLOW_INTERVAL
                }
            };
            sleep(rest).await;
        }
    }

    /// Before a drain. What cannot move is left for `status` to name, and the outbox is still drained.
    pub(super) async fn move_scheduled_for_drain(&self) -> Result<(), Fault> {
        let Some(database) = self
            .scheduling_database()
            .filter(|_| self.goal == Goal::Drain)
        else {
            return Ok(());
        };
        let mut mover = Mover::default();
        let work = async {
            let mut table = SqlTable::new(database.connect().await?);
            if !table.may_be_readable().await? {
                return Ok(());
            }
            mover = Mover::until(table.clock().await?);
            let mut progressed = Instant::now();
            loop {
                match mover.round(&mut table, Instant::now()).await? {
                    Round::Moved(0) => continue,
                    Round::Moved(_) => {
                        progressed = Instant::now();
                        continue;
                    }
                    Round::Busy => {}
                    Round::Idle if !mover.has_waiting_keys() => return Ok(()),
                    Round::Idle | Round::Stuck if progressed.elapsed() > DRAIN_PATIENCE => {
                        let text = "some that are due are locked or refused";
                        return Err(Error::new(ErrorKind::Data, text));
                    }
                    Round::Idle | Round::Stuck => {}
                }
                sleep(INTERVAL).await;
            }
        };
        match work.await {
            Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Contention) => {
                return Err(database.fault(error));
            }
            Err(error) if mover.has_seen_due_rows() => warn(database, &error),
            Ok(()) | Err(_) => {}
        }
        Ok(())
    }
}

fn warn(database: &Database, error: &Error) {
    tracing::warn!("{database}: cannot move scheduled events: {error}. See `commitpost status`");
}
