//! Running the binary in a folder of its own.

use std::{fs, path::PathBuf, process::Command};

use commitpost_testkit::{Output, Process, TempDir, command, temp_dir};
use serde_json::Value;

/// A working directory for `commitpost`.
pub struct Project {
    dir: TempDir,
}

impl Project {
    /// With no config file.
    pub fn empty() -> Self {
        Self { dir: temp_dir() }
    }

    /// With this text as `commitpost.toml`.
    pub fn new(config: &str) -> Self {
        let project = Self::empty();
        project.configure(config);
        project
    }

    pub fn configure(&self, config: &str) {
        fs::write(self.path("commitpost.toml"), config).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// For a test that sets variables.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut commitpost = command(env!("CARGO_BIN_EXE_commitpost"));
        commitpost.args(args).current_dir(&self.dir);
        commitpost
    }

    /// Runs a command to its end. Follow it with `.ok()` or `.fails_with(..)`.
    pub async fn run(&self, args: &[&str]) -> Output {
        Process::run(&mut self.command(args)).await
    }

    /// Starts `commitpost run`.
    pub fn relay(&self) -> Process {
        Process::spawn(&mut self.command(&["run"]))
    }

    /// Runs `commitpost run --drain`, which must succeed.
    pub async fn drain(&self) -> Output {
        self.run(&["run", "--drain"]).await.ok()
    }

    /// The whole lines that a `file://` sink has written so far.
    pub fn events(&self, file: &str) -> Vec<Value> {
        let bytes = fs::read(self.path(file)).unwrap_or_default();
        json_lines(&String::from_utf8_lossy(&bytes))
    }
}

/// Parses each whole line.
pub fn json_lines(text: &str) -> Vec<Value> {
    let lines = text.split_inclusive('\n').filter(|l| l.ends_with('\n'));
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|e| panic!("{e}: {line}"));
    lines.map(parse).collect()
}

/// The config of one pipeline, from the lines of its own table, its source's and each sink's.
pub fn pipeline(name: &str, settings: &str, source: &str, sinks: &[&str]) -> String {
    let sink = |lines| format!("[[pipelines.{name}.sinks]]\n{lines}\n");
    let sinks: String = sinks.iter().map(sink).collect();
    format!("[pipelines.{name}]\n{settings}\n[pipelines.{name}.source]\n{source}\n{sinks}")
}

/// The `url` line of a source or sink.
pub fn url(url: &str) -> String {
    format!("url = {url:?}\n")
}
