//! Checks the rows and counters that the schema needs: seeds, ids and versions.

use commitpost::sql::{Dialect, Error, ErrorKind, Executor, Statements};

use super::{
    Depth,
    catalog::Catalog,
    flaw::{Fix, Flaw, Severity},
    object::{AUTOMATIC, Kind, Name, full, table},
    text,
    wanted::Wanted,
};
use crate::Conn;

const SQL: Statements = Statements(include_str!("contents.sql"));

/// What gives a table its ids: a sequence, or on MySQL the table of tickets. The counters that
/// MySQL and SQLite keep with a table never fall behind its rows.
#[derive(Clone)]
pub(super) struct Counter {
    pub name: Name,
    table: String,
    pub serves_outbox: bool,
}

impl Counter {
    /// The one of MySQL's outbox.
    pub fn tickets() -> Self {
        Self {
            name: Name::new(Kind::Table, &table(Dialect::Mysql, "tickets"), ""),
            table: table(Dialect::Mysql, "outbox"),
            serves_outbox: true,
        }
    }

    /// Fills in a statement about it.
    pub fn fill(&self, dialect: Dialect, sql: &str) -> String {
        let highest = if self.serves_outbox {
            "highest_or_settled"
        } else {
            "highest"
        };
        let drawn = match dialect {
            Dialect::Postgres => SQL.get(dialect, "drawn"),
            Dialect::Mysql | Dialect::Sqlite => "0".to_owned(),
        };
        sql.replace("<drawn>", &drawn)
            .replace("<highest>", &SQL.get(dialect, highest))
            .replace("<table>", &full(dialect, &self.table))
            .replace("<counter>", &full(dialect, &dialect.quote(&self.name.own)))
    }

    /// The last id that it gave.
    pub async fn drawn(&self, conn: &mut Conn) -> Result<i64, Error> {
        if conn.dialect() != Dialect::Mysql {
            let sql = self.fill(conn.dialect(), "SELECT <drawn>");
            return conn
                .query(&sql, &[])
                .await?
                .first()
                .map_or(Ok(0), |row| row.int(0));
        }
        // MySQL's information_schema has a copy that may be a day old.
        let show = format!("SHOW CREATE TABLE {}", self.name.table);
        let rows = conn.script_rows(&show).await?;
        let words = text::words(rows.first().map_or(Ok(""), |row| row.text(1))?);
        let option = words
            .windows(3)
            .find(|it| it[..2] == ["auto_increment", "="]);
        Ok(option.and_then(|it| it[2].parse().ok()).unwrap_or(1) - 1)
    }
}

/// A query for two numbers. There is a flaw if the first is the lower.
struct Measure<'a> {
    name: Name,
    sql: String,
    /// The tables and sequences that it reads.
    reads: Vec<Name>,
    severity: Severity,
    fix: Fix<'a>,
}

/// The stored format, or 0.
pub(super) async fn format(conn: &mut Conn, catalog: &Catalog) -> Result<usize, Error> {
    let dialect = conn.dialect();
    let column = Name::new(Kind::Column, &table(dialect, "migrations"), "version");
    if catalog.get(&column).is_none() {
        return Ok(0);
    }
    Ok(conn.row(SQL, "format", &[]).await?.int(0)? as usize)
}

/// Leaves out what cannot be measured until one of the `known` flaws is repaired.
pub(super) async fn examine<'a>(
    conn: &mut Conn,
    wanted: &[&'a Wanted],
    catalog: &Catalog,
    known: &[Flaw<'_>],
    depth: Depth,
) -> Result<Vec<Flaw<'a>>, Error> {
    let dialect = conn.dialect();
    let is_sound = |name: &Name| {
        let spoils = |flaw: &Flaw| {
            (flaw.name.kind, flaw.severity, &flaw.name.table)
                == (Kind::Column, Severity::Harmful, &name.table)
        };
        catalog.get(name).is_some() && !known.iter().any(spoils)
    };
    let is_closed = |name: &Name| catalog.get(name).is_some_and(|it| it.is("unreadable"));
    let (closed, measures): (Vec<_>, Vec<_>) = measures(dialect, wanted, catalog, depth)
        .into_iter()
        .filter(|measure| measure.reads.iter().all(is_sound))
        .partition(|measure| measure.reads.iter().any(is_closed));
    let mut results = take(conn, &measures).await?;
    results.resize(measures.len() + closed.len(), None);

    let mut flaws: Vec<Flaw> = Vec::new();
    for (
        Measure {
            name,
            severity,
            fix,
            ..
        },
        result,
    ) in measures.into_iter().chain(closed).zip(results)
    {
        let subject = name.describe(dialect);
        let (severity, text, fix) = match (result, fix) {
            (None, _) => {
                let text = format!("{subject} cannot be checked by this user");
                (Severity::Unknown, text, Fix::None)
            }
            (Some((have, need)), _) if have >= need => continue,
            (Some((have, need)), fix) => {
                let text = match fix {
                    Fix::Raise(_) => format!(
                        "{subject} is behind: it has counted to {have}, and ids up to {need} are used"
                    ),
                    Fix::RaiseVersions => format!("{subject} is behind the outbox's versions"),
                    Fix::Stamp => format!("{subject} has events without a version"),
                    _ => format!("{subject} is missing"),
                };
                (severity, text, fix)
            }
        };
        if flaws.iter().all(|flaw| flaw.name != name) {
            flaws.push(Flaw {
                name,
                severity,
                text,
                fix,
            });
        }
    }
    Ok(flaws)
}

