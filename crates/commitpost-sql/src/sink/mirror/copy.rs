//! Finds a table's copy, and says whether it fits an event or which statement would make it fit.

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Executor, Row},
};
use commitpost_core::Event;

use super::{SQL, foreign, table::MirrorTable, table_of, unreadable};
use crate::{
    db::{Call, Conn},
    schema,
    sink::inbox::rehearsal,
    source::capture::{ChangeData, Outline, split_table_name},
};

pub(super) fn pause(text: String) -> Error {
    Error::new(ErrorKind::Missing, text)
}

impl MirrorTable {
    /// The copy of each event's table, or why it has none. The round trips do not grow with the events.
    pub async fn copies_for(
        conn: &mut Conn,
        events: &[&Event],
    ) -> Result<Vec<Result<Self, Error>>, Error> {
        let names = find(conn, events).await?;
        let found = Vec::from_iter(names.iter().flatten().cloned());
        let listed = Vec::from_iter(found.iter().map(String::as_str));
        let hindrances = rehearsal::row_security(conn, &listed).await?;
        let described = Self::describe_all(conn, found).await?;
        let mut described = described.into_iter().zip(hindrances);
        let copy = |(name, event): (Result<String, Error>, &&Event)| {
            name?;
            match described.next().expect("each name was described") {
                (_, Some(cause)) => Err(pause(cause)),
                (copy, None) => copy.keyed_for(event),
            }
        };
        Ok(names.into_iter().zip(events).map(copy).collect())
    }

    fn keyed_for(self, event: &Event) -> Result<Self, Error> {
        let (dialect, mut copy) = (self.dialect, self);
        // Through a broker a row's event does not name its key, and the copy's own must do.
        let wanted = outline(event)
            .map(|outline| outline.key)
            .unwrap_or_default();
        if copy.key.is_empty() {
            let (name, key) = (&copy.name, quoted(dialect, &wanted));
            let key = if key.is_empty() {
                "the source's key"
            } else {
                &key
            };
            return Err(pause(match dialect == Dialect::Sqlite {
                true => {
                    format!("{name} has no primary key. Create it anew with PRIMARY KEY ({key})")
                }
                false => format!(
                    "{name} has no primary key. Run ALTER TABLE {name} ADD PRIMARY KEY ({key});"
                ),
            }));
        }
        if !wanted.is_empty() {
            let wanted = Vec::from_iter(wanted.iter().map(String::as_str));
            copy.key = copy.fit(event, &wanted, false)?;
        }
        Ok(copy)
    }

    /// The copy's column for each name. `whole` says that the names are all that the source has.
    pub fn fit(&self, event: &Event, names: &[&str], whole: bool) -> Result<Vec<usize>, Error> {
        let places = Vec::from_iter(names.iter().map(|name| self.place(name)));
        let (table, dialect) = (&self.name, self.dialect);
        let lacking = names
            .iter()
            .zip(&places)
            .filter(|(_, place)| place.is_none());
        let lacking = Vec::from_iter(lacking.map(|(name, _)| *name));
        let is_spare =
            |at: &usize| whole && !places.contains(&Some(*at)) && !self.columns[*at].is_computed;
        let mut spare = (0..self.columns.len())
            .filter(is_spare)
            .map(|at| &self.columns[at]);
        if let Some(first) = lacking.first() {
            let add = |name: &&str| {
                format!(
                    "ALTER TABLE {table} ADD COLUMN {};",
                    declaration(dialect, event, name, true, None)
                )
            };
            let statements = Vec::from_iter(lacking.iter().map(add)).join(" ");
            let renamed = spare
                .next()
                .map(|old| format!(" If {:?} was renamed, rename it here instead.", old.name));
            let renamed = renamed.unwrap_or_default();
            return Err(pause(format!(
                "{table} lacks the column {first:?}.{renamed} Run {statements}"
            )));
        }
        if let Some(column) = spare.find(|column| column.is_required) {
            let name = dialect.quote(&column.name);
            return Err(pause(format!(
                "{table} requires a value for {name}, which the source does not send. Give it a \
                 default, or run ALTER TABLE {table} DROP COLUMN {name};"
            )));
        }
        Ok(places.into_iter().flatten().collect())
    }
}

/// The name of the copy of each event's table, or why it has none.
async fn find(conn: &mut Conn, events: &[&Event]) -> Result<Vec<Result<String, Error>>, Error> {
    let (dialect, mut sources, mut asked) = (conn.dialect(), Vec::new(), Vec::new());
    let sql = SQL.get(dialect, "find");
    for event in events {
        let source = split_table_name(table_of(event));
        if let Some([schema, table]) = &source {
            asked.push(Call::query(sql.as_str(), params![schema, table]));
        }
        sources.push(source);
    }
    let found = conn.query_all(asked).await?;
    let is_source = |row: &Row| !matches!(row.int(1), Ok(0));
    let own_source = match found.iter().flatten().any(is_source) {
        true => Some(schema::source(conn).await?),
        false => None,
    };
    let exact = match dialect == Dialect::Mysql && found.iter().any(Vec::is_empty) {
        true => Some(conn.row(SQL, "exact_collation", &[]).await?),
        false => None,
    };
    let exact = exact.as_ref().map(|row| row.text(0)).transpose()?;
    let mut found = found.into_iter();
    let name = |(event, source): (&&Event, Option<[String; 2]>)| {
        let [schema, table] = source.ok_or_else(|| unreadable("it names no table"))?;
        let Some(found) = found.next().and_then(|mut rows| rows.pop()) else {
            let create = creation(dialect, event, [&schema, &table], exact);
            let hidden = match dialect {
                Dialect::Mysql => ", or this user has no GRANT on it",
                Dialect::Postgres | Dialect::Sqlite => "",
            };
            let source = table_of(event);
            return Err(pause(format!(
                "it has no table for {source}{hidden}. Run {create}"
            )));
        };
        let name = found.text(0)?.to_owned();
        if is_source(&found) && own_source.as_ref() == Some(&event.source) {
            let text =
                format!("{name} is the captured table itself. Point the sink at another database");
            return Err(pause(text));
        }
        Ok(name)
    };
    Ok(events.iter().zip(sources).map(name).collect())
}

