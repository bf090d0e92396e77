//! What a state database offers beyond the first release's tables.

use commitpost::sql::{Error, Statements};

use crate::db::Conn;

const SQL: Statements = Statements(include_str!("features.sql"));

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    pub stores_waits: bool,
    pub reads_spool: bool,
    pub writes_spool: bool,
}

impl Features {
    /// Asks the catalog, so that a database which has had no `init` since logs no errors.
    pub async fn of(conn: &mut Conn) -> Result<Self, Error> {
        let row = conn.row(SQL, "features", &[]).await?;
        Ok(Self {
            stores_waits: row.int(0)? == 1,
            reads_spool: row.int(1)? == 2,
            writes_spool: row.int(2)? == 2,
        })
    }

    /// Turns `{retry_at}` into that column, or into a null where there is none.
    pub(super) fn adapt(self, sql: &str) -> String {
        match self.stores_waits {
            true => sql.replace("{retry_at}", "retry_at"),
            false => sql.replace("{retry_at}", "nullif(0, 0)"),
        }
    }
}
