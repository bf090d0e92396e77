//! The publication, which chooses the tables that a slot yields.

use std::collections::BTreeMap;

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind},
};
use serde::{Deserialize, Serialize};

use super::{Needs, SQL};
use crate::Conn;

/// Tells `drop` that a publication is ours. Another may have other readers.
const COMMENT: &str = "Made by commitpost, whose drop command removes it";

/// Changes if the publication, or a table's place in it, is ever removed and made again. The log
/// says nothing about the rows that were written in between.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub id: String,
    pub tables: BTreeMap<String, String>,
}

impl Stamp {
    /// Whether each table that both know has been published without a break since `earlier`.
    pub fn continues(&self, earlier: &Self) -> bool {
        let kept = |(table, now)| earlier.tables.get(table).is_none_or(|then| then == now);
        self.id == earlier.id && self.tables.iter().all(kept)
    }
}

pub enum Standing {
    Ready(Stamp),
    Lacking {
        problem: String,
        /// The statements that put it right.
        fix: String,
        exists: bool,
        ours: bool,
    },
}

pub async fn examine(conn: &mut Conn, name: &str, needs: &Needs) -> Result<Standing, Error> {
    let quoted = Dialect::Postgres.quote(name);
    let options = format!(
        "(publish = '{}', publish_via_partition_root = true)",
        needs.actions.join(", ")
    );
    let Some(row) = conn.rows(SQL, "publication", &params![name]).await?.pop() else {
        let tables = match needs.tables.join(", ") {
            none if none.is_empty() => none,
            some => format!(" FOR TABLE {some}"),
        };
        return Ok(Standing::Lacking {
            problem: format!("the publication {quoted} does not exist"),
            fix: format!("CREATE PUBLICATION {quoted}{tables} WITH {options}"),
            exists: false,
            ours: true,
        });
    };
    let ours = row.opt_text(3)? == Some(COMMENT);
    let lacking = |problem: String, fix: String| {
        Ok(Standing::Lacking {
            problem: format!("the publication {quoted} {problem}"),
            fix: format!("ALTER PUBLICATION {quoted} {fix}"),
            exists: true,
            ours,
        })
    };
    let actions = row.text(2)?;
    let unpublished = needs.actions.iter().find(|&each| !actions.contains(each));
    if let Some(action) = unpublished.filter(|_| !needs.tables.is_empty()) {
        return lacking(
            format!("leaves out each {action}"),
            format!("SET {options}"),
        );
    }

    // The row's version also shows a change of options that was undone. It shows harmless changes
    // too, such as a new owner, so it counts only where a false alarm costs no more than a refill.
    let version = if needs.refills { row.text(1)? } else { "" };
    let mut stamp = Stamp {
        id: format!("{}/{version}", row.text(0)?),
        tables: BTreeMap::new(),
    };
    let tables = Dialect::Postgres.list(&needs.tables);
    for member in conn.rows(SQL, "members", &params![name, tables]).await? {
        let table = member.text(0)?;
        let anew = || format!("DROP TABLE {table}; ALTER PUBLICATION {quoted} ADD TABLE {table}");
        if member.int(2)? != 0 {
            return lacking(format!("filters the rows of {table}"), anew());
        }
        let omitted: Vec<String> = serde_json::from_str(member.text(3)?)
            .map_err(|error| Error::new(ErrorKind::Statement, error))?;
        let is_read =
            |column: &&String| !needs.unread.contains(&(table.into(), column.to_string()));
        if let Some(column) = omitted.iter().find(is_read) {
            return lacking(
                format!("leaves out the column {column:?} of {table}"),
                anew(),
            );
        }
        stamp.tables.insert(table.into(), member.text(1)?.into());
    }
    let absent = needs.tables.iter().map(String::as_str);
    let absent: Vec<_> = absent.filter(|t| !stamp.tables.contains_key(*t)).collect();
    match absent.join(", ") {
        none if none.is_empty() => Ok(Standing::Ready(stamp)),
        some => lacking(
            format!("lacks {some} (a partitioned table needs publish_via_partition_root)"),
            format!("ADD TABLE {some}"),
        ),
    }
}

/// Whether the publication is leaving out changes of a table that it had at `earlier`.
pub async fn has_lapsed(
    conn: &mut Conn,
    name: &str,
    needs: &Needs,
    earlier: &Stamp,
) -> Result<bool, Error> {
    let Some(row) = conn.rows(SQL, "publication", &params![name]).await?.pop() else {
        return Ok(false);
    };
    let known = Vec::from_iter(
        needs
            .tables
            .iter()
            .filter(|&table| earlier.tables.contains_key(table)),
    );
    let (actions, count) = (row.text(2)?, known.len());
    let is_partial = needs.actions.iter().any(|&each| !actions.contains(each));
    let members = conn
        .rows(
            SQL,
            "members",
            &params![name, Dialect::Postgres.list(known)],
        )
        .await?;
    Ok(members.len() < count || (count > 0 && is_partial))
}

/// Makes the publication, or mends it if it is ours.
pub async fn ensure(conn: &mut Conn, name: &str, needs: &Needs) -> Result<Stamp, Error> {
    // Its options and its tables may each need mending.
    let mut attempts = 0..3;
    loop {
        let (problem, fix, exists, ours) = match examine(conn, name, needs).await? {
            Standing::Ready(stamp) => return Ok(stamp),
            Standing::Lacking {
                problem,
                fix,
                exists,
                ours,
            } => (problem, fix, exists, ours),
        };
        if !ours || attempts.next().is_none() {
            return Err(Error::new(ErrorKind::Statement, advice(&problem, &fix)));
        }
        let quoted = Dialect::Postgres.quote(name);
        let script = match exists {
            true => fix.clone(),
            false => format!("{fix}; COMMENT ON PUBLICATION {quoted} IS '{COMMENT}'"),
        };
        match conn.script(&script).await {
            Err(error) if error.kind == ErrorKind::Denied => {
                let problem = format!("{problem}, and this user may not change that ({error})");
                return Err(Error::new(ErrorKind::Statement, advice(&problem, &fix)));
            }
            result => result?,
        }
    }
}

pub fn advice(problem: &str, fix: &str) -> String {
    format!("{problem}. As its owner or the tables', run: {fix};")
}

/// Drops the publication if we made it, and says whether we did.
pub async fn remove(conn: &mut Conn, name: &str) -> Result<bool, Error> {
    let row = conn.rows(SQL, "publication", &params![name]).await?.pop();
    let ours = row.is_some_and(|row| row.opt_text(3).ok().flatten() == Some(COMMENT));
    if ours {
        let name = Dialect::Postgres.quote(name);
        conn.script(&format!("DROP PUBLICATION {name}")).await?;
    }
    Ok(ours)
}
