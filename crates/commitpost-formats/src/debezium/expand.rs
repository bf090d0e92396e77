//! A JSON payload as a structure instead of a string. No member is dropped and no digit changed.

use serde_json::value::RawValue;

use super::{record::members, schema::Schema};

/// A schema is inferred no deeper than this, since each level reads its text again.
const DEEPEST: usize = 64;

/// Valid JSON without the spaces between its tokens.
pub fn compact(json: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
    let mut compact = json.to_owned();
    compact.retain(|character| {
        let keep = in_string || !character.is_ascii_whitespace();
        in_string ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        keep
    });
    compact
}

/// Nothing if no schema fits, as with an array of numbers and strings.
pub fn schema(json: &str, name: &str) -> Option<Schema> {
    Some(InferredType::of(json, 0)?.schema(name))
}

#[derive(PartialEq)]
enum InferredType {
    /// A null, or the items of an empty array.
    Unknown,
    Boolean,
    String,
    /// Its width: 32 bits, 64 bits or floating.
    Number(usize),
    Array(Box<InferredType>),
    Struct(Vec<(String, InferredType)>),
}

impl InferredType {
    fn of(json: &str, depth: usize) -> Option<Self> {
        let inner = |value: &RawValue| Self::of(value.get(), depth + 1);
        Some(match json.as_bytes().first().filter(|_| depth < DEEPEST)? {
            b'n' => Self::Unknown,
            b't' | b'f' => Self::Boolean,
            b'"' => Self::String,
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
                let mut items = items.into_iter();
                let merge = |all: Self, item| all.merge(inner(item)?);
                Self::Array(Box::new(items.try_fold(Self::Unknown, merge)?))
            }
            b'{' => {
                let fields = members(json).ok()?.into_iter();
                let fields = fields.map(|(name, value)| Some((name, inner(value)?)));
                Self::Struct(fields.collect::<Option<_>>()?)
            }
            _ if json.parse::<i32>().is_ok() => Self::Number(0),
            _ if json.parse::<i64>().is_ok() => Self::Number(1),
            _ => Self::Number(2),
        })
    }

    fn merge(self, other: Self) -> Option<Self> {
        Some(match (self, other) {
            (Self::Unknown, known) | (known, Self::Unknown) => known,
            (Self::Number(one), Self::Number(other)) => Self::Number(one.max(other)),
            (Self::Array(one), Self::Array(other)) => Self::Array(Box::new(one.merge(*other)?)),
            (Self::Struct(mut fields), Self::Struct(further)) => {
                for (name, shape) in further {
                    match fields.iter_mut().find(|(known, _)| *known == name) {
                        Some((_, known)) => {
                            *known = std::mem::replace(known, Self::Unknown).merge(shape)?;
                        }
                        None => fields.push((name, shape)),
                    }
                }
                Self::Struct(fields)
            }
            (one, other) => (one == other).then_some(one)?,
        })
    }

    fn schema(&self, name: &str) -> Schema {
        match self {
            Self::Unknown => Schema::of("bytes"),
            Self::Boolean => Schema::of("boolean"),
            Self::String => Schema::of("string"),
            Self::Number(width) => Schema::of(["int32", "int64", "double"][*width]),
            Self::Array(items) => Schema::array(&items.schema(name)),
            Self::Struct(fields) => {
                let fields = fields.iter();
                let fields =
                    fields.map(|(key, shape)| (key, shape.schema(&format!("{name}.{key}"))));
                Schema::structure(fields).named(name)
            }
        }
    }
}
