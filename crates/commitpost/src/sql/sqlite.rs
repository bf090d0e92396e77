//! Statements through rusqlite.

use rusqlite::{
    CachedStatement, Connection,
    types::{ToSqlOutput, ValueRef},
};

use super::{Error, ErrorKind, Row, Value};

/// Stops once the rows add up to `max_bytes`.
pub fn query(
    connection: &Connection,
    sql: &str,
    params: &[Value],
    max_bytes: usize,
) -> Result<Vec<Row>, Error> {
    let mut statement = bind(connection, sql, params)?;
    let width = statement.column_count();
    let mut results = statement.raw_query();
    let (mut rows, mut bytes) = (Vec::new(), 0);
    while bytes < max_bytes
        && let Some(row) = results.next()?
    {
        let values = (0..width).map(|column| row.get_ref(column).map(value));
        let row = Row(values.collect::<Result<_, _>>()?);
        bytes += row.size();
        rows.push(row);
    }
    Ok(rows)
}

pub fn execute(connection: &Connection, sql: &str, params: &[Value]) -> Result<u64, Error> {
    let mut statement = bind(connection, sql, params)?;
    let mut results = statement.raw_query();
    while results.next()?.is_some() {}
    Ok(connection.changes())
}

fn bind<'a>(
    connection: &'a Connection,
    sql: &str,
    params: &[Value],
) -> Result<CachedStatement<'a>, Error> {
    let mut statement = connection.prepare_cached(sql)?;
    for (number, value) in (1..=statement.parameter_count()).zip(params) {
        let value = match value {
            Value::Null => ValueRef::Null,
            Value::Int(number) => ValueRef::Integer(*number),
            Value::Text(text) => ValueRef::Text(text.as_bytes()),
            Value::Bytes(bytes) => ValueRef::Blob(bytes),
        };
        statement.raw_bind_parameter(number, ToSqlOutput::Borrowed(value))?;
    }
    Ok(statement)
}

/// SQLite does not check that text is UTF-8, so text that is not comes out as bytes.
fn value(value: ValueRef<'_>) -> Value {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => Value::Int(number),
        ValueRef::Real(number) => Value::Text(number.to_string()),
        ValueRef::Text(text) => str::from_utf8(text).map_or_else(|_| text.into(), Value::from),
        ValueRef::Blob(bytes) => bytes.into(),
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match &error {
            rusqlite::Error::SqliteFailure(code, _) => Self::sqlite(code.extended_code, &error),
            rusqlite::Error::SqlInputError { error, msg, .. } => {
                Self::sqlite(error.extended_code, msg)
            }
            _ => Self::new(ErrorKind::Statement, &error),
        }
        .caused_by(error)
    }
}
