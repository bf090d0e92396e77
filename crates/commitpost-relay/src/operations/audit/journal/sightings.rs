//! Sorts what the archive and the sink hold on disk, in a temporary SQLite table.

use commitpost::sql::{Dialect, Statements};
use commitpost_core::{Event, Fault};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Row, Statement, params};

use crate::operations::audit::{EventLabel, FindingKind};

const SQL: Statements = Statements(include_str!("sightings.sql"));

/// The kinds that an absence can have, by their number in the table.
const ABSENCES: [FindingKind; 4] = [
    FindingKind::Missing,
    FindingKind::Held,
    FindingKind::GivenUp,
    FindingKind::InFlight,
];

/// An archived event or, with an `arrival`, a stored message.
#[derive(Default)]
pub(super) struct Sighting {
    pub label: EventLabel,
    pub version: Option<i64>,
    /// Counts the messages as they were read.
    pub arrival: Option<i64>,
    /// A message's `source`, unless it is the archive's.
    pub source: Option<String>,
    pub digest: i64,
    pub time: Option<Timestamp>,
    pub topic: Option<u32>,
    pub partition: u32,
    /// The finding if the event has no copy. None if the sink joined after it.
    pub absence: Option<FindingKind>,
    /// Whether the operator's choices can have made the event late.
    pub excused: bool,
    /// The absence's detail, or the message's place.
    pub text: String,
}

/// A temporary table of sightings.
pub(super) struct Sightings {
    connection: Connection,
    insert: String,
    find: String,
}

pub(super) fn no_room(error: rusqlite::Error) -> Fault {
    Fault::fatal(format!(
        "cannot sort the events in a temporary file: {error}. Set TMPDIR to a folder with room"
    ))
}

impl Sighting {
    pub(super) fn of(event: &Event, digest: i64) -> Self {
        Self {
            label: EventLabel::of(event),
            version: event
                .version
                .map(|version| version.0.try_into().unwrap_or(i64::MAX)),
            digest,
            time: event.time,
            ..Self::default()
        }
    }

    pub(super) fn read(row: &Row) -> rusqlite::Result<Self> {
        let version: Option<i64> = row.get(2)?;
        Ok(Self {
            label: EventLabel {
                aggregate_type: row.get(0)?,
                key: row.get(1)?,
                version: version.map(|version| version.to_string()),
                event_id: row.get(4)?,
            },
            version,
            arrival: row.get(3)?,
            source: row.get(5)?,
            digest: row.get(6)?,
            time: row
                .get::<_, Option<i64>>(7)?
                .and_then(|micros| Timestamp::from_microsecond(micros).ok()),
            topic: row.get(8)?,
            partition: row.get(9)?,
            absence: row
                .get::<_, Option<u8>>(10)?
                .map(|index| ABSENCES[usize::from(index)]),
            excused: row.get(11)?,
            text: row.get(12)?,
        })
    }
}

impl Sightings {
    /// A database with no name is on disk, and goes when it is closed.
    pub(super) fn new() -> rusqlite::Result<Self> {
        let connection = Connection::open("")?;
        connection.execute_batch(&SQL.get(Dialect::Sqlite, "create"))?;
        let [insert, find] = ["add", "find"].map(|name| SQL.get(Dialect::Sqlite, name));
        Ok(Self {
            connection,
            insert,
            find,
        })
    }

    /// The query that gives all rows in the order that the walk needs, for [`Sighting::read`].
    pub(super) fn sorted(&self) -> rusqlite::Result<Statement<'_>> {
        self.connection.prepare(&SQL.get(Dialect::Sqlite, "sorted"))
    }

    /// Indexes the archived events by id. Call it before [`Sightings::add_record`].
    pub(super) fn index(&mut self) -> rusqlite::Result<()> {
        self.connection
            .execute_batch(&SQL.get(Dialect::Sqlite, "index"))
    }

    /// Adds a message that has only an id, under the key and version of the event with that id.
    pub(super) fn add_record(&mut self, sighting: Sighting) -> rusqlite::Result<()> {
        let mut find = self.connection.prepare_cached(&self.find)?;
        let event = find
            .query_row([&sighting.label.event_id], Sighting::read)
            .optional()?;
        drop(find);
        self.add(&match event {
            Some(Sighting {
                label,
                version,
                time,
                ..
            }) => Sighting {
                label,
                version,
                time,
                ..sighting
            },
            None => sighting,
        })
    }

    pub(super) fn add(&mut self, sighting: &Sighting) -> rusqlite::Result<()> {
        let absence = ABSENCES
            .iter()
            .position(|&kind| Some(kind) == sighting.absence);
        let values = params![
            sighting.label.aggregate_type,
            sighting.label.key,
            sighting.version,
            sighting.arrival,
            sighting.label.event_id,
            sighting.source,
            sighting.digest,
            sighting.time.map(|time| time.as_microsecond()),
            sighting.topic,
            sighting.partition,
            absence.map(|index| index as u8),
            sighting.excused,
            sighting.text,
        ];
        self.connection
            .prepare_cached(&self.insert)?
            .execute(values)
            .map(drop)
    }
}
