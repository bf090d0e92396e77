//! Many statements that are sent together, and so cost one round trip.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use commitpost::sql::{self, Error, Row, Value};
use tokio_postgres::{Client, Statement, types::Type};

use super::postgres::send_in_order;

/// PostgreSQL counts a transaction as idle until a request's first message is complete. With a plan
/// that message holds the parameters, so a call this large goes without one.
const LARGE_CALL: usize = 64 << 10;

/// For [`Conn::call_all`](crate::Conn::call_all) and [`Conn::call_each`](crate::Conn::call_each).
#[derive(Default)]
pub struct Calls {
    pub list: Vec<Call>,
    /// Whether PostgreSQL plans each statement once. Every parameter and result must then be of a
    /// built-in type: to look up any other the driver leaves a statement of its own behind, which
    /// a pool in transaction mode would hand to the next client.
    pub plan_once: bool,
}

pub struct Call {
    pub kind: CallKind,
    pub sql: Arc<str>,
    pub params: Vec<Value>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// Its rows are ignored.
    Execute,
    Query,
    /// Statements that have no parameters, and whose rows are ignored.
    Script,
    /// The server checks it without running it.
    Prepare,
}

/// What the server made of one call. Only a query has rows.
pub type Reply = Result<Vec<Row>, Error>;

impl Call {
    pub fn new(kind: CallKind, sql: impl Into<Arc<str>>, params: impl Into<Vec<Value>>) -> Self {
        let (sql, params) = (sql.into(), params.into());
        Self { kind, sql, params }
    }

    pub fn execute(sql: impl Into<Arc<str>>, params: impl Into<Vec<Value>>) -> Self {
        Self::new(CallKind::Execute, sql, params)
    }

    pub fn query(sql: impl Into<Arc<str>>, params: impl Into<Vec<Value>>) -> Self {
        Self::new(CallKind::Query, sql, params)
    }

    pub fn script(sql: impl Into<Arc<str>>) -> Self {
        Self::new(CallKind::Script, sql, [])
    }

    async fn on_postgres(&self, client: &Client, plan: Option<&Statement>) -> Reply {
        let (sql, params) = (&*self.sql, &self.params);
        let is_small = params.iter().map(Value::len).sum::<usize>() < LARGE_CALL;
        match (self.kind, plan.filter(|_| is_small)) {
            (CallKind::Query, _) => {
                return sql::postgres::query(client, sql, params, usize::MAX).await;
            }
            (CallKind::Script, _) => client.batch_execute(sql).await?,
            (CallKind::Prepare, _) => client.prepare(sql).await.map(drop)?,
            (CallKind::Execute, Some(plan)) => client.execute_raw(plan, params).await.map(drop)?,
            (CallKind::Execute, None) => {
                let mut typed = Vec::with_capacity(params.len());
                for value in params {
                    let bytes = matches!(value, Value::Bytes(_));
                    typed.push((value as _, if bytes { Type::BYTEA } else { Type::UNKNOWN }));
                }
                client.execute_typed(sql, &typed).await?;
            }
        }
        Ok(Vec::new())
    }

    pub(crate) fn on_sqlite(&self, connection: &rusqlite::Connection) -> Reply {
        let (sql, params) = (&*self.sql, &self.params);
        match self.kind {
            CallKind::Query => return sql::sqlite::query(connection, sql, params, usize::MAX),
            CallKind::Script => connection.execute_batch(sql)?,
            CallKind::Prepare => connection.prepare(sql).map(drop)?,
            CallKind::Execute => sql::sqlite::execute(connection, sql, params).map(drop)?,
        }
        Ok(Vec::new())
    }
}

impl FromIterator<Call> for Calls {
    fn from_iter<I: IntoIterator<Item = Call>>(calls: I) -> Self {
        Self {
            list: Vec::from_iter(calls),
            plan_once: false,
        }
    }
}

impl Calls {
    /// Prepared statements are closed on return, and so before the transaction ends.
    pub(crate) async fn on_postgres(&self, client: &Client) -> Result<Vec<Reply>, Error> {
        let (mut texts, mut plans) = (BTreeSet::new(), HashMap::new());
        for call in &self.list {
            if self.plan_once && call.kind == CallKind::Execute {
                texts.insert(&*call.sql);
            }
        }
        for text in texts {
            plans.insert(text, client.prepare(text).await?);
        }
        let mut runs = Vec::with_capacity(self.list.len());
        for call in &self.list {
            runs.push(call.on_postgres(client, plans.get(&*call.sql)));
        }
        let mut replies = Vec::with_capacity(runs.len());
        for run in send_in_order(runs) {
            match run.answer().await {
                // The connection is lost. A server's own error has a code.
                Err(error) if error.code.is_none() => return Err(error),
                reply => replies.push(reply),
            }
        }
        Ok(replies)
    }
}
