//! Putting a benchmark's table into a Markdown page.

use std::{fs, path::Path};

use anyhow::Context;

use crate::table::Table;

/// Replaces the table that follows the line `<!-- NAME -->` and an empty one.
pub fn update(path: &Path, table: &Table) -> anyhow::Result<()> {
    let (page, marker) = (
        fs::read_to_string(path)?,
        format!("<!-- {} -->\n\n", table.name),
    );
    let parts = page.split_once(&marker);
    let (before, rest) = parts.with_context(|| format!("it lacks {marker:?}"))?;
    let lines = rest.split_inclusive('\n');
    let after = String::from_iter(lines.skip_while(|line| line.starts_with('|')));
    Ok(fs::write(path, format!("{before}{marker}{table}{after}"))?)
}
