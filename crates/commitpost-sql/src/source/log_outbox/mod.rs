//! `mode = "log"` on an outbox, for any database that has a log.
//!
//! No committed row is skipped (G2), since each is either in the log after the stored position or
//! in the table when that position is new. The position is stored together with the fact that the
//! table's rows are due, and those go out first, as the [`Backlog`]. A row that is in both comes
//! twice, in order each time (G3).
//!
//! If the log is lost, our own outbox still has every unsettled row (G6). The pipeline joins the
//! table's readers before it takes a position, and pruning goes no further than a reader's fence:
//! an id up to which the database has shown that all is settled. A user's table has no such promise,
//! so there a lost log stops the pipeline.
//!
//! A database supplies an [`OutboxLog`], an [`OutboxStream`] for each term, and a [`TableScan`].

mod after_ack;
mod backlog;
mod events;
mod log;
mod reader;
mod source;

pub use backlog::{Backlog, DueRows, ScanSql, TableScan};
pub use events::RowEvents;
pub use log::{Outbox, OutboxLog, OutboxStream};
pub use source::LogOutbox;
