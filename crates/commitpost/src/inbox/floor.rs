//! Per-table version floors, which `latest` keeps for raw changes (G7).
//!
//! A truncate, or the end of a rebuild, says that every row of a table with a lower version is gone.
//! That version is the table's floor, and is kept as an aggregate of its own. Whoever judges a row
//! locks the floor after the row's aggregate. So once a floor has committed, nothing below it is
//! being applied or ever will be, and the rows below it can be removed at leisure.

use commitpost_core::change;

use super::{
    Inbox, Policy, rule,
    tables::{self, Aggregate, aggregate},
};
use crate::{
    Event, params,
    sql::{Error, Executor},
};

/// The aggregate type under which floors are kept.
pub const FLOOR: &str = "commitpost.floor";
const SCHEMA: &str = "commitpost.schema";

/// The aggregates that one step of a sweep looks at.
const PAGE: usize = 2000;

/// One step of a sweep, which forgets the rows of a table that are below its floor.
#[derive(Debug, Default)]
pub struct Swept {
    /// The subjects of rows that are to be removed in this transaction.
    pub gone: Vec<String>,
    /// Where the next step starts, unless this was the last.
    pub next: Option<String>,
}

pub(super) fn is_about_table(policy: Policy, event: &Event) -> bool {
    policy == Policy::Latest && change::is_about_table(event)
}

/// The aggregate whose version an event advances.
pub(super) fn own(policy: Policy, event: &Event) -> Aggregate {
    let (kind, id) = aggregate(event);
    match is_about_table(policy, event) {
        true if change::raises_floor(event) => (FLOOR.to_owned(), kind),
        true => (SCHEMA.to_owned(), kind),
        false => (kind, id),
    }
}

/// The aggregate of the whole table that bears on an event. It is locked after any row's.
pub(super) fn shared(policy: Policy, event: &Event) -> Option<Aggregate> {
    let is_raw = change::is_about_row(event) || change::is_about_table(event);
    let is_judged = policy == Policy::Latest && is_raw && rule::flaw(policy, event).is_none();
    is_judged.then(|| match change::is_about_table(event) {
        true => own(policy, event),
        false => (FLOOR.to_owned(), aggregate(event).0),
    })
}

impl Inbox {
    /// Forgets up to `limit` rows below a floor that has committed, from the subject `from` on.
    #[doc(hidden)]
    pub async fn sweep(
        &self,
        db: &mut impl Executor,
        floor: &Event,
        from: &str,
        limit: usize,
    ) -> Result<Swept, Error> {
        let (mut tables, (table, _)) = (self.tables(db), aggregate(floor));
        let page = params![&table, from, PAGE as i64 + 1];
        let (mut stale, mut swept) = (Vec::new(), Swept::default());
        for (index, row) in tables.read("subjects", &page).await?.iter().enumerate() {
            let (subject, version) = (row.text(0)?.to_owned(), tables::version(row, 1)?);
            if index == PAGE || swept.gone.len() == limit {
                swept.next = Some(subject);
                break;
            }
            if version < floor.version {
                let is_live = version.is_some() && row.opt_int(2)?.is_none();
                swept.gone.extend(is_live.then(|| subject.clone()));
                stale.push((table.clone(), subject));
            }
        }
        let mut stale = tables.lock(stale).await?;
        stale.retain(|_, version| *version < floor.version);
        swept
            .gone
            .retain(|subject| stale.contains_key(&(table.clone(), subject.clone())));
        if !stale.is_empty() {
            let subjects = tables
                .db
                .dialect()
                .list(stale.into_keys().map(|(_, id)| id));
            tables.change("sweep", &params![&table, subjects]).await?;
        }
        Ok(swept)
    }

    /// Whether the consumer knows of no row of a floor's table, nor will in this transaction.
    #[doc(hidden)]
    pub async fn is_swept_bare(
        &self,
        db: &mut impl Executor,
        floor: &Event,
    ) -> Result<bool, Error> {
        let mut tables = self.tables(db);
        tables.lock(vec![own(self.policy, floor)]).await?;
        let first = params![aggregate(floor).0, "", 1];
        Ok(tables.read("subjects", &first).await?.is_empty())
    }
}
