//! Waiting on conditions.

use std::time::{Duration, Instant};

/// How long a test waits for anything. It is generous because only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Returns once `holds` is true, and panics naming `what` if that takes over [`PATIENCE`].
pub async fn eventually(what: &str, holds: impl AsyncFnMut() -> bool) {
    eventually_within(PATIENCE, what, holds).await;
}

/// [`eventually`] with a limit of its own.
pub async fn eventually_within(limit: Duration, what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        let waited = started.elapsed();
        assert!(waited < limit, "waited {limit:?} in vain until {what}");
        let pause = (waited / 10).clamp(Duration::from_millis(5), Duration::from_millis(200));
        tokio::time::sleep(pause).await;
    }
}
