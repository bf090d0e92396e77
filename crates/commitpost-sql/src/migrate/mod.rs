//! Installs and checks the stored schema.

mod floor;

use std::{cmp::Ordering, time::Duration};

use commitpost::{
    schema::{FORMAT, script},
    sql::{Dialect, Error, ErrorKind, Executor, Statements},
};
use commitpost_core::Fault;

use crate::{Conn, Database};

const SQL: Statements = Statements(include_str!("migrate.sql"));

/// Brings a database to the current format, and returns the format that it had. Runs at the same
/// time take turns.
pub async fn init(database: &Database) -> Result<usize, Fault> {
    let work = async {
        let mut conn = database.connect_or_create(true).await?;
        floor::require(&mut conn).await?;
        conn.deadline = Duration::from_secs(3600);
        if conn.dialect() == Dialect::Sqlite {
            use_wal(&mut conn).await?;
        }
        conn.begin().await?;
        conn.rows(SQL, "lock", &[]).await?;
        let found = format(&mut conn).await?;
        if found == 0 {
            conn.script(&script(conn.dialect())).await?;
        }
        conn.commit().await?;
        if conn.dialect() == Dialect::Mysql {
            conn.rows(SQL, "unlock", &[]).await?;
        }
        Ok(found)
    };
    match work.await {
        Ok(found) if found > FORMAT => Err(too_new(database, found)),
        Ok(found) => Ok(found),
        Err(error) if error.kind == ErrorKind::Denied && database.dialect() == Dialect::Mysql => {
            Err(Fault::fatal(format!(
                "{database}: {error}. Run init again as a user with ALL on this database. Where the \
                 binlog is on, its triggers also need SUPER, or SET GLOBAL \
                 log_bin_trust_function_creators = 1"
            )))
        }
        Err(Error {
            kind: ErrorKind::Denied,
            message,
            ..
        }) => Err(Fault::fatal(format!(
            "{database}: {message}. Run init as the database's owner, or GRANT CREATE ON DATABASE \
             to this user, or hand the output of `commitpost init --print` to the owner"
        ))),
        Err(error) => Err(database.fault(error)),
    }
}

/// Refuses a database whose format is not the current one.
pub async fn check(database: &Database) -> Result<(), Fault> {
    let found = database
        .with(|mut conn| async move {
            floor::require(&mut conn).await?;
            format(&mut conn).await
        })
        .await?;
    match found.cmp(&FORMAT) {
        Ordering::Equal => Ok(()),
        Ordering::Greater => Err(too_new(database, found)),
        Ordering::Less => Err(Fault::fatal(format!(
            "{database}: commitpost's tables are {}. Run `commitpost init URL` on this database",
            if found == 0 {
                "missing"
            } else {
                "from an older release"
            }
        ))),
    }
}

/// The CloudEvents `source` of the database's events.
pub async fn source(conn: &mut Conn) -> Result<String, Error> {
    Ok(conn.row(SQL, "source", &[]).await?.text(0)?.to_owned())
}

async fn format(conn: &mut Conn) -> Result<usize, Error> {
    if conn.row(SQL, "installed", &[]).await?.int(0)? == 0 {
        return Ok(0);
    }
    Ok(conn.row(SQL, "format", &[]).await?.int(0)? as usize)
}

/// In any other journal mode the relay's reads would block the application's commits. SQLite does
/// not wait for the lock that this change needs, so we do.
async fn use_wal(conn: &mut Conn) -> Result<(), Error> {
    let mut tries = 0..100;
    loop {
        match conn.query("PRAGMA journal_mode = WAL", &[]).await {
            Err(error) if error.kind == ErrorKind::Contention && tries.next().is_some() => {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            result => return result.map(drop),
        }
    }
}

fn too_new(database: &Database, found: usize) -> Fault {
    Fault::fatal(format!(
        "{database}: its tables have format {found}, from a newer release; this one knows formats \
         up to {FORMAT}. Upgrade commitpost"
    ))
}
