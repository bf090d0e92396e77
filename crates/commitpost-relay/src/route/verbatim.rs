//! A row change holds some values twice: in its row, and as text under `verbatim`.
//!
//! Mirrors and the Debezium format prefer the text. So if a transform removed or changed a value and
//! its text stayed, the sink would get the old value all the same.

use std::collections::BTreeMap;

use serde_json::value::{RawValue, to_raw_value};

type Members<'a> = BTreeMap<String, &'a RawValue>;

/// The payload `new` without the texts of the values that differ from `old`'s. Nothing if it has no
/// texts.
pub fn without_stale(old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
    let mut data: Members<'_> = serde_json::from_slice(new).ok()?;
    let mut texts = members(data.remove("verbatim")?)?;
    let was = row(&serde_json::from_slice(old).unwrap_or_default());
    let is = row(&data);
    texts.retain(|column, _| {
        let [was, is] = [&was, &is].map(|row| {
            let json = row.get(column)?.get();
            jaq_json::read::parse_single(json.as_bytes()).ok()
        });
        was.is_some() && was == is
    });
    let kept = to_raw_value(&texts).expect("names and raw JSON are plain data");
    if !texts.is_empty() {
        data.insert("verbatim".to_owned(), &*kept);
    }
    Some(serde_json::to_vec(&data).expect("names and raw JSON are plain data"))
}

fn members(json: &RawValue) -> Option<Members<'_>> {
    serde_json::from_str(json.get()).ok()
}

/// The row, `before` or `after`, whose values the verbatim texts repeat.
fn row<'a>(data: &Members<'a>) -> Members<'a> {
    let side = |name: &str| data.get(name).copied().and_then(members);
    side("after").or_else(|| side("before")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_is_removed_or_changed_loses_its_text() {
        let texts = r#""verbatim":{"a":"\"a@b\"","b":"[\n1]"}"#;
        let change = |row: &str| format!(r#"{{"after":{row},{texts}}}"#).into_bytes();
        let old = change(r#"{"a":"a@b","b":[ 1]}"#);
        for (row, rest) in [
            (r#"{"a":"a@b","b":[1]}"#, format!(",{texts}")),
            (r#"{"b":[1]}"#, r#","verbatim":{"b":"[\n1]"}"#.to_owned()),
            (r#"{"a":"hidden","b":[]}"#, String::new()),
        ] {
            let sent = String::from_utf8(without_stale(&old, &change(row)).unwrap()).unwrap();
            assert_eq!(sent, format!(r#"{{"after":{row}{rest}}}"#));
        }
    }
}
