//! Transactions of tokio-postgres, and so of the pools that hand them out.

use crate::sql::{Dialect, Error, Executor, Row, Value, postgres};

impl crate::Transaction for tokio_postgres::Transaction<'_> {}

impl Executor for tokio_postgres::Transaction<'_> {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    async fn query(&mut self, sql: &str, params: &[Value]) -> Result<Vec<Row>, Error> {
        postgres::query(self.client(), sql, params, usize::MAX).await
    }

    async fn execute(&mut self, sql: &str, params: &[Value]) -> Result<u64, Error> {
        postgres::execute(self.client(), sql, params).await
    }
}
