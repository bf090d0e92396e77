//! What the config says about an outbox table.

use commitpost_core::{Fault, Settings};

/// What a column can be for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Names a row, to mark or delete it.
    Id,
    /// Rises within a key.
    Order,
    EventId,
    AggregateType,
    AggregateId,
    Version,
    Previous,
    EventType,
    Payload,
    PayloadBytes,
    ContentType,
    Headers,
    SchemaVersion,
    Tombstone,
    Time,
    /// Set once the row is delivered.
    Marker,
}

/// Each role with its key in `columns`, and the other column names that get it without a mapping.
pub(super) const ROLES: [(Role, &str, &[&str]); 16] = [
    (Role::Id, "id", &[]),
    (Role::Order, "order_by", &[]),
    (Role::EventId, "event_id", &[]),
    (Role::AggregateType, "aggregate_type", &["aggregatetype"]),
    (
        Role::AggregateId,
        "aggregate_id",
        &["aggregateid", "aggregate"],
    ),
    (Role::Version, "aggregate_version", &[]),
    (Role::Previous, "previous_version", &[]),
    (Role::EventType, "event_type", &["type"]),
    (Role::Payload, "payload", &[]),
    (Role::PayloadBytes, "payload_bytes", &[]),
    (Role::ContentType, "content_type", &[]),
    (Role::Headers, "headers", &[]),
    (Role::SchemaVersion, "schema_version", &[]),
    (Role::Tombstone, "tombstone", &[]),
    (Role::Time, "created_at", &[]),
    (Role::Marker, "published", &["published_at", "delivered_at"]),
];

#[derive(Clone, Debug, Default)]
pub struct Mapping {
    /// None for our own outbox.
    pub table: Option<String>,
    /// An empty name leaves the role without a column.
    pub columns: Vec<(Role, String)>,
    /// Leaves the row's further columns out of its event.
    pub lean: bool,
    /// A query leaves a larger payload in its row.
    pub max_event_size: u64,
}

impl Mapping {
    /// What `table` can call our own outbox.
    pub(super) const OWN: [&str; 2] = ["commitpost.outbox", "commitpost_outbox"];

    /// Takes `table` and `columns`.
    pub fn new(settings: &mut Settings) -> Result<Self, Fault> {
        let table = settings
            .text("table")?
            .filter(|name| !Self::OWN.contains(&name.as_str()));
        let mut columns = Vec::new();
        if let Some(mut given) = settings.table("columns")? {
            if table.is_none() {
                return Err(Fault::fatal(
                    "`columns` maps a table of your own. Name it with `table`",
                ));
            }
            for (role, key, _) in ROLES {
                columns.extend(given.text(key)?.map(|name| (role, name)));
            }
            given.finish().map_err(|fault| fault.about("columns"))?;
        }
        Ok(Self {
            table,
            columns,
            ..Self::default()
        })
    }
}
