use serde_json::{Value, json};

use super::{Severity, compare};

#[test]
fn each_kind_of_change_gets_its_verdict() {
    let cases = include_str!("cases.txt").lines();
    for case in cases.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let [old, new, expected] = case.split(" | ").collect::<Vec<_>>()[..] else {
            panic!("{case}");
        };
        let parse = |text| serde_json::from_str::<Value>(text).unwrap();
        let changes = compare(&parse(old), &parse(new));
        let shown = changes.iter().map(|change| match change.verdict {
            Severity::Breaking => format!("breaks({})", change.field),
            Severity::Undecided => format!("undecided({})", change.field),
        });
        let shown = shown.reduce(|a, b| format!("{a} {b}"));
        assert_eq!(
            shown.as_deref().unwrap_or("ok"),
            expected,
            "{case}\n{changes:?}"
        );
    }
}

/// The validator is the judge: nothing that passes may let in a payload that was refused before.
#[test]
fn a_change_that_passes_allows_nothing_new() {
    let mut random = fastrand::Rng::with_seed(7);
    let payloads: Vec<_> = (0..150).map(|_| payload(&mut random, 2)).collect();
    let mut passed = 0;
    for _ in 0..3000 {
        let old = schema(&mut random, 2);
        let mut new = old.clone();
        mutate(&mut random, &mut new);
        if old == new || !compare(&old, &new).is_empty() {
            continue;
        }
        passed += 1;
        let [before, after] = [&old, &new].map(|schema| jsonschema::validator_for(schema).unwrap());
        let admitted = payloads
            .iter()
            .find(|p| after.is_valid(p) && !before.is_valid(p));
        assert_eq!(admitted, None, "\n{old}\n{new}");
    }
    assert!(passed > 500, "only {passed} changes passed");
}

fn mutate(random: &mut fastrand::Rng, schema: &mut Value) {
    let members = schema.as_object_mut().unwrap();
    let (key, value) = keyword(random, 1);
    let inner = match members.get_mut(key) {
        Some(Value::Array(all)) => all.first_mut(),
        Some(all) if key.ends_with("roperties") && key != "additionalProperties" => {
            all.get_mut("a")
        }
        other => other,
    };
    if let Some(inner) = inner.filter(|inner| inner.is_object()) {
        mutate(random, inner);
    } else if random.bool() || members.remove(key).is_none() {
        members.insert(key.to_owned(), value);
    }
}

fn schema(random: &mut fastrand::Rng, depth: u8) -> Value {
    (0..random.u8(1..6))
        .map(|_| keyword(random, depth))
        .collect()
}

fn keyword(random: &mut fastrand::Rng, depth: u8) -> (&'static str, Value) {
    let kinds = ["object", "array", "string", "number", "integer", "null"];
    let small = json!(random.u8(..3));
    let choice = random.u8(..if depth == 0 { 8 } else { 18 });
    let mut inner = || schema(random, depth.saturating_sub(1));
    match choice {
        0 => ("type", json!(random.choice(kinds))),
        1 => ("enum", json!([payload(random, 0), "x", 1])),
        2 => ("minimum", small),
        3 => ("exclusiveMaximum", small),
        4 => ("maxLength", small),
        5 => ("minItems", small),
        6 => ("required", json!([random.choice(["a", "b"])])),
        7 => ("additionalProperties", json!(random.bool())),
        8 => ("properties", json!({ "a": inner() })),
        9 => ("properties", json!({ "a": inner(), "b": inner() })),
        10 => ("items", inner()),
        11 => ("anyOf", json!([inner(), inner()])),
        12 => ("allOf", json!([inner()])),
        13 => ("oneOf", json!([inner(), inner()])),
        14 => ("patternProperties", json!({ "a": inner() })),
        15 => ("prefixItems", json!([inner()])),
        16 => ("additionalProperties", inner()),
        _ => (
            ["not", "if", "then", "else"][usize::from(small == 0) + 2 * usize::from(depth == 1)],
            inner(),
        ),
    }
}

fn payload(random: &mut fastrand::Rng, depth: u8) -> Value {
    match random.u8(..if depth == 0 { 4 } else { 9 }) {
        0 => Value::Null,
        1 => json!(random.i8(-1..4)),
        2 => json!(f64::from(random.i8(-1..4)) + 0.5),
        3 => json!("x".repeat(random.usize(..4))),
        4 | 5 => (0..random.u8(..3))
            .map(|_| payload(random, depth - 1))
            .collect(),
        _ => (0..random.u8(..3))
            .map(|_| {
                (
                    random.choice(["a", "b", "c"]).unwrap(),
                    payload(random, depth - 1),
                )
            })
            .collect(),
    }
}
