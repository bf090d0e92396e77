//! For `doctor`: makes a database sink's calls as its user, and leaves no data changed.

use std::sync::Arc;

use commitpost::{
    Version,
    inbox::Policy,
    params,
    sql::{Dialect, Error, ErrorKind, Executor, Statements, Value},
};
use commitpost_core::{Event, Finding};

use super::InboxOptions;
use crate::db::{Conn, mysql};

const SQL: Statements = Statements(include_str!("rehearsal.sql"));

/// Why row security rules out a table whose every row must be in reach.
pub(crate) async fn row_security(conn: &mut Conn, table: &str) -> Result<Option<String>, Error> {
    if conn.dialect() != Dialect::Postgres {
        return Ok(None);
    }
    let Some(row) = conn.rows(SQL, "row_security", &params![table]).await?.pop() else {
        return Ok(None);
    };
    let user = row.text(0)?;
    Ok(Some(format!(
        "row security can hide rows of {table} from a write. Run ALTER ROLE {user} BYPASSRLS; or \
         give that user a policy for all rows and no restrictive one"
    )))
}

/// Has the server plan a statement and check the user's rights, in the open transaction.
pub(crate) async fn statement(conn: &mut Conn, sql: &str, params: usize) -> Result<(), Error> {
    let nulls = vec![Value::Null; params];
    match conn.dialect() {
        Dialect::Mysql => conn.mysql().expect("it is MySQL").check(sql, params).await,
        Dialect::Sqlite => conn
            .execute(&format!("EXPLAIN {sql}"), &nulls)
            .await
            .map(drop),
        Dialect::Postgres => {
            conn.script("SAVEPOINT rehearsal").await?;
            let plan = match conn
                .query(&format!("EXPLAIN (VERBOSE) {sql}"), &nulls)
                .await
            {
                // Such as a domain that refuses NULL, which says nothing about real values.
                Err(error) if error.kind == ErrorKind::Data => {
                    return conn.script("ROLLBACK TO rehearsal").await;
                }
                plan => plan?,
            };
            // The right to a sequence is checked only when a value is drawn.
            for line in &plan {
                for rest in line.text(0)?.split("nextval('").skip(1) {
                    let name = rest.split_once("'::regclass)").map(|(name, _)| name);
                    let Some(name) = name.filter(|name| !name.contains('\'')) else {
                        continue;
                    };
                    if conn.row(SQL, "may_draw", &params![name]).await?.int(0)? == 0 {
                        return Err(denied(format!("permission denied for sequence {name}")));
                    }
                }
            }
            Ok(())
        }
    }
}

/// The same for a handler's statement, which may be of a kind that has no plan.
pub(super) async fn handler(conn: &mut Conn, sql: &str, params: usize) -> Result<(), Error> {
    let sql = super::template::without_preamble(conn.dialect(), sql);
    let (verb, rest) = sql.split_at(sql.find(|c: char| !c.is_alphabetic()).unwrap_or(sql.len()));
    match verb.to_ascii_lowercase().as_str() {
        "call" => {
            let name = rest.split('(').next().unwrap_or_default().trim();
            let named: Vec<_> = match conn.dialect() {
                Dialect::Mysql => {
                    let (database, routine) = mysql::names::table(name);
                    params![routine, database].into()
                }
                Dialect::Postgres | Dialect::Sqlite => params![name].into(),
            };
            match conn.row(SQL, "may_call", &named).await?.int(0)? {
                0 => Err(denied(format!(
                    "there is no procedure {name} that this user may EXECUTE"
                ))),
                _ => Ok(()),
            }
        }
        "select" | "insert" | "update" | "delete" | "merge" | "with" | "values" => {
            statement(conn, sql, params).await
        }
        _ => Ok(()),
    }
}

/// Row security on the tables that the open transaction's statements write to.
pub(super) async fn guarded_tables(conn: &mut Conn) -> Result<Vec<Finding>, Error> {
    let mut findings = Vec::new();
    if conn.dialect() != Dialect::Postgres {
        return Ok(findings);
    }
    for row in conn.rows(SQL, "guarded", &[]).await? {
        let (table, user) = (row.text(0)?, row.text(2)?);
        if row.int(1)? == 0 {
            findings.push(Finding::fail(format!(
                "row security lets this user change no row of {table}. Run ALTER ROLE {user} \
                 BYPASSRLS; or give that user a policy"
            )));
        } else if let Some(cause) = row_security(conn, table).await? {
            findings.push(Finding::warn(cause));
        }
    }
    Ok(findings)
}

/// Passes two trial events through the inbox, one to apply and one to park. The caller rolls back.
pub(super) async fn inbox(conn: &mut Conn, options: &InboxOptions) -> Result<(), Error> {
    let id = uuid::Uuid::new_v4().to_string();
    let mut sound = Event::new(&id, "urn:commitpost:doctor", "commitpost.doctor");
    (sound.subject, sound.time) = (Some(id.clone()), Some(jiff::Timestamp::MAX));
    (sound.version, sound.previous) = (Some(Version(1)), Some(Version(0)));
    let events = [sound, Event::malformed(id, Vec::new(), "a trial")].map(Arc::new);
    options.inbox.admit(conn, &events).await?;
    let prune = match options.policy {
        Policy::Latest => "prune_aggregates",
        _ => "prune_ids",
    };
    for name in [prune, "add_horizon", "raise_horizon", "restate", "unpark"] {
        let sql = SQL.get(conn.dialect(), name);
        statement(conn, &sql, 0).await?;
    }
    options.inbox.forget(conn, std::time::Duration::MAX).await?;
    Ok(())
}

fn denied(text: String) -> Error {
    Error::new(ErrorKind::Denied, text)
}
