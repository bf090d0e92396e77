//! Compares definitions.

use commitpost::sql::Dialect;

use super::{
    catalog::{Catalog, Installed},
    flaw::{Fix, SchemaFlaw, Severity},
    object::{ObjectKind, ObjectName, full},
    text,
    wanted::Wanted,
};

/// What differs among `wanted`, given the highest revision that this release knows. Objects that
/// are not ours, or not yet, are passed over.
pub(super) fn compare<'a>(
    dialect: Dialect,
    wanted: &[&'a Wanted],
    known: u32,
    catalog: &Catalog,
) -> Vec<SchemaFlaw<'a>> {
    let revision = catalog.revision();
    let mut flaws = Vec::new();
    for &object in wanted {
        let ObjectName { kind, table, .. } = &object.name;
        let is_lost = !matches!(kind, ObjectKind::Table | ObjectKind::Function)
            && (catalog.table(table).is_none() || catalog.hides_table(table));
        if is_lost || matches!(kind, ObjectKind::Seed | ObjectKind::Right) {
            continue;
        }
        let mut found = |severity, what: &str, fix| {
            let (name, subject) = (object.name.clone(), object.name.describe(dialect));
            let text = format!("{subject} {what}");
            flaws.push(SchemaFlaw {
                name,
                severity,
                text,
                fix,
            });
        };
        if catalog.hidden.contains(&object.name) {
            found(Severity::Unknown, "is hidden from this user", Fix::None);
            continue;
        }
        let alike = catalog
            .all(&object.name)
            .find(|it| it.shape == object.shape);
        let Some(installed) = alike.or(catalog.get(&object.name)) else {
            match object.since > revision {
                true => found(
                    Severity::Outdated,
                    "is yet to be added",
                    Fix::Create(object),
                ),
                false => found(absence(dialect, object), "is missing", Fix::Create(object)),
            }
            continue;
        };
        let restore = Fix::Restore(object);
        let is_newer = match kind {
            ObjectKind::Function | ObjectKind::Trigger => {
                text::revision(&installed.sql) > mark(dialect, object, wanted)
            }
            _ => revision > known,
        };
        if installed.is("unlogged") {
            let what = match dialect {
                Dialect::Mysql => "is not in InnoDB, so it has no transactions",
                Dialect::Postgres | Dialect::Sqlite => "is unlogged, so a crash resets it",
            };
            found(Severity::Harmful, what, Fix::Log);
        } else if installed.is("disabled") {
            found(absence(dialect, object), "is disabled", restore);
        } else if installed.is("powerless") {
            let what = format!(
                "runs as a role that cannot write commitpost's tables. Run ALTER FUNCTION {} OWNER \
                 TO their_owner",
                full(dialect, &object.name.own)
            );
            found(Severity::Harmful, &what, Fix::None);
        } else if let Some((severity, what)) = difference(dialect, object, installed)
            && !is_newer
        {
            let is_plain = !matches!(kind, ObjectKind::Function | ObjectKind::Trigger);
            match object.earlier.contains(&installed.shape)
                || is_plain && object.revision > revision
            {
                true => found(Severity::Outdated, "is that of an earlier release", restore),
                false if object.name.own == REFUSES_UPDATES => {
                    found(Severity::Harmless, &what, restore)
                }
                false => found(severity, &what, restore),
            }
        }
    }
    flaws
}

/// The function of PostgreSQL's trigger against updates. Linters advise giving it a `search_path`.
const REFUSES_UPDATES: &str = "outbox_refuse_update";

/// The mark that the object bears once it is installed. PostgreSQL's triggers bear their functions'.
fn mark(dialect: Dialect, object: &Wanted, wanted: &[&Wanted]) -> u32 {
    let is_called =
        |other: &&&Wanted| other.name.kind == ObjectKind::Function && object.says(&other.name.own);
    match (dialect, object.name.kind) {
        (Dialect::Postgres, ObjectKind::Trigger) => {
            wanted.iter().find(is_called).unwrap_or(&object).revision
        }
        _ => object.revision,
    }
}

/// What it costs to be without the object.
fn absence(dialect: Dialect, object: &Wanted) -> Severity {
    match object.name.kind {
        // MySQL fails a statement that asks for a missing index.
        ObjectKind::Index if dialect != Dialect::Mysql && !object.says("unique") => {
            Severity::Harmless
        }
        ObjectKind::Trigger if guards_updates(object) => Severity::Harmless,
        _ => Severity::Harmful,
    }
}

pub(super) fn guards_updates(object: &Wanted) -> bool {
    object.name.kind == ObjectKind::Trigger && object.shape.starts_with("before update")
}

fn difference(
    dialect: Dialect,
    object: &Wanted,
    installed: &Installed,
) -> Option<(Severity, String)> {
    let (ours, theirs) = (&object.column, &installed.column);
    let altered = "has been altered".to_owned();
    if object.shape != installed.shape || installed.is("altered") {
        // An index that has become unique can refuse a write.
        let is_slack = object.name.kind == ObjectKind::Index && !installed.sql.contains("UNIQUE");
        let severity = if is_slack {
            absence(dialect, object)
        } else {
            Severity::Harmful
        };
        Some((severity, altered))
    } else if ours.type_name != theirs.type_name {
        let text = format!("is of type {}, not {}", theirs.type_name, ours.type_name);
        Some((Severity::Harmful, text))
    } else if !ours.default.is_empty() && ours.default != theirs.default {
        Some((Severity::Harmful, "has lost its default".to_owned()))
    } else {
        match (ours.required, theirs.required) {
            (false, true) => Some((Severity::Harmful, "refuses NULL".to_owned())),
            (true, false) => Some((Severity::Harmless, "takes NULL".to_owned())),
            (true, true) | (false, false) => None,
        }
    }
}
