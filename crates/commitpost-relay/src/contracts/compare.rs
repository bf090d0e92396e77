//! Whether a consumer written for one schema can read all that a changed schema allows.
//!
//! A change is compatible if every payload that the new schema allows is allowed by the old one,
//! and no field has gone. That cannot be decided for JSON Schema in general. So this compares
//! keyword by keyword where one keyword's meaning does not hang on others, and says "cannot decide"
//! for any other difference. It may be too wary; it never passes a change that it has not followed.

use std::ptr;

use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Breaking,
    Undecided,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchemaChange {
    pub verdict: Severity,
    /// Such as `lines[].price`. Empty for the payload as a whole.
    pub field: String,
    pub what: String,
}

/// Keywords whose differences are not followed.
const OPAQUE: &str = "allOf oneOf not if then else patternProperties propertyNames prefixItems \
    additionalItems contains minContains maxContains dependencies dependentRequired \
    dependentSchemas pattern multipleOf contentEncoding contentMediaType contentSchema";

/// Keywords that can allow more values, or that change the meaning of other keywords.
const ENTANGLING: &str = "patternProperties prefixItems minContains";

/// Keywords whose meaning depends on the whole rest of the schema.
const CONTEXTUAL: &str = "unevaluatedProperties unevaluatedItems $dynamicRef $recursiveRef";

/// Keywords that may stand beside a `$ref` without changing what it allows.
const ANNOTATIONS: &str = "$ref $schema $id $comment $defs definitions title description default \
    examples deprecated readOnly writeOnly";

/// Each bound, its exclusive twin, the type that it bounds, and whether it is a lower one.
const BOUNDS: [(&str, &str, &str, bool); 8] = [
    ("minimum", "exclusiveMinimum", "number", true),
    ("maximum", "exclusiveMaximum", "number", false),
    ("minLength", "", "string", true),
    ("maxLength", "", "string", false),
    ("minItems", "", "array", true),
    ("maxItems", "", "array", false),
    ("minProperties", "", "object", true),
    ("maxProperties", "", "object", false),
];

const ANY: &Value = &Value::Bool(true);

/// Alternatives within alternatives can take exponential time.
const MAX_STEPS: u32 = 200_000;

/// The changes that are not known to be compatible.
pub fn compare(old: &Value, new: &Value) -> Vec<SchemaChange> {
    let mut walk = Comparison {
        roots: (old, new),
        open: Vec::new(),
        steps: 0,
        changes: Vec::new(),
    };
    if old == new {
        return Vec::new();
    } else if old
        .get("$schema")
        .zip(new.get("$schema"))
        .is_some_and(|(a, b)| a != b)
    {
        walk.undecided("", "`$schema` changed, and with it what keywords mean");
    } else {
        walk.schema("", old, new);
    }
    walk.changes.dedup();
    walk.changes
}

struct Comparison<'a> {
    roots: (&'a Value, &'a Value),
    /// The pairs being compared. Meeting one again is recursion, and adds nothing.
    open: Vec<(&'a Value, &'a Value)>,
    steps: u32,
    changes: Vec<SchemaChange>,
}

