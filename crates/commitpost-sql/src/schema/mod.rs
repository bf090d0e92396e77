//! Installs, checks and repairs the stored schema.
//!
//! The schema's `.sql` files say what should be there (`wanted`), and one query says what is
//! (`catalog`). Their differences (`compare`), with the seeds, counters and versions that are behind
//! (`contents`), are flaws. `init` repairs them (`repair`), and the other commands report them.
//!
//! So an additive change is an edit of those files and nothing more: `commitpost::schema` says how
//! to mark it. The marks live in the objects themselves, and so survive a dump and a truncation.

mod catalog;
mod compare;
mod contents;
mod counter;
mod ddl;
mod flaw;
mod floor;
mod init;
mod object;
mod repair;
#[cfg(test)]
mod tests;
mod text;
mod trial;
mod wanted;

use catalog::Catalog;

use commitpost::{
    schema::{FORMAT, Part},
    sql::{Dialect, Error, ErrorKind, Executor, Statements},
};
use commitpost_core::{Fault, Finding};
pub(crate) use counter::Counter;
use flaw::{SchemaFlaw, Severity};
pub use init::init;

use crate::db::{Conn, Database};

const SQL: Statements = Statements(include_str!("schema.sql"));

const ALL: &[Part] = &[Part::Outbox, Part::Relay, Part::Scheduled, Part::Inbox];

const RUN_INIT: &str = "Run `commitpost init URL` on this database";

/// What a pipeline does with a database. Damage to what it does not need does not stop it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// It polls our outbox.
    Polling,
    /// It reads our outbox from the log.
    Tailing,
    State,
    Inbox,
}

/// Refuses a database with damage, in any part, that can lose, misorder or refuse events.
pub async fn check(database: &Database) -> Result<(), Fault> {
    let damage = find_damage(database, ALL, Depth::Quick, Severity::ReusesIds).await?;
    damage.map_or(Ok(()), |text| Err(Fault::Fatal(text)))
}

/// Refuses a database on which a pipeline with these needs must not run.
pub async fn check_for(database: &Database, needs: &[Need]) -> Result<(), Fault> {
    let damage = damage(database, needs).await?;
    damage.map_or(Ok(()), |text| Err(Fault::Fatal(text)))
}

/// What [`check_for`] refuses, apart from a failure to find out.
pub async fn damage(database: &Database, needs: &[Need]) -> Result<Option<String>, Fault> {
    let parts = Vec::from_iter(needs.iter().map(|need| match need {
        Need::Polling | Need::Tailing => Part::Outbox,
        Need::State => Part::Relay,
        Need::Inbox => Part::Inbox,
    }));
    let least = match needs.contains(&Need::Polling) {
        true => Severity::MisordersIds,
        false => Severity::Harmful,
    };
    find_damage(database, &parts, Depth::Routine, least).await
}

async fn find_damage(
    database: &Database,
    parts: &[Part],
    depth: Depth,
    least: Severity,
) -> Result<Option<String>, Fault> {
    let mut damage = survey(database, parts, depth).await?.damage(least);
    // MySQL shows a change that is half done.
    if damage.is_some() && database.dialect() == Dialect::Mysql {
        if database.int(SQL, "is_locked", &[]).await? != 0 {
            let text = format!("{database}: `commitpost init` is at work");
            return Err(Fault::Outage(text));
        }
        damage = survey(database, parts, depth).await?.damage(least);
    }
    Ok(damage.map(|text| format!("{database}: {text}")))
}

/// For `doctor`: all damage, and what is out of date or cannot be seen.
pub async fn inspect(database: &Database) -> Vec<Finding> {
    let survey = match survey(database, ALL, Depth::Thorough).await {
        Ok(survey) => survey,
        Err(fault) => return vec![Finding::fail(fault)],
    };
    let mut findings = Vec::from_iter(survey.damage(Severity::Harmless).map(Finding::fail));
    for (severity, advice) in [
        (Severity::Outdated, RUN_INIT),
        (
            Severity::Unknown,
            "To see it all, run doctor as the owner of commitpost's tables",
        ),
    ] {
        let flaws = survey.list(|flaw| flaw.severity == severity);
        findings.extend(flaws.map(|flaws| Finding::warn(format!("{flaws}. {advice}"))));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("commitpost's tables are whole and up to date"));
    }
    findings
}

