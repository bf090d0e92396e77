//! What the config says about captured tables, and how tables and columns are named.

use std::fmt;

use commitpost_core::{Fault, Settings};

use crate::source::wants_snapshot;

pub struct CaptureOptions {
    pub tables: Vec<DottedName>,
    /// Whether the rows that a table already has are delivered when it is first captured.
    pub snapshot: bool,
    include: Vec<DottedName>,
    exclude: Vec<DottedName>,
}

/// A dotted name, each part in double quotes or not.
#[derive(Clone, Debug)]
pub struct DottedName {
    written: String,
    /// Each with whether it was quoted.
    parts: Vec<(String, bool)>,
}

impl CaptureOptions {
    /// Takes `capture`, `snapshot`, `include_columns` and `exclude_columns`.
    pub fn read(settings: &mut Settings) -> Result<Self, Fault> {
        let mut names = |key, parts: [usize; 2], example: &str| {
            let name = |text: &String| {
                let name = DottedName::parse(text).filter(|name| parts.contains(&name.parts.len()));
                let wrong = || {
                    format!(
                        "`{key}`: write {text:?} like {example:?}, with double quotes around a part that has a dot"
                    )
                };
                name.ok_or_else(|| Fault::Fatal(wrong()))
            };
            let texts = settings.list(key)?.unwrap_or_default();
            texts.iter().map(name).collect::<Result<Vec<_>, _>>()
        };
        let tables = names("capture", [1, 2], "public.orders")?;
        let include = names("include_columns", [2, 3], "public.orders.total")?;
        let exclude = names("exclude_columns", [2, 3], "public.orders.total")?;
        if tables.is_empty() {
            let text = r#"`capture` names no table. Write capture = ["public.orders"]"#;
            return Err(Fault::fatal(text));
        }
        if settings.peek("table").is_some() {
            let text = "a source reads an outbox `table` or has `capture`. Give each a pipeline";
            return Err(Fault::fatal(text));
        }
        Ok(Self {
            tables,
            snapshot: wants_snapshot(settings)?,
            include,
            exclude,
        })
    }

    /// Says what a start is busy with, if that may take a while.
    pub fn announce(&self) {
        if self.tables.len() >= 10 {
            tracing::info!("checking the {} captured tables", self.tables.len());
        }
    }

    /// Whether the lists let a column through. A key's columns are captured whatever this says.
    pub fn captures(&self, schema: &str, table: &str, column: &str) -> bool {
        let listed = |name: &DottedName| name.is(&[schema, table, column]);
        let mut included = self.include.iter();
        let is_limited = included.any(|name| name.is_column_of(&[schema, table]));
        (!is_limited || self.include.iter().any(listed)) && !self.exclude.iter().any(listed)
    }

    /// The names that `exclude_columns` gives for a table's columns, as they are written.
    pub fn excluded(&self, schema: &str, table: &str) -> Vec<&str> {
        let names = self.exclude.iter();
        let names = names.filter(|name| name.is_column_of(&[schema, table]));
        Vec::from_iter(names.filter_map(|name| Some(name.parts.last()?.0.as_str())))
    }

    /// Refuses lists that name a column which is not there: a misspelt secret would be published.
    /// `columns` has the schema, table and name of each column, and whether it is in the key.
    pub fn check_columns(&self, columns: &[([&str; 3], bool)]) -> Result<(), Fault> {
        for (key, names) in [("include", &self.include), ("exclude", &self.exclude)] {
            for name in names {
                let mut found = columns.iter().filter(|(column, _)| name.is(column));
                let flaw = match found.clone().next() {
                    None => "is no column of a captured table. Correct it or remove it",
                    Some(_) if key == "exclude" && found.any(|&(_, is_key)| is_key) => {
                        "is part of the table's key, which names each event. Remove it"
                    }
                    Some(_) => continue,
                };
                return Err(Fault::fatal(format!("`{key}_columns`: {name} {flaw}")));
            }
        }
        Ok(())
    }
}

impl DottedName {
    pub fn parse(text: &str) -> Option<Self> {
        let (mut parts, mut rest) = (Vec::new(), text.trim());
        loop {
            let mut part = String::new();
            let quoted = rest.starts_with('"');
            while let Some(inside) = rest.strip_prefix('"') {
                let (piece, after) = inside.split_once('"')?;
                part.extend([piece, if after.starts_with('"') { "\"" } else { "" }]);
                rest = after;
            }
            if !quoted {
                let (piece, after) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
                (part, rest) = (piece.to_owned(), after);
            }
            if part.is_empty() || part.contains('\0') {
                return None;
            }
            parts.push((part, quoted));
            if rest.is_empty() {
                let written = text.to_owned();
                return Some(Self { written, parts });
            }
            rest = rest.strip_prefix('.')?;
        }
    }

    /// The parts as SQL reads them, in lower case unless quoted, and then as they are written.
    pub fn readings(&self) -> [Vec<String>; 2] {
        [true, false].map(|fold| {
            let part = |(text, quoted): &(String, bool)| match fold && !quoted {
                true => text.to_ascii_lowercase(),
                false => text.clone(),
            };
            self.parts.iter().map(part).collect()
        })
    }

    /// Whether it can mean this fully qualified thing.
    fn is(&self, full: &[&str]) -> bool {
        can_mean(&self.parts, full)
    }

    fn is_column_of(&self, table: &[&str]) -> bool {
        can_mean(&self.parts[..self.parts.len() - 1], table)
    }
}

fn can_mean(parts: &[(String, bool)], full: &[&str]) -> bool {
    let fits = |((text, quoted), actual): (&(String, bool), &&str)| {
        let folded = text.bytes().map(|byte| byte.to_ascii_lowercase());
        text == actual || (!quoted && folded.eq(actual.bytes()))
    };
    parts.iter().rev().zip(full.iter().rev()).all(fits)
}

impl fmt::Display for DottedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

/// `schema.table` as events give it. A part is in quotes only if it could not be told apart without.
pub fn table_name(schema: &str, table: &str) -> String {
    let part = |text: &str| match text.contains(['.', '"']) || text.trim() != text {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text.to_owned(),
    };
    format!("{}.{}", part(schema), part(table))
}

/// Undoes [`table_name`].
pub fn split_table_name(name: &str) -> Option<[String; 2]> {
    let [_, written] = DottedName::parse(name)?.readings();
    written.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_table_name_splits_into_what_it_was_made_of() {
        for name in ["orders", "Order Items", "a.b", "\"", "say \"hi\".", " x "] {
            let split = split_table_name(&table_name(name, name));
            assert_eq!(split, Some([name.to_owned(), name.to_owned()]));
        }
    }

    #[test]
    fn a_broken_name_is_refused() {
        for text in ["", ".", "a.", "\"a", "\"a\"b", "a..b", "\"\""] {
            assert!(DottedName::parse(text).is_none(), "{text}");
        }
    }
}
