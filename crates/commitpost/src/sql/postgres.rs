//! Statements through tokio-postgres. Each is parsed, bound and run in one round trip with no
//! named statement, so it works behind PgBouncer in transaction mode.

use std::{fmt::Write, pin::pin};

use bytes::BytesMut;
use futures_util::TryStreamExt;
use tokio_postgres::{
    Client, RowStream,
    types::{Format, FromSql, IsNull, ToSql, Type, to_sql_checked},
};

use super::{Error, ErrorKind, Row, Value};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// From 1970 to 2000, where PostgreSQL's times start.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

/// Hands on each row as it arrives.
pub async fn each_row(
    client: &Client,
    sql: &str,
    params: &[Value],
    mut take: impl FnMut(Row),
) -> Result<(), Error> {
    let mut stream = pin!(start(client, sql, params).await?);
    while let Some(row) = stream.try_next().await? {
        let values = (0..row.len()).map(|column| row.try_get(column));
        take(Row(values.collect::<Result<_, _>>()?));
    }
    Ok(())
}

/// Keeps rows until they add up to `max_bytes`, and lets the rest go by.
pub async fn query(
    client: &Client,
    sql: &str,
    params: &[Value],
    max_bytes: usize,
) -> Result<Vec<Row>, Error> {
    let (mut rows, mut bytes) = (Vec::new(), 0);
    let keep = |row: Row| {
        if bytes < max_bytes {
            bytes += row.size();
            rows.push(row);
        }
    };
    each_row(client, sql, params, keep).await?;
    Ok(rows)
}

pub async fn execute(client: &Client, sql: &str, params: &[Value]) -> Result<u64, Error> {
    let mut stream = pin!(start(client, sql, params).await?);
    while stream.try_next().await?.is_some() {}
    Ok(stream.rows_affected().unwrap_or(0))
}

async fn start(client: &Client, sql: &str, params: &[Value]) -> Result<RowStream, Error> {
    let mut typed = Vec::with_capacity(params.len());
    for value in params {
        let bytes = matches!(value, Value::Bytes(_));
        typed.push((value, if bytes { Type::BYTEA } else { Type::UNKNOWN }));
    }
    Ok(client.query_typed_raw(sql, typed).await?)
}

impl ToSql for Value {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        match self {
            Self::Null => return Ok(IsNull::Yes),
            Self::Int(number) => write!(out, "{number}")?,
            Self::Text(text) => out.extend_from_slice(text.as_bytes()),
            Self::Bytes(bytes) => out.extend_from_slice(bytes),
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        match self {
            Self::Bytes(_) => Format::Binary,
            Self::Null | Self::Int(_) | Self::Text(_) => Format::Text,
        }
    }

    to_sql_checked!();
}

impl FromSql<'_> for Value {
    fn from_sql(kind: &Type, raw: &[u8]) -> Result<Self, BoxError> {
        Ok(match *kind {
            Type::TEXT | Type::VARCHAR | Type::NAME | Type::JSON => str::from_utf8(raw)?.into(),
            Type::INT8 => i64::from_sql(kind, raw)?.into(),
            Type::INT4 => i32::from_sql(kind, raw)?.into(),
            Type::INT2 => Self::Int(i16::from_sql(kind, raw)?.into()),
            Type::OID => u32::from_sql(kind, raw)?.into(),
            Type::BOOL => bool::from_sql(kind, raw)?.into(),
            Type::BYTEA => raw.into(),
            Type::UUID => uuid::Uuid::from_slice(raw)?.to_string().into(),
            Type::TIMESTAMPTZ => i64::from_sql(kind, raw)?
                .saturating_add(EPOCH_MICROS)
                .into(),
            Type::VOID => Self::Null,
            _ => return Err(format!("a result of type {kind} must be cast to text").into()),
        })
    }

    fn from_sql_null(_: &Type) -> Result<Self, BoxError> {
        Ok(Self::Null)
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            Some(refusal) => Self::postgres(refusal.code().code(), refusal.message()),
            None => Self::new(ErrorKind::Unavailable, commitpost_core::describe(&error)),
        }
        .caused_by(error)
    }
}
