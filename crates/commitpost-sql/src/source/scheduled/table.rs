//! The mover's statements, on a real database.

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Executor, Row, Value},
};
use tokio::time::{Instant, sleep};

use super::{
    SQL,
    mover::{Due, Table},
    statement,
};
use crate::db::Conn;

pub struct SqlTable {
    pub(super) conn: Conn,
    began: Instant,
}

impl SqlTable {
    pub fn new(conn: Conn) -> Self {
        let began = Instant::now();
        Self { conn, began }
    }

    /// False if the table is known to be missing or closed to this user.
    pub async fn may_be_readable(&mut self) -> Result<bool, Error> {
        Ok(self.conn.row(SQL, "may_be_readable", &[]).await?.int(0)? != 0)
    }

    /// The database's time, in milliseconds since 1970.
    pub async fn clock(&mut self) -> Result<i64, Error> {
        self.conn.row(SQL, "clock", &[]).await?.int(0)
    }

    pub(super) async fn query(&mut self, name: &str, params: &[Value]) -> Result<Vec<Row>, Error> {
        let sql = statement(self.conn.dialect(), name);
        self.conn.query(&sql, params).await
    }

    /// Runs a statement about these rows, and gives the number that it changed.
    pub(super) async fn change(&mut self, name: &str, ids: &[i64]) -> Result<u64, Error> {
        let sql = statement(self.conn.dialect(), name);
        self.conn.execute(&sql, &self.list(ids)).await
    }

    fn list(&self, ids: &[i64]) -> [Value; 1] {
        [self.conn.dialect().list(ids.iter().copied())]
    }

    /// Gives each of the rows' aggregates a row that can be locked.
    async fn add_aggregates(&mut self, ids: &[i64]) -> Result<(), Error> {
        let lacking = self.query("without_aggregate", &self.list(ids)).await?;
        let lacking = lacking.iter().map(|row| row.int(0));
        let lacking = lacking.collect::<Result<Vec<_>, _>>()?;
        if !lacking.is_empty() {
            self.query("probe_aggregates", &self.list(&lacking)).await?;
            self.change("add_aggregates", &lacking).await?;
        }
        Ok(())
    }
}

fn due(row: &Row) -> Result<Due, Error> {
    Ok(Due {
        id: row.int(0)?,
        time: row.int(1)?,
        key: row.text(2)?.to_owned(),
    })
}

impl Table for SqlTable {
    async fn scan(&mut self, skipped: Vec<&str>, limit: usize) -> Result<Vec<Due>, Error> {
        let params = params![self.conn.dialect().list(skipped), limit as i64];
        self.query("scan", &params).await?.iter().map(due).collect()
    }

    async fn begin(&mut self) -> Result<bool, Error> {
        self.conn.begin().await?;
        self.began = Instant::now();
        let prepare = SQL.get(self.conn.dialect(), "prepare");
        self.conn.script(&prepare).await?;
        Ok(self.conn.row(SQL, "take_turn", &[]).await?.int(0)? != 0)
    }

    async fn claim(&mut self, ids: &[i64]) -> Result<Vec<Due>, Error> {
        if self.conn.dialect() == Dialect::Mysql {
            self.add_aggregates(ids).await?;
        }
        let rows = self.query("claim", &self.list(ids)).await?;
        rows.iter().map(due).collect()
    }

    async fn transfer(&mut self, ids: &[i64]) -> Result<(), Error> {
        for (name, act) in [("copy", "insert into the outbox"), ("delete", "deletion")] {
            if self.change(name, ids).await? != ids.len() as u64 {
                let text = format!("a trigger or rule cancels its {act}");
                return Err(Error::new(ErrorKind::Data, text));
            }
        }
        Ok(())
    }

    async fn record_error(&mut self, id: i64, error: &str) -> Result<(), Error> {
        let params = params![id, error];
        self.conn.run(SQL, "record_error", &params).await.map(drop)
    }

    async fn end(&mut self, commit: bool) -> Result<(), Error> {
        let dialect = self.conn.dialect();
        if dialect == Dialect::Mysql {
            self.conn.script(&SQL.get(dialect, "end_turn")).await?;
        }
        match commit {
            true => self.conn.commit().await?,
            false => self.conn.rollback().await?,
        }
        // SQLite has no queue for its one write lock, so the application needs time to find it free.
        if dialect == Dialect::Sqlite {
            sleep(self.began.elapsed()).await;
        }
        Ok(())
    }
}
