//! NATS JetStream.

mod api;
mod connection;
mod journal;
mod lane;
mod sink;
mod source;

pub use self::{sink::sink, source::source};
use crate::topic::Naming;

/// The server closes a connection whose protocol line is over 4096 bytes.
const SUBJECT: Naming = Naming {
    noun: "NATS subject",
    max_bytes: 2048,
    allows: |c| !(c.is_whitespace() || c.is_control() || c == '*' || c == '>'),
    tokens: true,
};

/// A subject that may have wildcards.
const FILTER: Naming = Naming {
    allows: |c| !(c.is_whitespace() || c.is_control()),
    ..SUBJECT
};

fn matches(filter: &str, subject: &str) -> bool {
    let mut tokens = subject.split('.');
    for wanted in filter.split('.') {
        match tokens.next() {
            Some(_) if wanted == ">" => return true,
            Some(token) if wanted == "*" || wanted == token => {}
            Some(_) | None => return false,
        }
    }
    tokens.next().is_none()
}

fn headers(message: &async_nats::Message) -> impl Iterator<Item = (&str, &[u8])> {
    let all = message.headers.iter().flat_map(|headers| headers.iter());
    all.filter_map(|(name, values)| Some((name.as_ref(), values.first()?.as_str().as_bytes())))
}
