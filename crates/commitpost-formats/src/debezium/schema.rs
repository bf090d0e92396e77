//! Kafka Connect schemas, written as `JsonConverter` writes them.

use super::record::quoted;

#[derive(Clone)]
pub struct Schema {
    /// The members before `optional`, and those after it.
    head: String,
    tail: String,
    optional: bool,
}

impl Schema {
    /// An optional primitive, such as `int32`.
    pub fn of(kind: &str) -> Self {
        Self::new(format!(r#""type":"{kind}""#))
    }

    pub fn structure<N: AsRef<str>>(fields: impl IntoIterator<Item = (N, Self)>) -> Self {
        let fields = fields.into_iter().map(|(name, schema)| {
            let name = quoted(name.as_ref());
            schema.with(&format!(r#""field":{name}"#)).json()
        });
        let fields = Vec::from_iter(fields).join(",");
        Self::new(format!(r#""type":"struct","fields":[{fields}]"#))
    }

    pub fn array(items: &Self) -> Self {
        Self::new(format!(r#""type":"array","items":{}"#, items.json()))
    }

    pub fn required(self) -> Self {
        self.optional(false)
    }

    pub fn optional(self, optional: bool) -> Self {
        Self { optional, ..self }
    }

    pub fn named(self, name: &str) -> Self {
        self.with(&format!(r#""name":{}"#, quoted(name)))
    }

    /// A name that tells a consumer how to read the value.
    pub fn logical(self, name: &str) -> Self {
        self.named(name).with(r#""version":1"#)
    }

    pub fn parameters(self, parameters: &[(&str, String)]) -> Self {
        let each = parameters.iter();
        let each = each.map(|(name, value)| format!(r#""{name}":{}"#, quoted(value)));
        let all = Vec::from_iter(each).join(",");
        self.with(&format!(r#""parameters":{{{all}}}"#))
    }

    /// Adds a member, given as JSON.
    pub fn with(mut self, member: &str) -> Self {
        self.tail.extend([",", member]);
        self
    }

    pub fn json(&self) -> String {
        format!(
            r#"{{{},"optional":{}{}}}"#,
            self.head, self.optional, self.tail
        )
    }

    fn new(head: String) -> Self {
        Self {
            head,
            tail: String::new(),
            optional: true,
        }
    }
}
