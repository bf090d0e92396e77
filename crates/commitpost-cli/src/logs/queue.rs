//! Writes log lines from a thread of its own, so that a full pipe cannot stop delivery.
//!
//! tracing-appender does much the same, but prints to standard output when it cannot flush, and
//! that may be a sink.

use std::{
    io::{self, Write},
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Sender, SyncSender},
    },
    thread,
    time::Duration,
};

use crate::progress;

const LINES: usize = 1024;
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

enum WriterJob {
    Write(Vec<u8>),
    Confirm(Sender<()>),
}

static DROPPED: AtomicU64 = AtomicU64::new(0);

static JOBS: LazyLock<SyncSender<WriterJob>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::sync_channel(LINES);
    thread::spawn(move || {
        for job in jobs {
            match job {
                WriterJob::Write(line) => progress::write_above(&line),
                WriterJob::Confirm(waiting) => drop(waiting),
            }
        }
    });
    sender
});

/// Takes a whole line at a time, and drops it if the queue is full.
pub struct LineQueue;

impl Write for LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if JOBS.try_send(WriterJob::Write(line.to_vec())).is_err() {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Logs how many lines were dropped. If that line is dropped too, they stay counted.
pub fn report_dropped() {
    if let count @ 1.. = DROPPED.swap(0, Ordering::Relaxed) {
        tracing::error!("{count} log lines were dropped, since nothing was reading them");
        if DROPPED.load(Ordering::Relaxed) > 0 {
            DROPPED.fetch_add(count - 1, Ordering::Relaxed);
        }
    }
}

pub fn flush() {
    let (waiting, done) = mpsc::channel();
    thread::spawn(|| JOBS.send(WriterJob::Confirm(waiting)));
    let _ = done.recv_timeout(FLUSH_PATIENCE);
}
