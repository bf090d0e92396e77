//! `commitpost init`

use anyhow::Context;
use commitpost::{
    schema::{FORMAT, printed},
    sql::Dialect,
};
use commitpost_core::Endpoint;
use commitpost_sql::{Database, migrate};

use crate::output::say;

#[derive(clap::Args)]
pub struct Args {
    /// The database, such as postgres://user@host/database or sqlite://app.db
    #[arg(required_unless_present = "print")]
    url: Option<String>,
    /// Print the SQL for a migration tool, and connect to nothing [default dialect: PostgreSQL]
    #[arg(long)]
    print: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let database = args
        .url
        .map(|url| Database::new(&Endpoint::parse(&url)?))
        .transpose()?;
    if args.print {
        let dialect = database.map_or(Dialect::Postgres, |database| database.dialect());
        say!("{}", printed(dialect).trim_end());
        return Ok(());
    }
    let database = database.context("give the database's URL")?;
    match migrate::init(&database).await? {
        0 => tracing::info!("{database}: created commitpost's tables"),
        FORMAT => tracing::info!("{database}: commitpost's tables are up to date"),
        old => {
            tracing::info!("{database}: upgraded commitpost's tables from format {old} to {FORMAT}")
        }
    }
    Ok(())
}
