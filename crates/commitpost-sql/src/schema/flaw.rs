//! A way in which a database differs from the schema.

use super::{counter::Counter, object::ObjectName, wanted::Wanted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Severity {
    /// The user cannot see whether it is in order.
    Unknown,
    /// As an earlier release made it, which works.
    Outdated,
    /// Damage that costs speed or a safeguard.
    Harmless,
    /// Ids that a log reader has settled are given again. It notices, and goes on.
    ReusesIds,
    /// New rows get ids below those of older ones, which misleads a poller.
    MisordersIds,
    /// Damage that can lose, misorder or refuse events, whoever reads them.
    Harmful,
}

pub(super) struct SchemaFlaw<'a> {
    pub name: ObjectName,
    pub severity: Severity,
    pub text: String,
    pub fix: Fix<'a>,
}

pub(super) enum Fix<'a> {
    /// It takes a person.
    None,
    Create(&'a Wanted),
    /// Gives an object its definition again.
    Restore(&'a Wanted),
    /// Makes a table or sequence survive a crash.
    Log,
    /// Makes MySQL's triggers again as they are, so that they run as this user.
    Adopt,
    Raise(Counter),
    RaiseVersions,
    /// Gives versions to the events that SQLite stored without its trigger.
    Stamp,
    Grant,
}
