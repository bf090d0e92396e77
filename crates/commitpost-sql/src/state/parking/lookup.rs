//! Whether given events are parked, for `audit`, `trace` and `replay`.

use std::{collections::HashMap, sync::Arc};

use commitpost::{
    params,
    sql::{Error, ErrorKind, Executor, Row, Statements},
};
use commitpost_core::{Event, Fingerprint};

use super::owner::hex;
use crate::{db::Conn, state::Selector};

const SQL: Statements = Statements(include_str!("lookup.sql"));

#[derive(Clone, Debug)]
pub struct Parked {
    /// As the table has it.
    pub state: String,
    /// These three are of the dead letter that the event is, or is held behind.
    pub number: i64,
    pub event_id: String,
    pub error: String,
}

impl Parked {
    pub fn is_discarded(&self) -> bool {
        self.state.starts_with("discard")
    }
}

/// One answer for each event.
pub async fn standings(
    conn: &mut Conn,
    scope: &str,
    sink: &str,
    events: &[Arc<Event>],
) -> Result<Vec<Option<Parked>>, Error> {
    let prints = Vec::from_iter(events.iter().map(|event| hex(Fingerprint::of(event).0)));
    let values = params![scope, sink, conn.dialect().list(&prints)];
    let mut found = HashMap::new();
    for row in conn.rows(SQL, "standings", &values).await? {
        let parked = Parked {
            state: row.text(1)?.to_owned(),
            number: row.int(2)?,
            event_id: row.text(3)?.to_owned(),
            error: row.text(4)?.to_owned(),
        };
        found.insert(row.text(0)?.to_owned(), parked);
    }
    Ok(prints
        .iter()
        .map(|print| found.get(print).cloned())
        .collect())
}

/// The newest parked events that have the selector's first id, its key or its type.
pub async fn search(
    conn: &mut Conn,
    scope: &str,
    selector: &Selector,
    limit: u32,
) -> Result<Vec<Event>, Error> {
    let Selector {
        ids,
        key,
        event_type,
        ..
    } = selector;
    let values = params![scope, ids.first(), key.as_ref(), event_type.as_ref(), limit];
    let sql = SQL.get(conn.dialect(), "search");
    let event = |row: &Row| {
        Event::from_stored(row.bytes(0)?).map_err(|error| Error::new(ErrorKind::Data, error))
    };
    conn.query_bounded(&sql, &values, 16 << 20)
        .await?
        .iter()
        .map(event)
        .collect()
}
