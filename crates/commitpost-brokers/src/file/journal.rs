//! Reads back the file that a sink appends to.

use std::{fs::File, io, path::Path, sync::Arc};

use commitpost_core::{Fault, Room, Stored, Visitor};
use commitpost_formats::Decoder;

use super::{blocking, scan::Scanner};

const CHUNK: Room = Room {
    events: 2048,
    bytes: 2 << 20,
};
const MAX_LINE: u64 = 1 << 30;

pub(super) async fn read(path: &Path, decoder: Decoder, visit: Visitor<'_>) -> Result<(), Fault> {
    let name = path.display().to_string();
    let unreadable = |error| Fault::outage(format!("cannot read {name}: {error}"));
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => Arc::new(opened.map_err(unreadable)?),
    };
    let scanner = Scanner {
        name: name.clone(),
        max_line: MAX_LINE,
        end: Some(file.metadata().map_err(unreadable)?.len()),
    };
    let mut offset = 0;
    loop {
        let (scanner, file) = (scanner.clone(), file.clone());
        let scanned = blocking(move || Ok(scanner.scan(&file, offset, CHUNK))).await?;
        let events = scanned.map_err(unreadable)?.events;
        if events.is_empty() {
            return Ok(());
        }
        for (event, after) in events {
            let place = format!("byte {offset}");
            visit(Stored {
                event: decoder.decode_line(event),
                partition: 0,
                place,
            });
            offset = after.offset;
        }
    }
}
