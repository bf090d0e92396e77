//! Checks the rows and counters that the schema needs: seeds, ids and versions.

use commitpost::sql::{Dialect, Error, ErrorKind, Executor};

use super::{
    Depth,
    catalog::Catalog,
    counter::{Counter, SQL},
    flaw::{Fix, SchemaFlaw, Severity},
    object::{AUTOMATIC, ObjectKind, ObjectName, full, table},
    wanted::Wanted,
};
use crate::db::Conn;

/// A query for two numbers. There is a flaw if the first is the lower.
struct Measure<'a> {
    name: ObjectName,
    sql: String,
    /// The tables and sequences that it reads.
    reads: Vec<ObjectName>,
    severity: Severity,
    fix: Fix<'a>,
}

/// The stored format, or 0.
pub(super) async fn format(conn: &mut Conn, catalog: &Catalog) -> Result<usize, Error> {
    let dialect = conn.dialect();
    let column = ObjectName::new(ObjectKind::Column, &table(dialect, "migrations"), "version");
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
    known: &[SchemaFlaw<'_>],
    depth: Depth,
) -> Result<Vec<SchemaFlaw<'a>>, Error> {
    let dialect = conn.dialect();
    let is_sound = |name: &ObjectName| {
        let spoils = |flaw: &SchemaFlaw| {
            (flaw.name.kind, flaw.severity, &flaw.name.table)
                == (ObjectKind::Column, Severity::Harmful, &name.table)
        };
        catalog.get(name).is_some() && !known.iter().any(spoils)
    };
    let is_closed = |name: &ObjectName| catalog.get(name).is_some_and(|it| it.is("unreadable"));
    let (closed, measures): (Vec<_>, Vec<_>) = measures(dialect, wanted, catalog, depth)
        .into_iter()
        .filter(|measure| measure.reads.iter().all(is_sound))
        .partition(|measure| measure.reads.iter().any(is_closed));
    let mut results = take(conn, &measures).await?;
    results.resize(measures.len() + closed.len(), None);

    let mut flaws: Vec<SchemaFlaw> = Vec::new();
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
            flaws.push(SchemaFlaw {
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
    let whole = |table: &str| ObjectName::new(ObjectKind::Table, table, "");
    let [outbox, aggregates, readers] =
        ["outbox", "aggregates", "outbox_readers"].map(|short| whole(&table(dialect, short)));
    let (mut measures, mut counters) = (Vec::new(), Vec::new());
    for &object in wanted {
        let ObjectName { kind, table, .. } = &object.name;
        let sequence = match kind {
            ObjectKind::Sequence => Some(&object.name),
            ObjectKind::Column if object.column.default == AUTOMATIC => {
                let mut names = catalog.objects.iter().map(|it| &it.name);
                names.find(|it| it.kind == ObjectKind::Sequence && it.table == *table)
            }
            _ => None,
        };
        counters.extend(sequence.map(|name| Counter {
            name: name.clone(),
            table: table.clone(),
            serves_outbox: *table == outbox.table,
        }));
        if *kind == ObjectKind::Seed {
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

type CounterPair = (i64, i64);

/// None for a measure that is denied. Only MySQL has not said so beforehand.
async fn take(
    conn: &mut Conn,
    measures: &[Measure<'_>],
) -> Result<Vec<Option<CounterPair>>, Error> {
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

async fn together(conn: &mut Conn, measures: &[Measure<'_>]) -> Result<Vec<CounterPair>, Error> {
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
