//! Redis Streams. An entry has a field for each header, then `content-type` and `data`.

mod connection;
mod durability;
mod journal;
mod lane;
mod rights;
mod sink;
mod source;

pub use self::{sink::sink, source::source};
use crate::topic::Naming;

const KEY: Naming = Naming {
    noun: "Redis stream name",
    max_bytes: 1024,
    allows: |c| !c.is_control(),
    tokens: false,
};

const DATA: &str = "data";
