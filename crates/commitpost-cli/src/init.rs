//! `commitpost init`

use commitpost::schema::printed;
use commitpost_core::Endpoint;
use commitpost_sql::{Database, schema};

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
    let url = Endpoint::parse(args.url.as_deref().unwrap_or("postgres://"))?;
    if let (true, Some(dialect)) = (args.print, Database::dialect_of(&url)) {
        say!("{}", printed(dialect).trim_end());
        return Ok(());
    }
    Ok(schema::init(&Database::new(&url)?).await?)
}
