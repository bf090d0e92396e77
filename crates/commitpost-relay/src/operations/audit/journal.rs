//! Audits a broker or a file.
//!
//! Each archived event and each stored message leaves a small mark in a temporary SQLite table,
//! which sorts them on disk, so memory does not grow with their number (G8). They come back key by
//! key, from the highest version down, and each event is followed by its copies in the order of
//! their arrival. One pass over that finds everything.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use commitpost::sql::{Dialect, Statements};
use commitpost_core::{Event, Expiry, Fault, Journal, Stored, engine::OnPoison};
use jiff::{SignedDuration, Timestamp};
use rusqlite::{Connection, OptionalExtension, Row, params};
use xxhash_rust::xxh3::xxh3_64;

use super::{Absence, Audit, BEFORE_JOINING, EventLabel, FindingKind, SinkAudit};
use crate::route::Route;

const SQL: Statements = Statements(include_str!("journal.sql"));

/// How far a broker's clock may be behind the database's.
pub(in crate::operations) const SKEW: SignedDuration = SignedDuration::from_mins(10);

const MOST_TOPICS: usize = 10_000;
const STRAYS_PER_LOOKUP: usize = 200;

/// The kinds that an [`Absence`] can have, by their number in the table.
const ABSENCES: [FindingKind; 4] = [
    FindingKind::Missing,
    FindingKind::Held,
    FindingKind::GivenUp,
    FindingKind::InFlight,
];

/// An archived event or, with an `arrival`, a stored message.
#[derive(Default)]
struct Sighting {
    label: EventLabel,
    version: Option<i64>,
    /// Counts the messages as they were read.
    arrival: Option<i64>,
    /// A message's, unless it is the archive's.
    source: Option<String>,
    digest: i64,
    time: Option<Timestamp>,
    topic: Option<u32>,
    partition: u32,
    /// What it is if the event has no copy. None if the sink joined after it.
    absence: Option<FindingKind>,
    /// Whether the operator's choices can have made the event late.
    excused: bool,
    /// The absence's detail, or the message's place.
    text: String,
}

struct Sightings {
    connection: Connection,
    insert: String,
    find: String,
}