/// The CloudEvents `source` of the database's events.
pub async fn source(conn: &mut Conn) -> Result<String, Error> {
    let none = || Error::new(ErrorKind::Missing, "commitpost's table `identity` is empty");
    let row = conn.rows(SQL, "source", &[]).await?.pop();
    Ok(row.ok_or_else(none)?.text(0)?.to_owned())
}

async fn survey(database: &Database, parts: &[Part], depth: Depth) -> Result<SchemaSurvey, Fault> {
    let work = |mut conn: Conn| async move {
        floor::require(&mut conn).await?;
        SchemaSurvey::take(&mut conn, parts, depth).await
    };
    database.with(work).await
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Depth {
    Definitions,
    /// A relay's. It tries no trigger: the unused id would hold up the fence of a MySQL log reader.
    Routine,
    Quick,
    Thorough,
    Whole,
}

impl Depth {
    /// How many of the newest events are compared with their aggregates.
    fn events(self) -> i64 {
        match self {
            Self::Definitions | Self::Routine | Self::Quick => 64,
            Self::Thorough => 50_000,
            Self::Whole => i64::MAX,
        }
    }
}

struct SchemaSurvey {
    catalog: Catalog,
    /// Whether nothing of ours is there.
    is_bare: bool,
    flaws: Vec<SchemaFlaw<'static>>,
}

impl SchemaSurvey {
    async fn take(conn: &mut Conn, parts: &[Part], depth: Depth) -> Result<Self, Error> {
        let dialect = conn.dialect();
        let all = wanted::wanted(dialect);
        let known = all.iter().map(|it| it.revision).max().unwrap_or(1);
        let wanted = all
            .iter()
            .filter(|it| it.part == Part::Base || parts.contains(&it.part));
        let wanted = Vec::from_iter(wanted);
        let catalog = Catalog::read(conn, &wanted).await?;
        let format = contents::format(conn, &catalog).await?;
        if format > FORMAT {
            let text = format!(
                "its tables have format {format}, from a newer release; this one knows formats up \
                 to {FORMAT}. Upgrade commitpost"
            );
            return Err(Error::new(ErrorKind::Statement, text));
        }
        let is_bare = catalog.is_bare(&wanted);
        let mut flaws = Vec::new();
        if !is_bare {
            flaws = compare::compare(dialect, &wanted, known, &catalog);
        }
        if !is_bare && depth != Depth::Definitions {
            flaws.extend(contents::examine(conn, &wanted, &catalog, &flaws, depth).await?);
            if depth != Depth::Routine
                && flaws.iter().all(|flaw| flaw.severity <= Severity::Harmless)
            {
                flaws.extend(trial::examine(conn, &wanted, &catalog).await?);
            }
        }
        Ok(Self {
            catalog,
            is_bare,
            flaws,
        })
    }

    /// What is wrong, from this severity up, and what to do.
    fn damage(&self, least: Severity) -> Option<String> {
        let state = match self.is_bare {
            true => "missing".to_owned(),
            false => format!("damaged: {}", self.list(|flaw| flaw.severity >= least)?),
        };
        Some(format!("commitpost's tables are {state}. {RUN_INIT}"))
    }

    fn list(&self, is_chosen: impl Fn(&SchemaFlaw) -> bool) -> Option<String> {
        let chosen = self.flaws.iter().filter(|flaw| is_chosen(flaw));
        let texts = Vec::from_iter(chosen.map(|flaw| flaw.text.as_str()));
        (!texts.is_empty()).then(|| texts.join("; "))
    }
}
