//! Reads the settings out of JSON or Java properties. No message quotes the file, which may hold secrets.

use std::{io::Read, path::Path};

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value};

const MOST_BYTES: u64 = 1 << 20;

/// In the file's order, repeats included.
pub fn read(path: &Path) -> anyhow::Result<Vec<(String, String)>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?
        .take(MOST_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MOST_BYTES,
        "it is over 1 MiB, which no connector's config is"
    );
    let text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'));
    let text = text.context("the file is not UTF-8. Save it with the UTF-8 encoding")?;
    let text = text.trim_start_matches('\u{feff}');
    let settings = match text.trim_start().starts_with(['{', '[']) {
        true => json(text)?,
        false if text.contains("\"connector.class\"") => {
            bail!("it looks like JSON with something before the opening brace. Remove that")
        }
        false => properties(text)?,
    };
    let invisible = |c: char| matches!(c, '\u{a0}' | '\u{200b}' | '\u{feff}');
    for (key, value) in &settings {
        let odd = key
            .chars()
            .find(|&c| !c.is_ascii())
            .or(value.chars().find(|&c| invisible(c)));
        if let Some(odd) = odd.filter(|_| key.contains('.') && !key.contains("password")) {
            let name: String = key
                .chars()
                .filter(char::is_ascii_graphic)
                .take(80)
                .collect();
            bail!(
                "the setting `{name}` has the character U+{:04X} in it. Retype it",
                odd as u32
            );
        }
    }
    Ok(settings)
}

/// The body of a request to Kafka Connect, or its answer: with or without `config` around it.
fn json(text: &str) -> anyhow::Result<Vec<(String, String)>> {
    let value: Value = serde_json::from_str(text).context("it is not valid JSON")?;
    let Value::Object(mut outer) = value else {
        bail!("it must be one JSON object, for one connector");
    };
    let mut members = Map::new();
    if let Some(Value::Object(config)) = outer.get_mut("config").map(Value::take) {
        members = config;
        // What Kafka Connect adds to its answers.
        outer.retain(|key, _| !["config", "tasks", "type"].contains(&key.as_str()));
    }
    outer.append(&mut members);
    let set = outer.into_iter().filter(|(_, value)| !value.is_null());
    set.map(|(key, value)| match value {
        Value::String(text) => Ok((key, text.trim().to_owned())),
        Value::Bool(_) | Value::Number(_) => Ok((key, value.to_string())),
        Value::Null | Value::Array(_) | Value::Object(_) => {
            bail!("the value of {key:?} must be text, as Kafka Connect requires")
        }
    })
    .collect()
}

/// As `java.util.Properties` reads them.
fn properties(text: &str) -> anyhow::Result<Vec<(String, String)>> {
    const BLANK: [char; 3] = [' ', '\t', '\x0c'];
    let text = text.replace("\r\n", "\n");
    let mut lines = text
        .split(['\n', '\r'])
        .map(|line| line.trim_start_matches(BLANK))
        .zip(1..);
    let mut settings = Vec::new();
    while let Some((line, number)) = lines.next() {
        if line.is_empty() || line.starts_with(['#', '!']) {
            continue;
        }
        let mut line = line.to_owned();
        while (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
            line.pop();
            line.push_str(lines.next().map_or("", |(line, _)| line));
        }
        let mut escaped = false;
        let end = line.find(|c| {
            let ends = !escaped && (BLANK.contains(&c) || c == '=' || c == ':');
            escaped = c == '\\' && !escaped;
            ends
        });
        let (key, rest) = line.split_at(end.unwrap_or(line.len()));
        let rest = rest.trim_start_matches(BLANK);
        let value = rest
            .strip_prefix(['=', ':'])
            .unwrap_or(rest)
            .trim_matches(BLANK);
        let both = unescape(key).zip(unescape(value));
        settings.push(both.with_context(|| format!("line {number} has a malformed \\u escape"))?);
    }
    Ok(settings)
}

fn unescape(text: &str) -> Option<String> {
    let (mut units, mut characters) = (Vec::new(), text.chars());
    while let Some(character) = characters.next() {
        let character = match (character == '\\').then(|| characters.next()).flatten() {
            Some('u') => {
                let digits: String = characters.by_ref().take(4).collect();
                units.push(
                    u16::from_str_radix(&digits, 16)
                        .ok()
                        .filter(|_| digits.len() == 4)?,
                );
                continue;
            }
            Some('t') => '\t',
            Some('n') => '\n',
            Some('r') => '\r',
            Some('f') => '\x0c',
            Some(other) => other,
            None => character,
        };
        units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16(&units).ok()
}
