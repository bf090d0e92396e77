//! `commitpost schema`

use std::{
    path::{Path, PathBuf},
    process,
};

use anyhow::Context;
use commitpost_relay::contracts::{Contracts, SchemaChange, Severity, compare};

use crate::output::{inert, say};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fail if a released contract has changed in a way that would break its consumers
    Check {
        /// The folder of JSON Schemas, each named EVENT_TYPE/VERSION.json
        #[arg(default_value = "contracts")]
        folder: PathBuf,
        /// The released contracts: another folder, or a git revision such as origin/main
        #[arg(long, value_name = "FOLDER|REVISION")]
        against: String,
        /// Pass changes that cannot be decided, once you have judged them yourself
        #[arg(long)]
        allow_undecided: bool,
    },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let Command::Check {
        folder,
        against,
        allow_undecided,
    } = command;
    let proposed = Contracts::from_folder(&folder)?;
    let released = match Path::new(&against).is_dir() {
        true => Contracts::from_folder(against.as_ref())?,
        false => from_git(&folder, &against).with_context(|| {
            format!("--against {against} is no folder, and cannot be read as a git revision")
        })?,
    };
    let (mut compared, mut breaking, mut undecided) = (0, 0, 0);
    for (event_type, versions) in &released.0 {
        let current = proposed.0.get(event_type);
        for (version, old) in versions {
            let Some((new, all)) = current.and_then(|all| Some((all.get(version)?, all))) else {
                let file = old.file.display();
                tracing::warn!(
                    "{file} is gone. Make sure that no such event is written or replayed"
                );
                continue;
            };
            compared += 1;
            let changes = compare(&old.schema, &new.schema);
            for change in &changes {
                say!(
                    "{}: {}",
                    folder.join(&new.file).display(),
                    inert(&describe(change))
                );
                match change.verdict {
                    Severity::Breaking => breaking += 1,
                    Severity::Undecided => undecided += 1,
                }
            }
            if !changes.is_empty() {
                let next = all.keys().last().unwrap_or(version).saturating_add(1);
                say!(
                    "  To be safe, restore this file, publish the change as a new version, \
                     {event_type}/{next}.json, and write those events with schema_version = {next}."
                );
            }
        }
    }
    anyhow::ensure!(
        breaking == 0,
        "changes that would break old consumers: {breaking}. Make them in a new version"
    );
    anyhow::ensure!(
        undecided == 0 || allow_undecided,
        "cannot decide on {undecided} of the changes. Make them in a new version, or judge them \
         yourself and pass --allow-undecided"
    );
    say!("contracts compared: {compared}. None is known to break its consumers");
    Ok(())
}

fn describe(
    SchemaChange {
        verdict,
        field,
        what,
    }: &SchemaChange,
) -> String {
    let verdict = match verdict {
        Severity::Breaking => "breaking",
        Severity::Undecided => "cannot decide",
    };
    match field.as_str() {
        "" => format!("{verdict}: the payload: {what}"),
        field => format!("{verdict}: field `{field}`: {what}"),
    }
}

/// The folder as it is in a revision. It may not exist there yet.
fn from_git(folder: &Path, revision: &str) -> anyhow::Result<Contracts> {
    let git = |args: &[&str]| {
        let mut git = process::Command::new("git");
        let output = git
            .arg("-C")
            .arg(folder)
            .args(args)
            .output()
            .context("running git")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        anyhow::ensure!(output.status.success(), "{}", complaint.trim());
        Ok(output.stdout)
    };
    let names = git(&[
        "ls-tree",
        "-r",
        "-z",
        "--name-only",
        "--end-of-options",
        revision,
    ])?;
    let mut files = Vec::new();
    for name in str::from_utf8(&names)?.split('\0') {
        if Contracts::is_contract(name.as_ref()) {
            let object = format!("{revision}:./{name}");
            files.push((name.into(), git(&["cat-file", "blob", &object])?));
        }
    }
    Ok(Contracts::from_files(files)?)
}
