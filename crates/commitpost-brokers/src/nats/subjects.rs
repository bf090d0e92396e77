//! Subjects with wildcards, and what a stream's subject transform makes of them.

use serde::Deserialize;

/// Whether `filter` matches all that `subject` does, which may have wildcards too.
pub fn matches(filter: &str, subject: &str) -> bool {
    let mut tokens = subject.split('.');
    for wanted in filter.split('.') {
        match tokens.next() {
            Some(_) if wanted == ">" => return true,
            Some(token) if wanted == token || (wanted == "*" && token != ">") => {}
            Some(_) | None => return false,
        }
    }
    tokens.next().is_none()
}

/// The filter for the subjects that both match, if there are any.
pub fn overlap(one: &str, other: &str) -> Option<String> {
    let (mut one, mut other, mut both) = (one.split('.'), other.split('.'), Vec::new());
    loop {
        match (one.next(), other.next()) {
            (None, None) => break,
            (Some(">"), Some(token)) => {
                both.extend([token].into_iter().chain(other));
                break;
            }
            (Some(token), Some(">")) => {
                both.extend([token].into_iter().chain(one));
                break;
            }
            (Some("*"), Some(token)) | (Some(token), Some("*")) => both.push(token),
            (Some(token), Some(same)) if token == same => both.push(token),
            (Some(_), _) | (None, Some(_)) => return None,
        }
    }
    Some(both.join("."))
}

pub fn has_wildcard(filter: &str) -> bool {
    filter.split('.').any(|token| token == "*" || token == ">")
}

/// A stream stores what is published to `src` under `dest`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct SubjectTransform {
    src: String,
    dest: String,
}

impl SubjectTransform {
    fn source(&self) -> &str {
        if self.src.is_empty() { ">" } else { &self.src }
    }

    pub fn renames(&self, topic: &str) -> bool {
        !self.dest.is_empty() && overlap(topic, self.source()).is_some()
    }

    /// The filter for the subjects that the transform makes of `topic`, unless other published
    /// subjects would match it too.
    pub fn apply(&self, topic: &str) -> Option<String> {
        let renamed = overlap(topic, self.source())?;
        let tokens = Vec::from_iter(renamed.split('.'));
        let (mut captured, mut rest) = (Vec::new(), None);
        for (index, wanted) in self.source().split('.').enumerate() {
            match wanted {
                "*" => captured.push(*tokens.get(index)?),
                ">" => rest = Some(tokens.get(index..)?.join(".")),
                _ => {}
            }
        }
        let (mut unused, mut stored) = (captured.clone(), Vec::new());
        for token in self.dest.split('.') {
            stored.push(match function(token) {
                None if token == ">" => rest.take()?,
                None => token.to_owned(),
                Some((name, number)) if name == "wildcard" => {
                    let index = number.parse::<usize>().ok()?.checked_sub(1)?;
                    *unused.get_mut(index)? = "*";
                    captured[index].to_owned()
                }
                Some((name, _)) if name == "partition" => "*".to_owned(),
                Some(_) => return None,
            });
        }
        let exact = unused.iter().all(|token| *token == "*") && rest.is_none_or(|rest| rest == ">");
        exact.then(|| stored.join("."))
    }

    /// Whether some subject that the transform makes could match `topic`.
    pub fn may_give(&self, topic: &str) -> bool {
        let dest = self.dest.split('.');
        let dest = dest.map(|token| function(token).map_or(token, |_| "*"));
        overlap(topic, &Vec::from_iter(dest).join(".")).is_some()
    }
}

/// The name and arguments of `{{ name(arguments) }}`. `$1` is an older `{{wildcard(1)}}`.
fn function(token: &str) -> Option<(String, &str)> {
    if let Some(number) = token.strip_prefix('$').filter(|n| n.parse::<u32>().is_ok()) {
        return Some(("wildcard".to_owned(), number));
    }
    let call = token.strip_prefix("{{")?.strip_suffix("}}")?.trim();
    let (name, arguments) = call.strip_suffix(')')?.split_once('(')?;
    Some((name.trim().to_ascii_lowercase(), arguments.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_is_followed_through_a_transform_unless_others_end_up_beside_it() {
        for (src, dest, topic, stored) in [
            ("", "x.>", "a.b", Some("x.a.b")),
            ("a.>", "x.>", "*.b.*", Some("x.b.*")),
            ("a.b", "x", "a.>", Some("x")),
            ("*.*", "$2.{{ Wildcard(1) }}", "a.b", Some("b.a")),
            ("a.*", "{{partition(3,1)}}.$1", "a.b", Some("*.b")),
            ("a.*", "x", "a.*", Some("x")),
            ("a.*", "x", "a.b", None),
            ("a.*", "{{split(1,-)}}", "a.b", None),
        ] {
            let (src, dest) = (src.to_owned(), dest.to_owned());
            let transform = SubjectTransform { src, dest };
            assert_eq!(transform.apply(topic).as_deref(), stored, "{transform:?}");
        }
    }
}
