//! The `commitpost` command.

mod dead;
mod demo;
mod doctor;
mod drop;
mod import;
mod inbox;
mod init;
mod output;
mod progress;
mod repartition;
mod run;
mod schema;
mod selection;
mod snapshot;
mod status;

use std::{io::Write, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use selection::Selection;

/// Events that commit with your data and take effect once.
#[derive(Parser)]
#[command(name = "commitpost", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Subcommand)]
enum Command {
    /// Kill real processes, and compare a dual write with the outbox. Needs no server
    Demo(demo::Args),
    /// Create or upgrade commitpost's tables in a database
    Init(init::Args),
    /// Deliver events
    Run(run::Args),
    /// Check the source, the sinks and the state database, and say how to fix them
    Doctor,
    /// Show each pipeline's backlog and problems
    Status(status::Args),
    /// Look at, retry or discard the events that a sink refused
    #[command(subcommand)]
    Dead(dead::Command),
    /// Look at or skip the gaps that an ordered consumer waits on
    #[command(subcommand)]
    Inbox(inbox::Command),
    /// Check event contracts
    #[command(subcommand)]
    Schema(schema::Command),
    /// Move a Kafka topic's keys to its new partition count, keeping their order
    Repartition(repartition::Args),
    /// Print the config that replaces a Debezium connector; give the sink with --to URL
    Import(import::Args),
    /// Have a captured table's rows delivered again, while its changes flow
    Snapshot(snapshot::Args),
    /// Deliver the captured tables afresh after a gap, and remove the rows that have gone
    Rebuild(snapshot::RebuildArgs),
    /// Remove what a retired pipeline left on its servers
    Drop(drop::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| output::refuse_arguments(&error));
    output::start_logging();
    let result = tokio::runtime::Runtime::new()
        .map_err(Into::into)
        .and_then(|runtime| {
            let result = runtime.block_on(dispatch(cli));
            // A write to a pipe that nobody reads must not keep the process alive.
            runtime.shutdown_background();
            result
        });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::complain(&error);
            ExitCode::FAILURE
        }
    }
}

async fn dispatch(Cli { command, selection }: Cli) -> anyhow::Result<()> {
    match command {
        Command::Demo(args) => demo::run(args).await,
        Command::Init(args) => init::run(args).await,
        Command::Run(args) => run::run(args, selection.load()?).await,
        Command::Doctor => doctor::run(selection.load()?).await,
        Command::Status(args) => status::run(args, selection.load()?).await,
        Command::Dead(command) => dead::run(command, &selection).await,
        Command::Inbox(command) => inbox::run(command, &selection).await,
        Command::Schema(command) => schema::run(command),
        Command::Repartition(args) => repartition::run(args, selection.load()?).await,
        Command::Import(args) => import::run(args, selection.pipeline, &selection.to),
        Command::Snapshot(args) => snapshot::run(args, selection).await,
        Command::Rebuild(args) => snapshot::rebuild(args, selection).await,
        Command::Drop(args) => drop::run(args, selection).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "commitpost", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    }
}