pub(super) async fn check(
    case: &SinkAudit<'_>,
    journal: &dyn Journal,
    audit: &mut Audit,
) -> Result<(), Fault> {
    let mut marks = Sightings::new().map_err(no_room)?;
    let mut topics = BTreeMap::from_iter(journal.topic(None).map(|topic| (topic, 0)));
    let (mut after, last) = (0, case.archive.last_row().await?);
    while after < last {
        let page = case.page(&mut after, last).await?;
        let events = Vec::from_iter(page.iter().map(|(entry, _)| entry.event.clone()));
        for ((entry, absence), digest) in page.into_iter().zip(expected(case.route, &events).await)
        {
            audit.expect(entry.event.time);
            let mut mark = Sighting::of(&entry.event, digest);
            let next = topics.len();
            mark.topic = journal
                .topic(Some(&entry.event))
                .map(|topic| *topics.entry(topic).or_insert(next as u32));
            if next > MOST_TOPICS {
                return Err(Fault::fatal(format!(
                    "the events are in over {MOST_TOPICS} topics. Narrow the audit with --key or --since"
                )));
            }
            mark.excused = case.pipeline.policy.on_poison == OnPoison::Skip
                || entry.row <= case.joined
                || case.is_in(&case.waiting, &entry)
                || case.is_in(&case.finished, &entry);
            (mark.absence, mark.text) = match absence {
                Absence::Finding(kind, detail) => (Some(kind), detail),
                Absence::BeforeJoining => (None, String::new()),
                Absence::Missing => (Some(FindingKind::Missing), String::new()),
            };
            marks.add(&mark).map_err(no_room)?;
        }
    }

    let (selector, source) = (&case.options.selector, &case.archive.source);
    let since = selector
        .since
        .and_then(|since| since.checked_sub(SKEW).ok());
    let is_reversible = case.route.is_reversible();
    if !is_reversible {
        marks.index().map_err(no_room)?;
    }
    let (mut expiries, mut arrival, mut added) = (HashMap::new(), 0, Ok(()));
    for (name, &topic) in &topics {
        let (marks, added, arrival, audit) = (&mut marks, &mut added, &mut arrival, &mut *audit);
        let (shared, sources) = (case.options.shared, case.sources);
        let mut visit = move |Stored {
                                  event,
                                  partition,
                                  place,
                              }| {
            // A record of another format names only its event, whose mark has the rest.
            let is_record = !is_reversible && event.defect.is_none();
            if added.is_err() || !(is_record || selector.selects(&event)) {
                return;
            }
            if !is_record && event.source != *source && (shared || sources.contains(&event.source))
            {
                return audit.cannot_check("they are another producer's", event.time);
            }
            *arrival += 1;
            let mark = Sighting {
                arrival: Some(*arrival),
                topic: Some(topic),
                partition,
                text: place,
                source: match &event.defect {
                    Some(_) => Some(String::new()),
                    None => {
                        Some(event.source.clone()).filter(|given| !is_record && given != source)
                    }
                },
                ..Sighting::of(
                    &event,
                    if is_record {
                        digest_of_body(&event.data)
                    } else {
                        digest(&event)
                    },
                )
            };
            *added = if is_record {
                marks.add_record(mark)
            } else {
                marks.add(&mark)
            };
        };
        expiries.extend(
            journal
                .read(name, since, &mut visit)
                .await?
                .map(|expiry| (topic, expiry)),
        );
    }
    added.map_err(no_room)?;

    let mut sorted = marks
        .connection
        .prepare(&SQL.get(Dialect::Sqlite, "sorted"))
        .map_err(no_room)?;
    let mut walk = Walk {
        expiries,
        ..Walk::default()
    };
    for mark in sorted.query_map([], Sighting::read).map_err(no_room)? {
        walk.step(mark.map_err(no_room)?, audit);
        if walk.strays.len() >= STRAYS_PER_LOOKUP {
            judge_strays(case, std::mem::take(&mut walk.strays), audit).await?;
        }
    }
    walk.close(audit);
    judge_strays(case, walk.strays, audit).await
}

/// The pass over the sorted marks.
#[derive(Default)]
struct Walk {
    expiries: HashMap<u32, Expiry>,
    /// The last archived event, and the copies of it so far.
    current: Option<(Sighting, u64)>,
    /// For each topic and partition, the earliest first copy of any higher version of this key.
    earliest: HashMap<(Option<u32>, u32), (i64, Option<i64>)>,
    /// Messages that match no event that was read from the archive.
    strays: Vec<Sighting>,
}

impl Walk {
    fn step(&mut self, mark: Sighting, audit: &mut Audit) {
        let is_same_key = |(event, _): &(Sighting, u64)| {
            (&event.label.aggregate_type, &event.label.key)
                == (&mark.label.aggregate_type, &mark.label.key)
        };
        if !self.current.as_ref().is_some_and(is_same_key) {
            self.close(audit);
            self.earliest.clear();
        }
        let Some(arrival) = mark.arrival else {
            self.close(audit);
            self.current = Some((mark, 0));
            return;
        };
        let place = &mark.text;
        let same_version = self
            .current
            .as_mut()
            .filter(|(event, _)| event.version == mark.version);
        let (event, copies) = match (&mark.source, same_version) {
            (Some(source), _) => {
                let what = match source.as_str() {
                    "" => "is no CloudEvent".to_owned(),
                    source => format!("has the source {source:?}"),
                };
                let detail = format!("{place} {what}. If others write there too, add --shared");
                return audit.note(FindingKind::Unknown, &mark.label, detail);
            }
            (None, None) => return self.strays.push(mark),
            (None, Some((event, _))) if event.label.event_id != mark.label.event_id => {
                let detail = format!(
                    "{place} has a version that the outbox gave to event {}",
                    event.label.event_id
                );
                return audit.note(FindingKind::Unknown, &mark.label, detail);
            }
            (None, Some((event, copies))) => (&*event, copies),
        };
        // Before the sink was changed, it may have been given another form of the event.
        if event.absence.is_some() && !fits(event.digest, mark.digest) {
            return audit.note(FindingKind::Altered, &mark.label, altered(place));
        }
        *copies += 1;
        if *copies > 1 {
            return;
        }
        let earliest = self
            .earliest
            .entry((mark.topic, mark.partition))
            .or_insert((arrival, mark.version));
        if earliest.0 >= arrival {
            *earliest = (arrival, mark.version);
            return;
        }
        // Where the first copy may have expired, a later duplicate looks like it.
        let expiry = mark.topic.and_then(|topic| self.expiries.get(&topic));
        let excused = event.excused || expiry.is_some_and(|expiry| expiry.covers(event.time));
        let detail = format!(
            "its first copy, at {place}, comes after version {}",
            earliest.1.unwrap_or_default()
        );
        audit.note(
            if excused {
                FindingKind::Late
            } else {
                FindingKind::OutOfOrder
            },
            &event.label,
            detail,
        );
    }

