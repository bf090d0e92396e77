//! The statements that poll one table.

use commitpost::sql::{Dialect, Error, ErrorKind, Statements, mysql::DELETE_BY_INDEX};

use super::{Layout, Role, TableColumn};

const SQL: Statements = Statements(include_str!("queries.sql"));

pub(super) struct Queries {
    /// Takes the ids in flight, the buckets, the keys to leave out and a limit. Yields the layout's
    /// columns, then the row's id and its key's label.
    pub scan: String,
    /// Takes a lease, and makes a synchronous write if it still holds.
    pub vouch: String,
    /// Takes a lease and ids.
    pub settle: String,
    pub ceiling: String,
    /// Takes the ceiling, and says whether the first pending row is at or below it.
    pub first_pending: String,
    pub oldest: String,
    pub backlog: String,
}

impl Queries {
    pub fn new(dialect: Dialect, layout: &Layout, delete: bool) -> Result<Self, Error> {
        let name =
            |column: &TableColumn| format!("{}.{}", layout.table, dialect.quote(&column.name));
        let text = |role| {
            layout
                .column(role)
                .map(|column| as_text(dialect, column, &name(column)))
        };
        let id = layout.column(Role::Id).expect("every layout has an id");
        let Some(order) = layout.column(Role::Order) else {
            let problem = "has no column that orders its rows, which polling needs and mode = \"log\" does not";
            return Err(layout.refuse(problem, "order_by"));
        };
        if layout.reuses_ids && delete {
            let problem =
                "has no AUTOINCREMENT, so a deleted row's id would come back as another event's";
            return Err(layout.refuse(problem, "event_id"));
        }
        let (pending, mark) = marker(dialect, layout, delete)?;
        let first_order = match (layout.own, dialect) {
            (true, Dialect::Postgres) => "(id + 0)".to_owned(),
            _ => name(order),
        };
        let tie = Some(id)
            .filter(|id| id.name != order.name)
            .map(|id| format!(", {}", name(id)));

        // A parked event's bucket comes from its subject or, without one, its id. The row's must be
        // the same, or one relay would have the key's hold and another its rows.
        let roles = [Role::AggregateId, Role::EventId, Role::Id];
        let keys = roles.into_iter().filter_map(text);
        let key = format!("coalesce({}, '')", keys.collect::<Vec<_>>().join(", "));
        let bucket = match dialect {
            Dialect::Mysql | Dialect::Postgres if layout.own => "bucket".to_owned(),
            Dialect::Mysql => format!("conv(left(sha2({key}, 256), 2), 16, 10) % 32"),
            Dialect::Postgres => {
                let keys = roles.into_iter().filter_map(|role| layout.column(role));
                let keys = Vec::from_iter(keys.map(|column| as_utf8(column, &name(column))));
                format!(
                    "get_byte(sha256(coalesce({}, '')), 0) % 32",
                    keys.join(", ")
                )
            }
            Dialect::Sqlite => format!("commitpost_bucket({key})"),
        };
        let kind = text(Role::AggregateType).unwrap_or_else(|| "NULL".to_owned());
        let label = match dialect {
            Dialect::Mysql => format!("concat(coalesce({kind}, ''), '/', {key})"),
            Dialect::Postgres | Dialect::Sqlite => {
                format!("(coalesce({kind}, '') || '/' || {key})")
            }
        };
        let ceiling = match dialect {
            Dialect::Mysql => format!("max({})", name(order)),
            Dialect::Postgres | Dialect::Sqlite => format!("CAST(max({}) AS text)", name(order)),
        };
        let pending_index = if layout.own {
            "FORCE INDEX (pending)"
        } else {
            ""
        };

        let select = |column: &TableColumn| match dialect {
            Dialect::Postgres if !layout.own && !column.is_binary() => {
                as_logged(column, &name(column))
            }
            Dialect::Mysql | Dialect::Postgres | Dialect::Sqlite => name(column),
        };
        let mut columns: Vec<_> = layout.columns.iter().map(select).collect();
        columns.extend([
            if id.is_integer() || dialect == Dialect::Mysql {
                name(id)
            } else {
                format!("CAST({} AS text)", name(id))
            },
            label.clone(),
        ]);
        // A bare `character` would mean one character.
        let id_type = if id.type_name == "character" {
            "bpchar"
        } else {
            &id.type_name
        };
        let words = [
            ("columns", columns.join(", ")),
            ("table", layout.table.clone()),
            ("pending", pending),
            ("id", name(id)),
            ("id type", id_type.to_owned()),
            ("bucket", bucket),
            ("label", label),
            ("order", format!("{first_order}{}", tie.unwrap_or_default())),
            ("first order", first_order),
            ("ceiling", ceiling),
            ("pending index", pending_index.to_owned()),
            (
                "time",
                layout.column(Role::Time).map_or("NULL".to_owned(), select),
            ),
            ("fenced", SQL.get(dialect, "fenced")),
            ("change", mark),
        ];
        let get = |statement| fill(&SQL.get(dialect, statement), &words);
        Ok(Self {
            scan: get("scan"),
            vouch: get("vouch"),
            settle: get("settle"),
            ceiling: get("ceiling"),
            first_pending: get("first_pending"),
            oldest: get("oldest"),
            backlog: get("backlog"),
        })
    }
}

