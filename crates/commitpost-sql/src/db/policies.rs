//! Refuses PostgreSQL's row security that would hide rows from us.
//!
//! A policy hides rows in silence, so a table full of events would look empty and a mark would
//! change nothing. The catalog is asked, since `row_security = off` would also refuse a role whose
//! policy lets everything through, and would reach into users' triggers.

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Statements},
};

use super::Conn;

const SQL: Statements = Statements(include_str!("policies.sql"));

/// A command, as `pg_policy` spells it.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Command {
    Select = b'r',
    Insert = b'a',
    Update = b'w',
    Delete = b'd',
}

/// Checks leases, positions, parked events and the inbox.
pub(crate) async fn check_bookkeeping(conn: &mut Conn) -> Result<(), Error> {
    use Command::{Delete, Insert, Select, Update};
    refuse(conn, None, &[Select, Insert, Update, Delete]).await
}

/// Checks that the commands reach every row of a table. Other databases have no row security.
pub(crate) async fn check(conn: &mut Conn, table: &str, commands: &[Command]) -> Result<(), Error> {
    if conn.postgres().is_none() {
        return Ok(());
    }
    match conn.row(SQL, "is_view", &params![table]).await?.int(0)? {
        0 => refuse(conn, Some(table), commands).await,
        _ => refuse_view(conn, table).await,
    }
}

/// The server knows best whose policies apply behind a view, so here any policy is refused.
async fn refuse_view(conn: &mut Conn, view: &str) -> Result<(), Error> {
    let read = format!("SELECT FROM {view} LIMIT 0");
    conn.script(&read).await?;
    // The statements of one script are one transaction.
    let strict = format!("SELECT set_config('row_security', 'off', true); {read}");
    conn.script(&strict)
        .await
        .map_err(|error| match error.kind {
            ErrorKind::Denied => {
                let text = format!(
                    "row security could hide rows of the view {view} ({error}). Run ALTER ROLE ... \
                 BYPASSRLS for its owner or, if it has security_invoker, for the URL's user"
                );
                Error::new(ErrorKind::Statement, text)
            }
            _ => error,
        })
}

async fn refuse(conn: &mut Conn, table: Option<&str>, commands: &[Command]) -> Result<(), Error> {
    if conn.postgres().is_none() {
        return Ok(());
    }
    let letters = commands.iter().map(|&it| char::from(it as u8).to_string());
    let params = params![table, Dialect::Postgres.list(letters)];
    let rows = conn.rows(SQL, "restricted", &params).await?;
    let Some(first) = rows.first() else {
        return Ok(());
    };
    let tables: Result<Vec<_>, _> = rows.iter().map(|row| row.text(0)).collect();
    let (tables, table, role) = (tables?.join(", "), first.text(0)?, first.text(1)?);
    let text = format!(
        "row security keeps the role {role} from seeing or changing some rows of {tables}. Run \
         ALTER ROLE {role} BYPASSRLS; or give it a policy that hides nothing: CREATE POLICY \
         commitpost ON {table} TO {role} USING (true);"
    );
    Err(Error::new(ErrorKind::Statement, text))
}
