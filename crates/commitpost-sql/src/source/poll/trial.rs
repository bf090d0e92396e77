//! Makes the calls of a polling relay without changing anything, to find out whether they work.

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Executor, Statements, Value},
};
use commitpost_core::BUCKETS;

use super::queries::Queries;
use crate::{
    db::{
        Conn,
        policies::{self, Command},
    },
    source::outbox::Layout,
};

const SQL: Statements = Statements(include_str!("trial.sql"));

/// A lease that holds no bucket, and so is never lost.
fn no_lease() -> Vec<Value> {
    params!["", "", 0, 0].into()
}

/// Fails if rows could be published but the statement that marks them is refused.
pub(super) async fn settle_nothing(conn: &mut Conn, queries: &Queries) -> Result<(), Error> {
    settle(conn, queries, None).await
}

async fn settle(conn: &mut Conn, queries: &Queries, id: Option<&Value>) -> Result<(), Error> {
    let mut params = no_lease();
    params.push(conn.dialect().list(id.cloned()));
    conn.execute(&queries.settle, &params).await.map(drop)
}

/// For `doctor`: scans, vouches, marks and prunes.
pub(super) async fn rehearse(
    conn: &mut Conn,
    layout: &Layout,
    queries: &Queries,
) -> Result<(), Error> {
    let dialect = conn.dialect();
    let nothing = || dialect.list([0; 0]);
    let params = params![nothing(), dialect.list(0..BUCKETS), nothing(), 1];
    let first = conn.query(&queries.scan, &params).await?.pop();
    conn.execute(&queries.vouch, &no_lease()).await?;
    settle_nothing(conn, queries).await?;
    let joining = ["insert", "update", "delete"].map(|write| (write, "commitpost.outbox_readers"));
    let pruning = layout.own.then_some(("delete", "commitpost.outbox"));
    for (write, table) in joining.into_iter().chain(pruning) {
        let sql = SQL
            .get(dialect, write)
            .replace("{table}", &dialect.render(table));
        conn.execute(&sql, &[]).await?;
    }
    match first {
        Some(row) => mark_and_undo(conn, layout, queries, &queries.split(layout, row)?.id).await,
        None => Ok(()),
    }
}

/// Only a real row shows whether a mark has its effect.
async fn mark_and_undo(
    conn: &mut Conn,
    layout: &Layout,
    queries: &Queries,
    id: &Value,
) -> Result<(), Error> {
    let dialect = conn.dialect();
    let name = layout.catalog_name(dialect);
    if conn.row(SQL, "can_roll_back", &name).await?.int(0)? == 0 {
        return Ok(());
    }
    conn.begin().await?;
    // PostgreSQL stamps the row with this statement's number for good. As the transaction's first
    // write it has the lowest, so the row stays the first among its ties.
    settle(conn, queries, Some(id)).await?;
    if dialect == Dialect::Postgres {
        conn.script("SET CONSTRAINTS ALL IMMEDIATE").await?;
    }
    let ids = [dialect.list([id.clone()])];
    let stayed = conn.query(&queries.still_pending, &ids).await?;
    conn.rollback().await?;
    match stayed.is_empty() {
        true => Ok(()),
        false => Err(futile(layout, queries)),
    }
}

/// The error for a row that is still pending after it was marked or deleted.
pub(super) fn futile(layout: &Layout, queries: &Queries) -> Error {
    let (act, statement) = match queries.deletes {
        true => ("deleting", "DELETE"),
        false => ("marking", "UPDATE"),
    };
    let text = format!(
        "{act} a delivered row of {} has no effect, so its event would be sent again and again. \
         Change the trigger, rule or view that cancels or undoes the relay's {statement}, or name \
         a column that identifies a row with columns = {{ id = \"NAME\" }}",
        layout.table
    );
    Error::new(ErrorKind::Statement, text)
}

/// Refuses row security that could hide a row from a scan, a mark or pruning.
pub(super) async fn check_policies(
    conn: &mut Conn,
    layout: &Layout,
    queries: &Queries,
) -> Result<(), Error> {
    let commands: &[_] = match (layout.own, queries.deletes) {
        (true, _) => &[Command::Select, Command::Update, Command::Delete],
        (false, true) => &[Command::Select, Command::Delete],
        (false, false) => &[Command::Select, Command::Update],
    };
    policies::check(conn, &layout.table, commands).await
}