impl<'a> Comparison<'a> {
    fn schema(&mut self, field: &str, old: &'a Value, new: &'a Value) {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return self.undecided("", "the schemas are too intricate to compare");
        }
        let (Some(old), Some(new)) = (resolve(self.roots.0, old), resolve(self.roots.1, new))
        else {
            if !self.same(old, new, &mut Vec::new()) {
                self.undecided(
                    field,
                    "it changed, and has a `$ref` beside other keywords or by anchor",
                );
            }
            return;
        };
        if old == ANY || new == false || is_among(&self.open, old, new) {
            return;
        } else if old == false {
            return self.breaking(field, "it is now allowed, and old consumers refuse it");
        } else if self.same(old, new, &mut Vec::new()) {
            return;
        }
        let contextual = |key: &&str| old.get(key).or(new.get(key)).is_some();
        if let Some(key) = CONTEXTUAL.split_whitespace().find(contextual) {
            return self.undecided(field, format!("it changed, and uses `{key}`"));
        }
        self.open.push((old, new));
        let first = self.changes.len();
        if !self.listed_values(field, old, new) {
            self.keywords(field, old, new);
            self.opaque_keywords(field, old, new, first);
        }
        self.open.pop();
    }

    /// Where the new schema lists plain values, tries each. Says whether that settled it.
    fn listed_values(&mut self, field: &str, old: &Value, new: &Value) -> bool {
        let plain = |values: &Vec<&Value>| !values.iter().any(|v| v.is_object() || v.is_array());
        let Some(values) = values(new).filter(plain) else {
            return false;
        };
        let (Ok(before), Ok(after)) = (
            jsonschema::validator_for(old),
            jsonschema::validator_for(new),
        ) else {
            return false;
        };
        if has_ref(old) || has_ref(new) {
            return false;
        }
        for value in values {
            if after.is_valid(value) && !before.is_valid(value) {
                self.breaking(field, format!("the value {value} is now allowed"));
            }
        }
        true
    }

    fn keywords(&mut self, field: &str, old: &'a Value, new: &'a Value) {
        let (before, after) = (types(old), types(new));
        let allows = |types: &Option<Vec<&str>>, kind: &str| {
            let fits = |own: &&str| *own == kind || (*own == "number" && kind == "integer");
            types.as_ref().is_none_or(|types| types.iter().any(fits))
        };
        let widened = after
            .as_ref()
            .is_none_or(|all| !all.iter().all(|kind| allows(&before, kind)));
        if let Some(before) = before.as_ref().filter(|_| widened) {
            let after = after.map_or("any".to_owned(), |types| types.join(" or "));
            let what = format!("its type changed from {} to {after}", before.join(" or "));
            return self.breaking(field, what);
        }
        let can_be = |kind| allows(&after, kind) || (kind == "number" && allows(&after, "integer"));
        if let Some(allowed) = values(old) {
            match values(new).map(|all| all.into_iter().find(|value| !allowed.contains(value))) {
                None => self.breaking(field, "it is no longer one of a list of values"),
                Some(Some(value)) => {
                    self.breaking(field, format!("the value {value} is now allowed"))
                }
                Some(None) => {}
            }
        }
        for (name, twin, kind, lower) in BOUNDS {
            let (before, after) = (bound(old, name, twin, lower), bound(new, name, twin, lower));
            if can_be(kind) && after < before {
                self.breaking(field, format!("its `{name}` was loosened or dropped"));
            }
        }
        if can_be("string")
            && old
                .get("format")
                .is_some_and(|was| new.get("format") != Some(was))
        {
            self.breaking(field, "its `format` was changed or dropped");
        }
        if can_be("array") {
            if old.get("uniqueItems") == Some(ANY) && new.get("uniqueItems") != Some(ANY) {
                self.breaking(field, "its items need no longer be unique");
            }
            let (before, after) = (child(old, "items"), child(new, "items"));
            if !before.is_array() && !after.is_array() {
                self.schema(&format!("{field}[]"), before, after);
            } else if !self.same(before, after, &mut Vec::new()) {
                self.undecided(field, "its list of `items` changed");
            }
        }
        if can_be("object") {
            self.object(field, old, new);
        }
    }

    fn object(&mut self, field: &str, old: &'a Value, new: &'a Value) {
        let member = |name: &str| match field {
            "" => name.to_owned(),
            _ => format!("{field}.{name}"),
        };
        let properties = |schema: &'a Value| schema.get("properties").and_then(Value::as_object);
        let (before, after) = (properties(old), properties(new));
        let has = |all: Option<&Map<_, _>>, name: &str| {
            all.and_then(|all| all.get(name))
                .is_some_and(|schema: &Value| schema != false)
        };
        for (name, schema) in before.into_iter().flatten() {
            match after.and_then(|all| all.get(name)) {
                Some(now) if now != false || schema == false => {
                    self.schema(&member(name), schema, now)
                }
                Some(_) | None => self.breaking(&member(name), "it was removed"),
            }
        }
        let required =
            |schema: &'a Value| list(schema, "required").iter().filter_map(Value::as_str);
        for name in required(old) {
            let removed = has(before, name) && !has(after, name);
            if !removed && !required(new).any(|other| other == name) {
                self.breaking(&member(name), "it is no longer required");
            }
        }
        let others = child(old, "additionalProperties");
        for (name, schema) in after.into_iter().flatten() {
            if before.is_some_and(|all| all.contains_key(name)) {
                continue;
            } else if others != ANY && old.get("patternProperties").is_some() {
                self.undecided(&member(name), "it was added beside `patternProperties`");
            } else if others == false && schema != false {
                let what = "it was added, and the old schema has `additionalProperties: false`";
                self.breaking(&member(name), what);
            } else {
                self.schema(&member(name), others, schema);
            }
        }
        self.schema(&member("*"), others, child(new, "additionalProperties"));
    }

    /// `first` is where this schema's changes start.
    fn opaque_keywords(&mut self, field: &str, old: &'a Value, new: &'a Value, first: usize) {
        let differs = |key: &&str| match (old.get(key), new.get(key)) {
            (Some(old), Some(new)) => !self.same(old, new, &mut Vec::new()),
            (old, new) => old.is_some() || new.is_some(),
        };
        let changed: Vec<_> = OPAQUE
            .split_whitespace()
            .chain(["anyOf"])
            .filter(differs)
            .collect();
        // What seemed to be gone may have moved into one of these.
        let moved_to = ["allOf", "anyOf", "oneOf", "if", "then", "else", "not"];
        if let Some(key) = changed
            .iter()
            .find(|key| moved_to.contains(key) && new.get(key).is_some())
        {
            for change in &mut self.changes[first..] {
                change.verdict = Severity::Undecided;
                change.what += &format!(", unless `{key}` makes up for it");
            }
        }
        for key in changed {
            let (before, after) = (list(old, key), list(new, key));
            let followed = match key {
                _ if old.get(key).is_none() => !ENTANGLING.split(' ').any(|word| word == key),
                "allOf" if before.len() == after.len() => before
                    .iter()
                    .zip(after)
                    .all(|(old, new)| self.fits(old, new)),
                "anyOf" if after.is_empty() => before.iter().any(|old| self.fits(old, new)),
                "anyOf" => after
                    .iter()
                    .all(|new| before.iter().any(|old| self.fits(old, new))),
                _ => false,
            };
            if !followed {
                self.undecided(field, format!("its `{key}` changed"));
            }
        }
    }

    fn fits(&mut self, old: &'a Value, new: &'a Value) -> bool {
        let first = self.changes.len();
        self.schema("", old, new);
        self.changes.split_off(first).is_empty()
    }

    /// Whether two schemas, and all that they refer to, are equal apart from annotations.
    fn same(&self, old: &'a Value, new: &'a Value, seen: &mut Vec<(&'a Value, &'a Value)>) -> bool {
        let (Value::Object(before), Value::Object(after)) = (old, new) else {
            return match (old, new) {
                (Value::Array(a), Value::Array(b)) => {
                    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| self.same(a, b, seen))
                }
                _ => old == new,
            };
        };
        before
            .keys()
            .chain(after.keys().filter(|key| !before.contains_key(*key)))
            .all(
                |key| match (key.as_str(), before.get(key), after.get(key)) {
                    (
                        "title" | "description" | "$comment",
                        None | Some(Value::String(_)),
                        None | Some(Value::String(_)),
                    ) => true,
                    ("const" | "enum", a, b) if a != b => false,
                    (
                        "$ref" | "$dynamicRef" | "$recursiveRef",
                        Some(Value::String(a)),
                        Some(Value::String(b)),
                    ) => {
                        let targets = target(self.roots.0, a).zip(target(self.roots.1, b));
                        targets.is_some_and(|(a, b)| {
                            is_among(seen, a, b) || {
                                seen.push((a, b));
                                self.same(a, b, seen)
                            }
                        })
                    }
                    (_, Some(a), Some(b)) => self.same(a, b, seen),
                    _ => false,
                },
            )
    }

    fn breaking(&mut self, field: &str, what: impl Into<String>) {
        self.note(Severity::Breaking, field, what.into());
    }

    fn undecided(&mut self, field: &str, what: impl Into<String>) {
        self.note(Severity::Undecided, field, what.into());
    }

    fn note(&mut self, verdict: Severity, field: &str, what: String) {
        let field = field.to_owned();
        self.changes.push(SchemaChange {
            verdict,
            field,
            what,
        });
    }
}

