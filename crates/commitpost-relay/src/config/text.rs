//! Reads TOML and fills in `${VARIABLE}`s. No message quotes the file, which may hold secrets.

use commitpost_core::Fault;
use serde_json::{Map, Value};

pub(super) fn parse(text: &str) -> Result<Map<String, Value>, Fault> {
    let mut values: Map<String, Value> =
        toml::from_str(text).map_err(|error| explain(text, &error))?;
    values
        .iter_mut()
        .try_for_each(|(key, value)| expand(key, value))?;
    Ok(values)
}

fn explain(text: &str, error: &toml::de::Error) -> Fault {
    let start = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
    let number = text[..start].matches('\n').count() + 1;
    let line = text.lines().nth(number - 1).unwrap_or_default();
    let hint = match line
        .chars()
        .find(|&c| "“”‘’„".contains(c) || is_invisible(c))
    {
        Some(c) if is_invisible(c) => format!(
            ". The line has the invisible character U+{:04X}: retype it",
            c as u32
        ),
        Some(_) => ". The line has curly quotes: use straight ones".to_owned(),
        None if line.contains('\\') => ". Text with backslashes goes in 'single quotes'".to_owned(),
        None => String::new(),
    };
    Fault::fatal(format!(
        "line {number} is not valid TOML: {}{hint}",
        error.message().trim()
    ))
}

fn is_invisible(c: char) -> bool {
    !matches!(c, ' ' | '\t')
        && (c.is_whitespace() || c.is_control() || matches!(c, '\u{200b}' | '\u{feff}'))
}

/// Works on parsed values, so a variable's text can never become TOML. `$${` stands for `${`.
fn expand(path: &str, value: &mut Value) -> Result<(), Fault> {
    match value {
        Value::Object(table) => table
            .iter_mut()
            .try_for_each(|(key, value)| expand(&format!("{path}.{key}"), value)),
        Value::Array(items) => items.iter_mut().try_for_each(|item| expand(path, item)),
        Value::String(text) => {
            *text = substitute(text).map_err(|fault| fault.about(path))?;
            Ok(())
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => Ok(()),
    }
}

fn substitute(mut rest: &str) -> Result<String, Fault> {
    let mut done = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            done.extend([before, "${"]);
            rest = after;
            continue;
        }
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let Some((name, after)) = after.split_once('}').filter(|(name, _)| is_name(name)) else {
            return Err(Fault::fatal(
                "`${` must start a variable, as in ${DATABASE_URL}. For the characters themselves write `$${`",
            ));
        };
        let unset = |_| {
            Fault::fatal(format!(
                "the environment variable {name} is not set. Run `export {name}=...` first"
            ))
        };
        let mut value = std::env::var(name).map_err(unset)?;
        done.push_str(before);
        // In a password's place these would be decoded, or end the URL's authority.
        if done.contains("://") && done.ends_with(':') && after.starts_with('@') {
            for character in ['%', '/', '?', '#', '@'] {
                value = value.replace(character, &format!("%{:02X}", character as u8));
            }
        }
        done.push_str(&value);
        rest = after;
    }
    Ok(done + rest)
}
