//! Whether a write that was logged as a statement, without its rows, can have changed a watched
//! table. Reading goes on only if it cannot (G6).
//!
//! The statement's text gives the tables that it writes and the routines that it calls. The catalog
//! gives what those lead to: triggers, the tables behind views, routines' bodies and foreign keys'
//! cascades. Whatever is missing there, or hidden from this user, may lead anywhere. The catalog
//! shows the present, so it counts only if no later transaction has dropped or replaced what was
//! looked up in it.
//!
//! A relay's user cannot be expected to see into other applications' databases. So a statement that
//! has no known tie to a watched database is passed with a warning where its trail ends in one.

use std::collections::BTreeSet;

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Row, Statements},
};
use commitpost_core::Fault;

use super::{
    Commit, Gtids, RowAction, Server, Watched,
    ahead::Ahead,
    effects::{StatementEffect, effects},
    grants,
    words::{QualifiedName, tokens},
};
use crate::db::Conn;

const SQL: Statements = Statements(include_str!("reach.sql"));

/// The engines whose tables are only a way into other tables.
const FORWARDING: [&str; 4] = ["mrg_myisam", "federated", "connect", "spider"];

/// The server's answers to a call of a stored function: it is missing, forbidden, or takes arguments.
const STORED_FUNCTION: [&str; 4] = ["1305", "1630", "1370", "1318"];

const REMEMBERED: usize = 16;

/// A write that came without its rows.
pub(super) struct StatementWrite {
    /// The session's default.
    pub database: String,
    pub sql: String,
    /// Whether it ran in a watched table's database, names one, or is known to have used one.
    pub is_near: bool,
}

#[derive(Default)]
pub(super) struct Reach {
    /// Of recent statements that were harmless, each with its `is_near`.
    harmless: Vec<(BTreeSet<StatementEffect>, bool)>,
    ahead: Option<Ahead>,
}

impl Reach {
    /// Called at every statement that may define something.
    pub fn forget(&mut self) {
        self.harmless.clear();
    }

    /// `read` has the transactions before the statement's own, which starts at `commit`.
    pub async fn check(
        &mut self,
        server: &Server,
        watched: &[Watched],
        (commit, read): (&Commit, &Gtids),
        write: &StatementWrite,
    ) -> Result<(), Fault> {
        let is_near = write.is_near;
        let stated = (effects(&write.database, &write.sql), is_near);
        if self.harmless.contains(&stated) || tokens(&write.sql).next().is_none() {
            return Ok(());
        }
        let due = Vec::from_iter(stated.0.iter().cloned());
        let follow = |conn: Conn| async move {
            let mut search = Search {
                conn,
                mariadb: server.mariadb,
                watched,
                is_near,
                due,
                consulted: BTreeSet::new(),
            };
            Ok((search.run().await?, search.consulted))
        };
        let (doubt, consulted) = server.database.with(follow).await?;
        if let Some(doubt) = doubt {
            return Err(stop(&doubt));
        }
        self.ahead.take_if(|ahead| !ahead.searched.covers(read));
        let from_here = || Ahead::new(read.clone(), &commit.file, commit.offset);
        let ahead = self.ahead.get_or_insert_with(from_here);
        ahead.found.retain(|(gtid, _)| !read.has(gtid));
        ahead.search(server).await?;
        for (gtid, ddl) in &ahead.found {
            if let Some(object) = consulted.iter().find(|object| ddl.outdates(object)) {
                return Err(stop(&format!(
                    "since the transaction {gtid} the catalog no longer shows what {object} led to"
                )));
            }
        }
        self.harmless.insert(0, stated);
        self.harmless.truncate(REMEMBERED);
        Ok(())
    }
}

fn stop(doubt: &str) -> Fault {
    Fault::Fatal(format!(
        "a change was logged as a statement, without its rows, and {doubt}. Every writer needs \
         binlog_format = ROW"
    ))
}