/// The source's columns, where the event says them.
fn outline(event: &Event) -> Option<Outline> {
    match &event.origin {
        Some(origin) => Some(Outline::of(&origin.table)),
        None => serde_json::from_slice(&event.data).ok(),
    }
}

fn quoted(dialect: Dialect, names: &[String]) -> String {
    Vec::from_iter(names.iter().map(|name| dialect.quote(name))).join(", ")
}

/// `exact` is the collation for text in the key, where the default would merge keys.
fn creation(
    dialect: Dialect,
    event: &Event,
    [schema, table]: [&str; 2],
    exact: Option<&str>,
) -> String {
    let Some(outline) = outline(event) else {
        return "the CREATE TABLE that the source's was made with".to_owned();
    };
    let columns = outline.columns.iter().map(|column| {
        let exact = exact.filter(|_| outline.key.contains(&column.name));
        declaration(dialect, event, &column.name, false, exact)
    });
    let (columns, key) = (
        Vec::from_iter(columns).join(", "),
        quoted(dialect, &outline.key),
    );
    let (quoted_schema, table) = (dialect.quote(schema), dialect.quote(table));
    let start = match (dialect == Dialect::Postgres, schema) {
        (false, _) => format!("CREATE TABLE {table}"),
        (true, "public") => format!("CREATE TABLE public.{table}"),
        (true, _) => format!(
            "CREATE SCHEMA IF NOT EXISTS {quoted_schema}; CREATE TABLE {quoted_schema}.{table}"
        ),
    };
    format!("{start} ({columns}, PRIMARY KEY ({key}));")
}

/// A column as `CREATE TABLE` takes it. One that is `added` gets its default if that is a
/// constant, since the source's existing rows got it without a trace in the log.
fn declaration(
    dialect: Dialect,
    event: &Event,
    name: &str,
    added: bool,
    exact: Option<&str>,
) -> String {
    let outline = outline(event);
    let declared = outline.as_ref().and_then(|outline| outline.declared(name));
    let declared = declared.unwrap_or_else(|| guess_type(event, name));
    let mut fields = event.origin.iter().flat_map(|origin| &origin.table.fields);
    let field = fields.find(|field| field.name == name);
    let base = field.filter(|field| !field.array);
    let default = field.and_then(|field| field.default.as_deref());
    let default = default.filter(|text| added && (text.starts_with('\'') || !text.contains('(')));
    let uncast = |text| str::rsplit_once(text, "::").map_or(text, |(literal, _)| literal);
    let from_mysql = event
        .origin
        .as_ref()
        .is_some_and(|origin| origin.table.mysql);
    let (kind, default): (String, _) = match dialect {
        Dialect::Mysql => (foreign::in_mysql(declared, field), default.map(uncast)),
        Dialect::Postgres if from_mysql => (foreign::in_postgres(declared), default),
        Dialect::Postgres => (declared.to_owned(), default),
        Dialect::Sqlite => {
            let kind = match base.map_or(declared, |field| &field.type_name) {
                "smallint" | "integer" | "bigint" | "boolean" | "int2" | "int4" | "int8"
                | "bool" => "INTEGER",
                "real" | "double precision" | "float4" | "float8" => "REAL",
                "bytea" => "BLOB",
                name if from_mysql => match foreign::in_postgres(name).as_str() {
                    "bigint" => "INTEGER",
                    "real" | "double precision" => "REAL",
                    "bytea" => "BLOB",
                    _ => "TEXT",
                },
                _ => "TEXT",
            };
            (kind.to_owned(), default.map(uncast))
        }
    };
    let kind = match exact {
        Some(exact) => foreign::as_mysql_key(kind, exact),
        None => kind,
    };
    let default = default.filter(|text| !text.starts_with("CURRENT_"));
    let default = default
        .map(|text| format!(" DEFAULT {text}"))
        .unwrap_or_default();
    format!("{} {kind}{default}", dialect.quote(name))
}

/// A row can overtake its schema change in a broker.
fn guess_type(event: &Event, name: &str) -> &'static str {
    let data = serde_json::from_slice::<ChangeData<'_>>(&event.data).ok();
    let value = data.and_then(|data| data.after?.remove(name));
    match value.and_then(|value| value.get().bytes().next()) {
        Some(b't' | b'f') => "boolean",
        Some(b'{' | b'[') => "jsonb",
        Some(b'-' | b'0'..=b'9') => "numeric",
        Some(_) | None => "text",
    }
}
