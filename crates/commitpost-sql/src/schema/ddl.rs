//! The statements that make an object, or give it its definition again.

use commitpost::sql::{Dialect, Error, ErrorKind};

use super::{
    catalog::Catalog,
    object::{AUTOMATIC, ObjectKind, ObjectName, full},
    wanted::{Wanted, wanted},
};

/// On PostgreSQL an index is built beside the writers, which cannot be done in a transaction.
pub(super) fn create(dialect: Dialect, object: &Wanted) -> String {
    let (table, sql) = (full(dialect, &object.name.table), &object.sql);
    match (object.name.kind, dialect) {
        (ObjectKind::Key, Dialect::Sqlite) => {
            let columns = &object.name.own;
            let name = columns.replace(", ", "_");
            format!("CREATE UNIQUE INDEX {table}_{name}_key ON {table} ({columns})")
        }
        (ObjectKind::Column | ObjectKind::Key, _) | (ObjectKind::Index, Dialect::Mysql) => {
            format!("ALTER TABLE {table} ADD {sql}")
        }
        (ObjectKind::Index, Dialect::Postgres) => sql.replacen("INDEX", "INDEX CONCURRENTLY", 1),
        _ => sql.clone(),
    }
}

/// For an index on PostgreSQL this only drops it, and leaves it to be found missing.
pub(super) fn restore(
    dialect: Dialect,
    object: &Wanted,
    catalog: &Catalog,
) -> Result<String, Error> {
    let (name, sql) = (&object.name, &object.sql);
    let (table, own) = (full(dialect, &name.table), full(dialect, &name.own));
    Ok(match (name.kind, dialect) {
        (ObjectKind::Function, _) => sql.replacen("CREATE", "CREATE OR REPLACE", 1),
        (ObjectKind::Trigger, _) => format!("{}; {sql}", drop_trigger(dialect, name)),
        (ObjectKind::Sequence, _) => {
            format!("ALTER SEQUENCE {own} AS bigint INCREMENT 1 NO MAXVALUE CACHE 1 NO CYCLE")
        }
        (ObjectKind::Index, Dialect::Postgres) => {
            format!("DROP INDEX CONCURRENTLY IF EXISTS {own}")
        }
        (ObjectKind::Index, Dialect::Sqlite) => format!("DROP INDEX {own}; {sql}"),
        // MySQL would take a drop and an add of the same index for no change.
        (ObjectKind::Index, Dialect::Mysql) if catalog.all(name).any(|it| it.is("disabled")) => {
            format!(
                "ALTER TABLE {table} ALTER INDEX `{own}` /*!80000 VISIBLE */ /*M! NOT IGNORED */"
            )
        }
        (ObjectKind::Index, Dialect::Mysql) => {
            format!("ALTER TABLE {table} DROP INDEX `{own}`, ADD {sql}")
        }
        (ObjectKind::Column, Dialect::Postgres) => postgres_column(object, catalog),
        // Our sessions are strict, so a value that does not fit is an error.
        (ObjectKind::Column, Dialect::Mysql) => {
            let whole = ObjectName::new(ObjectKind::Table, &name.table, "");
            let whole = wanted(dialect).iter().find(|it| it.name == whole);
            let options = whole.map_or("", Wanted::table_options);
            let required = if object.column.required {
                "NOT NULL"
            } else {
                ""
            };
            let required = if object.says("not") { "" } else { required };
            format!("ALTER TABLE {table} MODIFY {sql} {required}, {options}")
        }
        _ => {
            let text = format!(
                "SQLite cannot change a column. Copy the rows of {table} into a table made as \
                 `commitpost init --print sqlite://` shows, and run init again"
            );
            return Err(Error::new(ErrorKind::Statement, text));
        }
    })
}

/// Without `USING`, a change of type fails on a value that does not fit.
fn postgres_column(object: &Wanted, catalog: &Catalog) -> String {
    let (ObjectName { table, own, .. }, ours) = (&object.name, &object.column);
    let theirs = catalog.get(&object.name).map_or(ours, |it| &it.column);
    let mut changes = Vec::new();
    if ours.type_name != theirs.type_name {
        let collation = if object.says("collate") {
            "COLLATE \"C\""
        } else {
            ""
        };
        changes.push(format!("TYPE {} {collation}", ours.type_name));
    }
    changes.push(
        if ours.required {
            "SET NOT NULL"
        } else {
            "DROP NOT NULL"
        }
        .to_owned(),
    );
    if let Some((_, default)) = object.sql.split_once(" DEFAULT ") {
        let default = default.split(" CHECK").next().unwrap_or(default);
        changes.push(format!("SET DEFAULT {default}"));
    } else if ours.default == AUTOMATIC && theirs.default != AUTOMATIC {
        changes.extend(["DROP DEFAULT", "ADD GENERATED ALWAYS AS IDENTITY"].map(str::to_owned));
    }
    let alter = |change| format!("ALTER TABLE commitpost.{table} ALTER {own} {change};");
    changes.into_iter().map(alter).collect()
}

pub(super) fn log(dialect: Dialect, name: &ObjectName) -> String {
    let (table, own) = (full(dialect, &name.table), full(dialect, &name.own));
    match (dialect, name.kind) {
        (Dialect::Mysql, _) => format!("ALTER TABLE {table} ENGINE = InnoDB"),
        (_, ObjectKind::Sequence) => format!("ALTER SEQUENCE {own} SET LOGGED"),
        _ => format!("ALTER TABLE {table} SET LOGGED"),
    }
}

pub(super) fn drop_trigger(dialect: Dialect, ObjectName { table, own, .. }: &ObjectName) -> String {
    match dialect {
        Dialect::Postgres => format!("DROP TRIGGER {own} ON commitpost.{table}"),
        Dialect::Mysql | Dialect::Sqlite => format!("DROP TRIGGER IF EXISTS {own}"),
    }
}

/// The schema's statements that start with `verb`, which is `grant` or `revoke`.
pub(super) fn rights(dialect: Dialect, verb: &str) -> String {
    let rights = wanted(dialect)
        .iter()
        .filter(|it| it.name.kind == ObjectKind::Right && it.says(verb));
    rights.map(|right| format!("{};", right.sql)).collect()
}
