//! Many runs of a few statements, sent together.

use commitpost::sql::{self, Error, Value};
use futures_util::{FutureExt, future::maybe_done};
use tokio_postgres::{Client, types::Type};

/// PostgreSQL counts a transaction as idle until a request's first message is complete. With a plan
/// that message holds the parameters, so a call this large goes without one.
const LARGE_CALL: usize = 64 << 10;

/// For [`Conn::call_all`](crate::Conn::call_all). Results are ignored.
#[derive(Default)]
pub struct Calls {
    pub statements: Vec<String>,
    /// An index into `statements`, and its parameters.
    pub calls: Vec<(usize, Vec<Value>)>,
    /// Whether PostgreSQL plans each statement once. Every parameter and result must then be of a
    /// built-in type: to look up any other the driver leaves a statement of its own behind, which
    /// a pool in transaction mode would hand to the next client.
    pub plan_once: bool,
}

impl Calls {
    /// Prepared statements are closed on return, and so before the transaction ends.
    pub(crate) async fn on_postgres(&self, client: &Client) -> Result<u64, Error> {
        let mut plans = Vec::new();
        for statement in self.statements.iter().filter(|_| self.plan_once) {
            plans.push(client.prepare(statement).await?);
        }
        let mut runs = Vec::with_capacity(self.calls.len());
        for (index, params) in &self.calls {
            let is_small = params.iter().map(Value::len).sum::<usize>() < LARGE_CALL;
            let (plan, statement) = (
                plans.get(*index).filter(|_| is_small),
                &self.statements[*index],
            );
            runs.push(Box::pin(maybe_done(async move {
                if let Some(plan) = plan {
                    return client.execute_raw(plan, params).await;
                }
                let mut typed = Vec::with_capacity(params.len());
                for value in params {
                    let bytes = matches!(value, Value::Bytes(_));
                    typed.push((value as _, if bytes { Type::BYTEA } else { Type::UNKNOWN }));
                }
                client.execute_typed(statement, &typed).await
            })));
        }
        // A run is sent when it is first polled. The order of effects rests on this loop.
        for run in &mut runs {
            run.now_or_never();
        }
        let mut changed = 0;
        for mut run in runs {
            run.as_mut().await;
            changed += run.as_mut().take_output().expect("it was awaited")?;
        }
        Ok(changed)
    }

    pub(crate) fn on_sqlite(&self, connection: &rusqlite::Connection) -> Result<u64, Error> {
        let run = |(index, params): &(usize, Vec<Value>)| {
            sql::sqlite::execute(connection, &self.statements[*index], params)
        };
        self.calls.iter().map(run).sum()
    }
}