    fn close(&mut self, audit: &mut Audit) {
        let Some((event, copies)) = self.current.take() else {
            return;
        };
        let expiry = event.topic.and_then(|topic| self.expiries.get(&topic));
        audit.confirmed += copies.min(1);
        match (
            copies,
            event.absence,
            expiry.filter(|expiry| expiry.covers(event.time)),
        ) {
            (1, ..) => {}
            (2.., ..) => audit.note(
                FindingKind::Duplicated,
                &event.label,
                format!("there are {copies} copies"),
            ),
            (0, None, _) => audit.cannot_check(BEFORE_JOINING, event.time),
            (0, Some(FindingKind::Missing), Some(expiry)) => {
                audit.cannot_check(expiry.cause, event.time)
            }
            (0, Some(FindingKind::Missing), None) => audit.note(
                FindingKind::Missing,
                &event.label,
                "it was acknowledged, and the sink does not have it",
            ),
            (0, Some(kind), _) => audit.note(kind, &event.label, event.text),
        }
    }
}

/// A stray was committed since the archive was read, or has been pruned from it, or was never in it.
async fn judge_strays(
    case: &SinkAudit<'_>,
    strays: Vec<Sighting>,
    audit: &mut Audit,
) -> Result<(), Fault> {
    let ids = strays.iter().map(|stray| stray.label.event_id.clone());
    let known = case.look_up(ids.collect()).await?;
    let events = Vec::from_iter(known.iter().map(|entry| entry.event.clone()));
    let mut digests = HashMap::new();
    for (entry, shaped) in known.iter().zip(case.route.shape(&events).await) {
        let digest = match shaped {
            _ if entry.row <= case.joined => Some(ANY),
            Ok(event) => expected(case.route, &[event]).await.pop(),
            Err(_) => None,
        };
        digests.insert(&entry.event.id, digest);
    }
    // Such a record has no version, by which to tell a pruned event from an unknown one.
    let is_unsure = !case.route.is_reversible() && !strays.is_empty() && {
        case.options.shared
            || case
                .archive
                .shortfalls()
                .await?
                .iter()
                .any(|kind| kind.lack_some > 0)
    };
    for strays in strays.chunk_by(|a, b| a.label.aggregate_type == b.label.aggregate_type) {
        let keys = Vec::from_iter(strays.iter().filter_map(|stray| stray.label.key.as_deref()));
        let kind = strays[0]
            .label
            .aggregate_type
            .as_deref()
            .unwrap_or_default();
        let versions = case.archive.versions(kind, &keys).await?;
        for Sighting {
            label,
            version,
            digest,
            time,
            text: place,
            ..
        } in strays
        {
            let last = label.key.as_ref().and_then(|key| versions.get(key));
            match digests.get(&label.event_id) {
                Some(Some(archived)) if fits(*archived, *digest) => {}
                None if is_unsure => audit.cannot_check(
                    "the sink has them, and they are pruned or another producer's",
                    *time,
                ),
                Some(_) => audit.note(FindingKind::Altered, label, altered(place)),
                None if version
                    .zip(last)
                    .is_some_and(|(version, &last)| (1..=last).contains(&version)) =>
                {
                    audit.cannot_check(
                        "the sink has them, and the archive has been pruned of their versions",
                        *time,
                    );
                }
                None => audit.note(
                    FindingKind::Unknown,
                    label,
                    format!("{place} was never in the outbox"),
                ),
            }
        }
    }
    Ok(())
}

