//! Limits on how long a server may be silent.

use std::{pin::pin, time::Duration};

use commitpost::sql::{Error, ErrorKind};
use tokio::time::{Instant, timeout};

use super::net::Meter;

/// How often a wait looks whether bytes are crossing.
const LOOK: Duration = Duration::from_millis(200);

/// Fewer bytes than this, such as a short request or a notice, are no transfer.
const SIGN_OF_LIFE: usize = 4096;

const LONGEST_TRANSFER: Duration = Duration::from_mins(10);

tokio::task_local! {
    /// Counts the long transfers of the work inside [`timeout_between_transfers`].
    static TRANSFERS: Meter;
}

/// For work whose requests and answers are small.
pub async fn within<T>(
    deadline: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let result = timeout(deadline, work).await;
    result.map_err(|_| silence(deadline))?
}

/// Gives work on one connection as long as it needs, while bytes keep crossing that connection.
pub async fn unless_silent<T>(
    meter: &Meter,
    deadline: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let result = until_silent(meter, deadline, work).await;
    result.ok_or_else(|| silence(deadline))?
}

/// A timeout that starts anew as long as a statement of `work` is in a long transfer. None if it
/// runs out. A handler can keep bytes crossing for ever, so there is a limit to that too.
pub async fn timeout_between_transfers<T>(
    deadline: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    let meter = Meter::default();
    let work = TRANSFERS.scope(meter.clone(), Box::pin(work));
    let longest = deadline.saturating_add(LONGEST_TRANSFER);
    let ended = timeout(longest, until_silent(&meter, deadline, work)).await;
    ended.ok().flatten()
}

async fn until_silent<T>(
    meter: &Meter,
    deadline: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    let mut work = pin!(work);
    let (mut seen, mut heard) = (meter.bytes(), Instant::now());
    loop {
        let left = deadline.saturating_sub(heard.elapsed());
        if let Ok(output) = timeout(left.min(LOOK), &mut work).await {
            return Some(output);
        }
        let moved = meter.since(seen);
        if moved >= SIGN_OF_LIFE {
            (seen, heard) = (meter.bytes(), Instant::now());
            TRANSFERS.try_with(|outer| outer.received(moved)).ok();
        } else if heard.elapsed() >= deadline {
            return None;
        }
    }
}

fn silence(deadline: Duration) -> Error {
    let text = format!("no answer within {deadline:?}");
    Error::new(ErrorKind::Unavailable, text)
}
