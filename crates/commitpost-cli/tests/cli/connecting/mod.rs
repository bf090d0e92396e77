//! Database URLs, certificates, and the defaults that a server gives our sessions.

mod certificates;
mod defaults;
mod urls;

use commitpost_testkit::Output;

use crate::support::{Project, url};

/// Runs `doctor`, with all that it prints as `stderr`. The tests' passwords start with "hunter".
async fn doctor(address: &str) -> Output {
    let mut output = Project::to_file(&url(address)).run(&["doctor"]).await;
    assert!(!format!("{output:?}").contains("hunter"), "{output:?}");
    output.stderr = format!("{address}\n{}{}", output.stdout, output.stderr);
    output
}