fn measures<'a>(
    dialect: Dialect,
    wanted: &[&'a Wanted],
    catalog: &Catalog,
    depth: Depth,
) -> Vec<Measure<'a>> {
    let whole = |table: &str| Name::new(Kind::Table, table, "");
    let [outbox, aggregates, readers] =
        ["outbox", "aggregates", "outbox_readers"].map(|short| whole(&table(dialect, short)));
    let (mut measures, mut counters) = (Vec::new(), Vec::new());
    for &object in wanted {
        let Name { kind, table, .. } = &object.name;
        let sequence = match kind {
            Kind::Sequence => Some(&object.name),
            Kind::Column if object.column.default == AUTOMATIC => {
                let mut names = catalog.objects.iter().map(|it| &it.name);
                names.find(|it| it.kind == Kind::Sequence && it.table == *table)
            }
            _ => None,
        };
        counters.extend(sequence.map(|name| Counter {
            name: name.clone(),
            table: table.clone(),
            serves_outbox: *table == outbox.table,
        }));
        if *kind == Kind::Seed {
            measures.push(Measure {
                name: object.name.clone(),
                sql: SQL
                    .get(dialect, "seed")
                    .replace("<table>", &full(dialect, table)),
                reads: vec![whole(table)],
                severity: Severity::Harmful,
                fix: Fix::Create(object),
            });
        }
    }
    if wanted.iter().any(|object| object.name == outbox) {
        counters.extend((dialect == Dialect::Mysql).then(Counter::tickets));
        // Versions that were forgotten show among the oldest events, and versions that no longer
        // advance among the newest.
        let newest = format!("id DESC LIMIT {}", depth.events());
        let mut checks = vec![
            ("versions", "id LIMIT 64", &aggregates, Fix::RaiseVersions),
            ("versions", &newest, &aggregates, Fix::RaiseVersions),
        ];
        checks.extend((dialect == Dialect::Sqlite).then_some((
            "unstamped",
            &*newest,
            &outbox,
            Fix::Stamp,
        )));
        measures.extend(checks.into_iter().map(|(query, end, name, fix)| Measure {
            name: name.clone(),
            sql: SQL.get(dialect, query).replace("<end>", end),
            reads: vec![outbox.clone(), aggregates.clone()],
            severity: Severity::Harmful,
            fix,
        }));
    }
    for counter in counters {
        let sql = SQL.get(dialect, "counter");
        let of_rows = sql.replace("<highest>", &SQL.get(dialect, "highest"));
        let checks = match counter.serves_outbox {
            true => vec![
                (of_rows, None, Severity::MisordersIds),
                (sql, Some(readers.clone()), Severity::ReusesIds),
            ],
            false => vec![(of_rows, None, Severity::Harmful)],
        };
        for (sql, also_reads, severity) in checks {
            let mut reads = vec![counter.name.clone(), whole(&counter.table)];
            reads.extend(also_reads);
            measures.push(Measure {
                name: counter.name.clone(),
                sql: counter.fill(dialect, &sql),
                reads,
                severity,
                fix: Fix::Raise(counter.clone()),
            });
        }
    }
    measures
}

type Pair = (i64, i64);

/// None for a measure that is denied. Only MySQL has not said so beforehand.
async fn take(conn: &mut Conn, measures: &[Measure<'_>]) -> Result<Vec<Option<Pair>>, Error> {
    match together(conn, measures).await {
        Err(error) if error.kind == ErrorKind::Denied && conn.dialect() == Dialect::Mysql => {}
        pairs => return Ok(pairs?.into_iter().map(Some).collect()),
    }
    let mut results = Vec::new();
    for one in measures.chunks(1) {
        results.push(match together(conn, one).await {
            Err(error) if error.kind == ErrorKind::Denied => None,
            pairs => pairs?.pop(),
        });
    }
    Ok(results)
}

async fn together(conn: &mut Conn, measures: &[Measure<'_>]) -> Result<Vec<Pair>, Error> {
    if measures.is_empty() {
        return Ok(Vec::new());
    }
    let numbered = |(n, measure): (usize, &Measure)| {
        measure.sql.replacen("SELECT", &format!("SELECT {n},"), 1)
    };
    let sql = Vec::from_iter(measures.iter().enumerate().map(numbered)).join("\nUNION ALL ");
    let rows = conn.query(&(sql + " ORDER BY 1"), &[]).await?;
    let mut pairs = Vec::new();
    for (row, measure) in rows.iter().zip(measures) {
        pairs.push(match &measure.fix {
            // After the ids, or writers would make it seem behind.
            Fix::Raise(counter) if conn.dialect() == Dialect::Mysql => {
                (counter.drawn(conn).await?, row.int(2)?)
            }
            _ => (row.int(1)?, row.int(2)?),
        });
    }
    Ok(pairs)
}