fn hidden(object: &QualifiedName, what: &str, grant: &str) -> Option<String> {
    Some(format!(
        "it reaches {object}, {what}. If that cannot change the pipeline's tables, GRANT {grant} \
         to the relay's user, who can then see so, and start the relay again"
    ))
}

fn everything_in(database: &str) -> String {
    format!("{}.*", Dialect::Mysql.quote(database))
}

/// Each step gives the reason why a watched table may have changed, if it finds one.
struct Search<'a> {
    conn: Conn,
    mariadb: bool,
    watched: &'a [Watched],
    is_near: bool,
    due: Vec<StatementEffect>,
    /// What the result depends on.
    consulted: BTreeSet<QualifiedName>,
}

impl Search<'_> {
    async fn run(&mut self) -> Result<Option<String>, Error> {
        if self.due.is_empty() {
            return Ok(Some("its text does not show what it writes".to_owned()));
        }
        let mut done = BTreeSet::new();
        while let Some(effect) = self.due.pop() {
            let doubt = match &effect {
                _ if done.contains(&effect) => continue,
                StatementEffect::Write(table, action) => self.write(table, *action).await?,
                StatementEffect::Read(table) => self.view(table, None).await?,
                StatementEffect::Call(routine) => self.call(routine, false).await?,
                StatementEffect::MaybeCall(word) => self.call(word, true).await?,
            };
            if doubt.is_some() {
                return Ok(doubt);
            }
            done.insert(effect);
        }
        Ok(None)
    }

    /// The trail ends at an object that the catalog does not show.
    fn unseen(&mut self, object: &QualifiedName, what: &str, grant: &str) -> Option<String> {
        let is_ours = (self.watched.iter()).any(|table| table.is_in(&object.database));
        if self.is_near || is_ours {
            return hidden(object, what, grant);
        }
        self.consulted.remove(object);
        tracing::warn!(
            "a change was logged as a statement, without its rows, and reaches {object}, {what}. \
             It is taken to leave the pipeline's tables alone. To have that checked, GRANT {grant} \
             to the relay's user"
        );
        None
    }

    async fn rows(&mut self, statement: &str, object: &QualifiedName) -> Result<Vec<Row>, Error> {
        let named = params![&object.database, &object.name];
        self.conn.rows(SQL, statement, &named).await
    }

    async fn write(
        &mut self,
        table: &QualifiedName,
        action: RowAction,
    ) -> Result<Option<String>, Error> {
        let minds = |watched: &Watched| action == RowAction::Insert || !watched.inserts_only;
        if (self.watched.iter()).any(|watched| watched.is_named(table) && minds(watched)) {
            return Ok(Some(format!("it writes to {table}")));
        }
        self.consulted.insert(table.clone());
        // No table there can have a trigger. Hosting providers write their heartbeats to it.
        if table.database == "mysql" {
            return self.view(table, Some(action)).await;
        }
        if action != RowAction::Insert
            && let Some(child) = self.cascade(table).await?
        {
            return Ok(Some(format!("it can cascade from {table} to {child}")));
        }
        let grant = format!("TRIGGER ON {}", everything_in(&table.database));
        let Some(found) = self.rows("table", table).await?.pop() else {
            return Ok(self.unseen(table, "which is gone or hidden", &grant));
        };
        if found.text(0)? == "VIEW" {
            return self.view(table, Some(action)).await;
        }
        if FORWARDING.contains(&found.text(1)?) {
            return Ok(Some(format!("{table} passes it on to other tables")));
        }
        // MariaDB lists a table's triggers to its writers too, without their bodies.
        let rights = ["TRIGGER", "INSERT", "UPDATE", "DELETE"];
        let rights = &rights[..if self.mariadb { 4 } else { 1 }];
        if !grants::has_any(&mut self.conn, rights, table).await? {
            return Ok(self.unseen(table, "which may have triggers", &grant));
        }
        for trigger in self.rows("triggers", table).await? {
            if !trigger
                .text(0)?
                .eq_ignore_ascii_case(&format!("{action:?}"))
            {
                continue;
            }
            match trigger.opt_text(1)? {
                Some(body) => self.due.extend(effects(&table.database, body)),
                None => return Ok(hidden(table, "which has a trigger", &grant)),
            }
        }
        Ok(None)
    }

    /// A view can call a function even when it is only read.
    async fn view(
        &mut self,
        view: &QualifiedName,
        action: Option<RowAction>,
    ) -> Result<Option<String>, Error> {
        let found = self.rows("table", view).await?.pop();
        if !found.is_some_and(|row| matches!(row.text(0), Ok("VIEW"))) {
            return Ok(None);
        }
        self.consulted.insert(view.clone());
        let found = self.rows("view", view).await?.pop();
        let Some(select) = found.as_ref().and_then(body) else {
            let grant = format!("SELECT, SHOW VIEW ON {}", everything_in(&view.database));
            return Ok(self.unseen(view, "which is a view", &grant));
        };
        for effect in effects(&view.database, select) {
            self.due.push(match (effect, action) {
                (StatementEffect::Read(table), Some(action)) => {
                    StatementEffect::Write(table, action)
                }
                (other, _) => other,
            });
        }
        Ok(None)
    }

    async fn call(
        &mut self,
        routine: &QualifiedName,
        is_plain: bool,
    ) -> Result<Option<String>, Error> {
        let found = self.rows("routines", routine).await?;
        if found.is_empty() && is_plain && self.is_built_in(&routine.name).await? {
            return Ok(None);
        }
        self.consulted.insert(routine.clone());
        let bodies = Option::<Vec<_>>::from_iter(found.iter().map(body));
        let Some(bodies) = bodies.filter(|bodies| !bodies.is_empty()) else {
            let grant = match self.mariadb {
                true => "SELECT ON mysql.proc",
                false => "SHOW_ROUTINE ON *.*",
            };
            return Ok(self.unseen(routine, "a routine that is gone or hidden", grant));
        };
        for body in bodies {
            self.due.extend(effects(&routine.database, body));
        }
        Ok(None)
    }

    /// The server is asked to parse a call, which runs nothing. A plain word needs no quoting.
    async fn is_built_in(&mut self, word: &str) -> Result<bool, Error> {
        let parse = SQL.get(Dialect::Mysql, "parse_call");
        match self.conn.script(&parse.replace("{word}", word)).await {
            Err(error) if STORED_FUNCTION.contains(&error.code.as_deref().unwrap_or_default()) => {
                Ok(false)
            }
            Err(error) if error.kind == ErrorKind::Statement => Ok(true),
            Err(error) => Err(error),
            Ok(()) => {
                let own = self.conn.row(SQL, "own_routines", &params![word]).await?;
                Ok(own.int(0)? == 0)
            }
        }
    }

    /// The captured table that a change to this one can cascade to. A cascade fires no trigger.
    async fn cascade(&mut self, parent: &QualifiedName) -> Result<Option<String>, Error> {
        let mut seen = BTreeSet::new();
        for table in self.watched.iter().filter(|table| !table.inserts_only) {
            let (database, name) = (table.database.clone(), table.name.clone());
            let mut children = vec![QualifiedName { database, name }];
            while let Some(child) = children.pop() {
                if !seen.insert(child.clone()) {
                    continue;
                }
                for row in self.rows("cascading_parents", &child).await? {
                    let (database, name) = (row.text(0)?.to_owned(), row.text(1)?.to_owned());
                    let found = QualifiedName { database, name };
                    if found.to_string().to_lowercase() == parent.to_string().to_lowercase() {
                        return Ok(Some(table.label()));
                    }
                    children.push(found);
                }
            }
        }
        self.consulted.extend(seen);
        Ok(None)
    }
}

/// The catalog has NULL or nothing in place of a body that the user may not read.
fn body(row: &Row) -> Option<&str> {
    row.text(0).ok().filter(|text| !text.is_empty())
}
