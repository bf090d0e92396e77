//! Transactions of sqlx. Our statements give only text and 64-bit integers as results.

use sqlx::{AssertSqlSafe, Row as _, error::DatabaseError};

use crate::sql::{Dialect, Error, ErrorKind, Executor, Row, Value, mysql};

/// `persistent` keeps statements prepared. `refusal` makes an error of the server's.
macro_rules! driver {
    ($database:ty, $dialect:expr, persistent: $persistent:expr, refusal: $refusal:expr) => {
        impl crate::Transaction for sqlx::Transaction<'_, $database> {}

        const _: () = {
            type Arguments = <$database as sqlx::Database>::Arguments;

            fn bind(
                sql: &str,
                params: &[Value],
            ) -> sqlx::query::Query<'static, $database, Arguments> {
                let counted = ($dialect == Dialect::Mysql).then(|| mysql::positional(sql, params));
                let (sql, params) = match &counted {
                    Some((sql, params)) => (sql.as_str(), params.as_slice()),
                    None => (sql, params),
                };
                let query = sqlx::query(AssertSqlSafe(sql)).persistent($persistent);
                params.iter().fold(query, |query, value| match value {
                    Value::Null => query.bind(None::<&str>),
                    Value::Int(number) => query.bind(number),
                    Value::Text(text) => query.bind(text),
                    Value::Bytes(bytes) => query.bind(bytes),
                })
            }

            fn read(row: &<$database as sqlx::Database>::Row) -> Result<Row, sqlx::Error> {
                let value = |column| {
                    let text = row.try_get::<Option<&str>, _>(column).map(Value::from);
                    text.or_else(|_| row.try_get::<i64, _>(column).map(Value::from))
                        .or_else(|_| row.try_get::<&[u8], _>(column).map(Value::from))
                };
                (0..row.len()).map(value).collect::<Result<_, _>>().map(Row)
            }

            impl Executor for sqlx::Transaction<'_, $database> {
                fn dialect(&self) -> Dialect {
                    $dialect
                }

                async fn query(&mut self, sql: &str, params: &[Value]) -> Result<Vec<Row>, Error> {
                    let rows = bind(sql, params).fetch_all(&mut **self).await;
                    let rows = rows.and_then(|rows| rows.iter().map(read).collect());
                    rows.map_err(|error| classify(error, $refusal))
                }

                async fn execute(&mut self, sql: &str, params: &[Value]) -> Result<u64, Error> {
                    let done = bind(sql, params).execute(&mut **self).await;
                    done.map(|done| done.rows_affected())
                        .map_err(|error| classify(error, $refusal))
                }
            }
        };
    };
}

#[cfg(feature = "sqlx-mysql")]
driver!(sqlx::MySql, Dialect::Mysql, persistent: true, refusal: |code, found| {
    let own = found.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>();
    Error::mysql(own.map_or(0, |own| own.number()), code, found.message())
});

// Unnamed statements work behind any pool, and let a parameter be NULL once and a number next.
#[cfg(feature = "sqlx-postgres")]
driver!(sqlx::Postgres, Dialect::Postgres, persistent: false, refusal: |code, found| {
    Error::postgres(code, found.message())
});

#[cfg(feature = "sqlx-sqlite")]
driver!(sqlx::Sqlite, Dialect::Sqlite, persistent: true, refusal: |code, found| {
    Error::sqlite(code.parse().unwrap_or_default(), found.message())
});

fn classify(
    error: sqlx::Error,
    refusal: fn(&str, &(dyn DatabaseError + 'static)) -> Error,
) -> Error {
    match error.as_database_error() {
        Some(found) => refusal(&found.code().unwrap_or_default(), found),
        None => Error::new(ErrorKind::Unavailable, &error),
    }
    .caused_by(error)
}