fn is_among(pairs: &[(&Value, &Value)], old: &Value, new: &Value) -> bool {
    pairs
        .iter()
        .any(|&(a, b)| ptr::eq(a, old) && ptr::eq(b, new))
}

fn target<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    root.pointer(reference.strip_prefix('#')?)
}

/// Follows `$ref`s that stand alone and point into the same file.
fn resolve<'a>(root: &'a Value, mut schema: &'a Value) -> Option<&'a Value> {
    for _ in 0..32 {
        let Some(reference) = schema.get("$ref") else {
            return Some(schema);
        };
        let harmless = |key: &String| ANNOTATIONS.split_whitespace().any(|word| word == key);
        schema.as_object()?.keys().all(harmless).then_some(())?;
        schema = target(root, reference.as_str()?)?;
    }
    None
}

fn has_ref(schema: &Value) -> bool {
    schema.to_string().contains("\"$ref\"")
}

fn child<'a>(schema: &'a Value, key: &str) -> &'a Value {
    schema.get(key).unwrap_or(ANY)
}

fn list<'a>(schema: &'a Value, key: &str) -> &'a [Value] {
    schema
        .get(key)
        .and_then(Value::as_array)
        .map_or(&[], Vec::as_slice)
}

/// `None` stands for every type.
fn types(schema: &Value) -> Option<Vec<&str>> {
    Some(match schema.get("type")?.as_str() {
        Some(one) => vec![one],
        None => list(schema, "type")
            .iter()
            .filter_map(Value::as_str)
            .collect(),
    })
}

fn values(schema: &Value) -> Option<Vec<&Value>> {
    let listed = schema
        .get("enum")
        .map(|_| list(schema, "enum").iter().collect());
    schema.get("const").map(|only| vec![only]).or(listed)
}

/// A greater result is a tighter bound. Whole numbers beyond a float's reach are told apart too.
fn bound(schema: &Value, name: &str, twin: &str, lower: bool) -> Option<(f64, i128, bool)> {
    let sign = if lower { 1 } else { -1 };
    let read = |key: &str, exclusive: bool| {
        let number = schema.get(key)?.as_number()?;
        let float = number.as_f64()?;
        let exact = number.as_i128().unwrap_or(float as i128);
        Some((float * sign as f64, exact.saturating_mul(sign), exclusive))
    };
    // Draft 4 writes `exclusiveMinimum: true` beside `minimum`.
    let (plain, exclusive) = (read(name, schema.get(twin) == Some(ANY)), read(twin, true));
    if exclusive > plain { exclusive } else { plain }
}

#[cfg(test)]
mod tests;
