//! Finds the rows that seem to differ.
//!
//! Neither side's order is taken for the other's. Each is read in its own, and its keys are looked up
//! in the other. Where both sort alike, a range whose digests agree is not read at all.

use std::collections::HashSet;

use commitpost::sql::{Dialect, Row};
use commitpost_core::Fault;

use super::{
    judge::Judge,
    pair::TablePair,
    side::{KeyRange, Pages, Width},
};
use crate::sink::mirror::value::ValueKind;

impl TablePair<'_> {
    pub async fn scan(&self, judge: &mut Judge<'_>) -> Result<(), Fault> {
        let mut after = None;
        // Digests are given up when more ranges have proved equal in spite of them than by them.
        let mut credit = if self.sorts_alike() { 2 } else { 0 };
        while credit > 0 {
            let range = self.source.range_after(after).await?;
            match tokio::try_join!(self.source.digest(&range), self.copy.digest(&range))? {
                (Some(source), Some(copy)) if source == copy => {
                    judge.audit.rows += source.0;
                    credit += 1;
                }
                _ => credit -= i64::from(self.compare(&range, judge).await? == 0),
            }
            after = range.last;
            if after.is_none() {
                return judge.finish().await;
            }
        }
        self.compare(&KeyRange { after, last: None }, judge).await?;
        judge.finish().await
    }

    fn sorts_alike(&self) -> bool {
        let (source, copy) = (&self.source.table, &self.copy.table);
        copy.dialect != Dialect::Sqlite
            && source.key.iter().zip(&copy.key).all(|(&from, &to)| {
                let (from, to) = (&source.columns[from], &copy.columns[to]);
                (from.kind, to.kind) == (ValueKind::Integer, ValueKind::Integer)
                    || (source.dialect, &from.declared) == (copy.dialect, &to.declared)
            })
    }

    /// Returns how many rows seemed to differ.
    async fn compare(&self, range: &KeyRange, judge: &mut Judge<'_>) -> Result<usize, Fault> {
        let (mut pages, mut suspects) = (Pages::of(range), 0);
        while pages.range.is_some() {
            let rows = self.source.page(&mut pages, Width::Whole).await?;
            let rows = rows.iter().map(|row| self.source_row(row));
            let rows = rows.collect::<Result<Vec<_>, _>>()?;
            let held = self.in_copy(rows.iter().map(|(name, _)| name)).await?;
            judge.audit.rows += rows.len() as u64;
            for (name, cells) in rows {
                if held.get(&name.key) != Some(&cells) {
                    suspects += 1;
                    judge.suspect(name).await?;
                }
            }
        }
        let mut pages = Pages::of(range);
        while pages.range.is_some() && !judge.case.shared {
            let rows = self.copy.page(&mut pages, Width::Key).await?;
            let names = Vec::from_iter(rows.iter().map(|row| self.copy_name(row)));
            let keys = Vec::from_iter(names.iter().map(|name| &name.in_source[..]));
            let mut known = HashSet::new();
            let note = |row: &Row| {
                let key = self.sent(&self.key_event(&row.0), &self.captured.table().key, &row.0)?;
                known.insert(self.copy.table.key_of(&key));
                Ok(())
            };
            self.source.lookup(&keys, Width::Key, note).await?;
            for mut name in names.into_iter().filter(|name| !known.contains(&name.key)) {
                suspects += 1;
                name.subject = self.key_event(&name.in_source).subject;
                judge.suspect(name).await?;
            }
        }
        Ok(suspects)
    }
}