/// The condition on a pending row, and the start of the statement that settles one.
pub(crate) fn marker(
    dialect: Dialect,
    layout: &Layout,
    delete: bool,
) -> Result<(String, String), Error> {
    let table = &layout.table;
    let hint = |index: &String| format!(" FORCE INDEX ({})", dialect.quote(index));
    let hint = layout.id_index.as_ref().map(hint).unwrap_or_default();
    let deletion = match layout.id_index {
        Some(_) => format!("{DELETE_BY_INDEX} FROM {table}"),
        None => format!("DELETE FROM {table}"),
    };
    let Some(column) = layout.column(Role::Marker) else {
        let text = format!(
            "the table {table} has no column that marks a row as delivered. Name one with \
             columns = {{ published = \"NAME\" }}, let the relay delete delivered rows with \
             after_ack = \"delete\", or use mode = \"log\""
        );
        let refusal = Error::new(ErrorKind::Statement, text);
        return delete.then(|| ("true".to_owned(), deletion)).ok_or(refusal);
    };
    let name = dialect.quote(&column.name);
    let kind = column.type_name.as_str();
    let (pending, value) = match dialect {
        // This form can use the usual partial index, but it would pass over a NULL.
        _ if kind.starts_with("bool") && column.not_null => (format!("NOT {name}"), "true"),
        _ if kind.starts_with("bool") => (format!("{name} IS NOT TRUE"), "true"),
        Dialect::Mysql if column.is_integer() || kind == "bit" => {
            (format!("({name} = 0 OR {name} IS NULL)"), "1")
        }
        Dialect::Mysql if layout.own => (format!("{name} IS NULL"), "utc_timestamp(6)"),
        _ if column.is_integer() => (format!("coalesce({name}, 0) = 0"), "1"),
        Dialect::Sqlite if layout.own => (
            format!("{name} IS NULL"),
            "strftime('%Y-%m-%dT%H:%M:%fZ', 'now')",
        ),
        _ if !column.not_null && (kind.contains("time") || column.name.ends_with("_at")) => {
            (format!("{name} IS NULL"), "CURRENT_TIMESTAMP")
        }
        _ => {
            let problem = format!(
                "has a marker, {name}, that is not a boolean, an integer or a time that can be NULL"
            );
            return Err(layout.refuse(&problem, "published"));
        }
    };
    let update = format!("UPDATE {table}{hint} SET {name} = {value}");
    Ok((pending, if delete { deletion } else { update }))
}

/// A column as text. On MySQL and SQLite it is the text that [`Layout::event`] makes of it.
fn as_text(dialect: Dialect, column: &TableColumn, name: &str) -> String {
    let text = format!("CONVERT({name} USING utf8mb4)");
    match dialect {
        Dialect::Mysql if column.is_binary() => {
            format!(
                "IF(CAST({text} AS BINARY) <=> {name}, CAST({text} AS CHAR), lower(hex({name})))"
            )
        }
        Dialect::Mysql => format!("CAST({name} AS CHAR)"),
        Dialect::Postgres | Dialect::Sqlite => format!("CAST({name} AS text)"),
    }
}

/// The bytes of the text that [`Layout::event`] makes of a PostgreSQL column.
fn as_utf8(column: &TableColumn, name: &str) -> String {
    /// Matches the hex digits of well-formed UTF-8.
    const UTF8: &str = "^([0-7].|(c[2-9a-f]|d.|e0[ab].|ed[89].|\
        (e[1-9abcef]|f0[9ab].|f[1-3][89ab].|f48.)[89ab].)[89ab].)*$";
    let hex = format!("encode({name}, 'hex')");
    match column.is_binary() {
        true => {
            format!("CASE WHEN {hex} ~ '{UTF8}' THEN {name} ELSE convert_to({hex}, 'UTF8') END")
        }
        false => format!("convert_to({}, 'UTF8')", as_logged(column, name)),
    }
}

/// A PostgreSQL column as the text that the log gives for it, whatever the session's `DateStyle`.
fn as_logged(column: &TableColumn, name: &str) -> String {
    match column.type_name.as_str() {
        "boolean" => format!("left({name}::text, 1)"),
        "date" | "timestamp with time zone" | "timestamp without time zone" => {
            format!("replace(to_json({name}) #>> '{{}}', 'T', ' ')")
        }
        _ => format!("{name}::text"),
    }
}

/// Fills in `<word>`s in one pass, so that a column's name is never taken for one.
fn fill(template: &str, words: &[(&str, String)]) -> String {
    let mut parts = template.split('<');
    let mut sql = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let known = part.split_once('>').and_then(|(word, rest)| {
            let (_, value) = words.iter().find(|(name, _)| *name == word)?;
            Some([value.as_str(), rest])
        });
        sql.extend(known.unwrap_or(["<", part]));
    }
    sql
}
