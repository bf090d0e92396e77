//! Counts what crosses a connection, for those who wait on it from another task.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

/// Clones share their counts.
#[derive(Clone, Default)]
pub(crate) struct Meter(Arc<Counts>);

#[derive(Default)]
struct Counts {
    bytes: AtomicUsize,
    is_unanswered: AtomicBool,
}

impl Meter {
    /// In both directions.
    pub(crate) fn bytes(&self) -> usize {
        self.0.bytes.load(Relaxed)
    }

    /// The bytes that have crossed since [`Meter::bytes`] gave `earlier`.
    pub(crate) fn since(&self, earlier: usize) -> usize {
        self.bytes().wrapping_sub(earlier)
    }

    /// Whether nothing has come since we last sent something.
    pub(crate) fn is_unanswered(&self) -> bool {
        self.0.is_unanswered.load(Relaxed)
    }

    pub(crate) fn received(&self, bytes: usize) {
        self.0.bytes.fetch_add(bytes, Relaxed);
        self.0.is_unanswered.store(false, Relaxed);
    }

    pub(crate) fn sent(&self, bytes: usize) {
        self.0.bytes.fetch_add(bytes, Relaxed);
        self.0.is_unanswered.store(true, Relaxed);
    }
}
