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
use crate::db::{Call, CallKind, Calls, Conn, mysql};

const SQL: Statements = Statements(include_str!("rehearsal.sql"));

/// For each table whose every row must be in reach, why row security rules it out.
pub(crate) async fn row_security(
    conn: &mut Conn,
    tables: &[&str],
) -> Result<Vec<Option<String>>, Error> {
    let mut causes = vec![None; tables.len()];
    if conn.dialect() != Dialect::Postgres || tables.is_empty() {
        return Ok(causes);
    }
    let listed = [Dialect::Postgres.list(tables.iter().copied())];
    for row in conn.rows(SQL, "row_security", &listed).await? {
        let (user, at) = (row.text(0)?, row.int(1)? as usize);
        causes[at] = Some(format!(
            "row security can hide rows of {} from a write. Run ALTER ROLE {user} BYPASSRLS; or \
             give that user a policy for all rows and no restrictive one",
            tables[at]
        ));
    }
    Ok(causes)
}

/// Has the server plan a statement and check the user's rights, in the open transaction.
async fn statement(conn: &mut Conn, sql: &str, params: usize) -> Result<(), Error> {
    let flaws = statements(conn, &[(sql.to_owned(), params)]).await?;
    flaws.into_iter().flatten().next().map_or(Ok(()), Err)
}

/// The same for many, each with its number of parameters. Gives what is wrong with each.
pub(crate) async fn statements(
    conn: &mut Conn,
    all: &[(String, usize)],
) -> Result<Vec<Option<Error>>, Error> {
    let (dialect, mut calls) = (conn.dialect(), Vec::new());
    for (sql, params) in all {
        let nulls = vec![Value::Null; *params];
        match dialect {
            Dialect::Mysql => calls.push(Call::new(CallKind::Prepare, sql.as_str(), nulls)),
            Dialect::Sqlite => calls.push(Call::execute(format!("EXPLAIN {sql}"), nulls)),
            // After a plan that fails, the third call fails too, and the fourth undoes both.
            Dialect::Postgres => calls.extend([
                Call::script("SAVEPOINT rehearsal"),
                Call::query(format!("EXPLAIN (VERBOSE) {sql}"), nulls),
                Call::script("RELEASE rehearsal; SAVEPOINT rehearsal"),
                Call::script("ROLLBACK TO rehearsal; RELEASE rehearsal"),
            ]),
        }
    }
    let replies = conn.call_each(Calls::from_iter(calls)).await?.into_iter();
    if dialect != Dialect::Postgres {
        return Ok(replies.map(Result::err).collect());
    }
    let (mut flaws, mut sequences) = (Vec::new(), Vec::new());
    for (at, plan) in replies.skip(1).step_by(4).enumerate() {
        for line in plan.iter().flatten() {
            for rest in line.text(0)?.split("nextval('").skip(1) {
                let name = rest.split_once("'::regclass)").map(|(name, _)| name);
                let name = name.filter(|name| !name.contains('\''));
                sequences.extend(name.map(|name| (at, name.to_owned())));
            }
        }
        // Such as a domain that refuses NULL, which says nothing about real values.
        flaws.push(plan.err().filter(|error| error.kind != ErrorKind::Data));
    }
    // The right to a sequence is checked only when a value is drawn.
    let may_draw = SQL.get(dialect, "may_draw");
    let ask = |(_, name): &(usize, String)| Call::query(may_draw.as_str(), params![name]);
    let asked = Vec::from_iter(sequences.iter().map(ask));
    for (rows, (at, name)) in conn.query_all(asked).await?.iter().zip(sequences) {
        if rows.iter().any(|row| matches!(row.int(0), Ok(0))) {
            flaws[at].get_or_insert(denied(format!("permission denied for sequence {name}")));
        }
    }
    Ok(flaws)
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
        } else if let Some(cause) = row_security(conn, &[table]).await?.remove(0) {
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