fn altered(place: &str) -> String {
    format!("{place} differs from the archived event of that id")
}

/// Stands for the digest of an event that may be stored in more than one form.
const ANY: i64 = 0;

fn fits(expected: i64, found: i64) -> bool {
    expected == ANY || expected == found
}

/// The digest that each event has when it is read back from the route's sink.
async fn expected(route: &Route, events: &[Arc<Event>]) -> Vec<i64> {
    let Some(format) = route.sink.format().filter(|format| !format.is_reversible()) else {
        return events.iter().map(|event| digest(event)).collect();
    };
    let encoded = events.iter().zip(format.encode(events).await);
    let digests = encoded.map(|(event, messages)| match messages.as_deref() {
        Ok([message]) if !event.tombstone => digest_of_body(message.bytes()),
        _ => ANY,
    });
    digests.collect()
}

fn digest_of_body(body: &[u8]) -> i64 {
    xxh3_64(body.trim_ascii()) as i64
}

/// What every binding keeps of an event. A line of a file respaces JSON, and a tombstone can go
/// without its payload.
fn digest(event: &Event) -> i64 {
    let Event {
        aggregate_type,
        subject,
        event_type,
        version,
        previous,
        time,
        schema_version,
        tombstone,
        ..
    } = event;
    let attributes = (
        aggregate_type,
        subject,
        event_type,
        version,
        previous,
        time,
        schema_version,
        tombstone,
    );
    let mut bytes = serde_json::to_vec(&attributes).expect("attributes are plain data");
    if !tombstone {
        let is_json = event
            .content_type
            .as_deref()
            .is_none_or(|media| media.contains("json"));
        let (mut quoted, mut escaped) = (false, false);
        bytes.extend(event.data.iter().filter(|&&byte| {
            quoted ^= byte == b'"' && !escaped;
            escaped = quoted && byte == b'\\' && !escaped;
            quoted || !is_json || !byte.is_ascii_whitespace()
        }));
    }
    xxh3_64(&bytes) as i64
}

fn no_room(error: rusqlite::Error) -> Fault {
    Fault::fatal(format!(
        "cannot sort the events in a temporary file: {error}. Set TMPDIR to a folder with room"
    ))
}

impl Sighting {
    fn of(event: &Event, digest: i64) -> Self {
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

    fn read(row: &Row) -> rusqlite::Result<Self> {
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
    fn new() -> rusqlite::Result<Self> {
        let connection = Connection::open("")?;
        connection.execute_batch(&SQL.get(Dialect::Sqlite, "create"))?;
        let [insert, find] = ["add", "find"].map(|name| SQL.get(Dialect::Sqlite, name));
        Ok(Self {
            connection,
            insert,
            find,
        })
    }

    /// Comes between the archived events and [`Sightings::add_record`].
    fn index(&mut self) -> rusqlite::Result<()> {
        self.connection
            .execute_batch(&SQL.get(Dialect::Sqlite, "index"))
    }

    /// Adds a message that has only an id, under the key and version of the event with that id.
    fn add_record(&mut self, mark: Sighting) -> rusqlite::Result<()> {
        let mut find = self.connection.prepare_cached(&self.find)?;
        let event = find
            .query_row([&mark.label.event_id], Sighting::read)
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
                ..mark
            },
            None => mark,
        })
    }

    fn add(&mut self, mark: &Sighting) -> rusqlite::Result<()> {
        let absence = ABSENCES.iter().position(|&kind| Some(kind) == mark.absence);
        let values = params![
            mark.label.aggregate_type,
            mark.label.key,
            mark.version,
            mark.arrival,
            mark.label.event_id,
            mark.source,
            mark.digest,
            mark.time.map(|time| time.as_microsecond()),
            mark.topic,
            mark.partition,
            absence.map(|index| index as u8),
            mark.excused,
            mark.text,
        ];
        self.connection
            .prepare_cached(&self.insert)?
            .execute(values)
            .map(drop)
    }
}
