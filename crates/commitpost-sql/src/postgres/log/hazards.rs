//! What can be done to a table that leaves its rows out of the log, or that makes a publication
//! break the application's writes (G9). None of it shows in the stream, so the catalog is asked.

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Row},
};
use commitpost_core::{Fault, Store};

use super::{Needs, SQL, Slot, checkpoint::Checkpoint, publication};
use crate::Conn;

pub struct Hazard {
    /// As in [`Needs::tables`].
    pub table: String,
    /// What is wrong with it, and the fix.
    pub flaw: String,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Unlogged,
    Inherited,
    /// The server refuses its updates and deletes while they are published.
    Unwritable,
}

impl Hazard {
    /// `updates` says whether updates and deletes are published.
    pub async fn find(
        conn: &mut Conn,
        tables: &[String],
        updates: bool,
    ) -> Result<Vec<Self>, Error> {
        let about = params![Dialect::Postgres.list(tables), updates];
        let rows = conn.rows(SQL, "hazards", &about).await?;
        rows.iter().map(Self::read).collect()
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let (table, part) = (row.text(0)?.to_owned(), row.text(1)?);
        let breaks = "so the application's updates and deletes fail while it is published";
        let (kind, flaw) = match row.text(2)? {
            "unlogged" => (
                Kind::Unlogged,
                format!("it is not logged. Run ALTER TABLE {part} SET LOGGED;"),
            ),
            "inherited" => (
                Kind::Inherited,
                format!(
                    "other tables inherit from it, such as {part}, and the log does not give their \
                     rows as its own. Use PARTITION BY, or move those rows to {table} and drop {part}"
                ),
            ),
            "unidentified" => (
                Kind::Unwritable,
                format!(
                    "{part} has no usable replica identity, {breaks}. Give it a primary key, and \
                     run ALTER TABLE {part} REPLICA IDENTITY DEFAULT;"
                ),
            ),
            "virtual" => (
                Kind::Unwritable,
                format!(
                    "{part} has REPLICA IDENTITY FULL and a virtual generated column, {breaks}. \
                     Make the column STORED, or with a primary key run ALTER TABLE {part} REPLICA \
                     IDENTITY DEFAULT;"
                ),
            ),
            other => return Err(Error::new(ErrorKind::Statement, other)),
        };
        Ok(Self { table, flaw, kind })
    }

    pub fn breaks_writes(&self) -> bool {
        self.kind == Kind::Unwritable
    }
}

impl std::fmt::Display for Hazard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cannot read {} from the log: {}", self.table, self.flaw)
    }
}

impl Slot {
    pub(super) async fn hazards(&self, needs: &Needs) -> Result<Vec<Hazard>, Fault> {
        let work = |mut conn: Conn| async move {
            Hazard::find(&mut conn, &needs.tables, needs.has_updates()).await
        };
        self.database.with(work).await
    }

    /// Comes before any refusal of the tables that the pipeline has been reading. It records a gap
    /// where changes are being missed, which would leave no trace once the table is mended. And it
    /// takes a table out of our publication if that is what makes the application's writes fail.
    pub async fn contain_hazards(&self, store: &dyn Store, needs: &Needs) -> Result<(), Fault> {
        let Some(mut stored) = Checkpoint::load(store).await? else {
            return Ok(());
        };
        let mut hazards = self.hazards(needs).await?;
        hazards.retain(|hazard| {
            hazard.kind != Kind::Inherited && stored.stamp.tables.contains_key(&hazard.table)
        });
        if hazards.iter().any(|hazard| hazard.kind == Kind::Unlogged) {
            stored.stamp.id.clear();
            stored.save(store).await?;
        }
        let name = &stored.publication;
        for Hazard { table, .. } in hazards.iter().filter(|hazard| hazard.breaks_writes()) {
            let is_that = |member: &str| member == table;
            let work = |mut conn: Conn| async move {
                publication::withdraw(&mut conn, name, is_that).await
            };
            if !self.database.with(work).await?.is_empty() {
                tracing::warn!(
                    "took {table} out of the publication {name}, so that the application can write \
                     to it. Mend the table. {}",
                    needs.repair
                );
            }
        }
        Ok(())
    }
}
