//! Names as SQL and the config write them.

/// The parts of a dotted name such as ``shop.`order items` ``. Double quotes serve as backticks do.
pub(crate) fn split(name: &str) -> Vec<String> {
    let (mut parts, mut part, mut open) = (Vec::new(), String::new(), None);
    let mut chars = name.chars().peekable();
    while let Some(char) = chars.next() {
        match (char, open) {
            ('.', None) => parts.push(std::mem::take(&mut part)),
            ('`' | '"', None) => open = Some(char),
            _ if open == Some(char) && chars.next_if_eq(&char).is_none() => open = None,
            _ => part.push(char),
        }
    }
    parts.push(part);
    parts
}

/// A table's database, if it is given, and its name.
pub(crate) fn table(name: &str) -> (Option<String>, String) {
    match <[String; 2]>::try_from(split(name)) {
        Ok([database, table]) => (Some(database), table),
        Err(parts) => (None, parts.join(".")),
    }
}
