//! No bytes make the decoder panic, and no message that it accepts is the start of another.
#![no_main]

#[allow(dead_code)]
#[path = "../../crates/commitpost-sql/src/db/postgres/replication/pgoutput.rs"]
mod pgoutput;

use pgoutput::{Message, Packet};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Packet::decode(bytes);
    if Message::decode(bytes).is_ok() {
        assert!(Message::decode(&bytes[..bytes.len() - 1]).is_err());
    }
});
