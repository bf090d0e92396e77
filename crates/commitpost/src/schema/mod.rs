//! Internal, with no stable API: the stored schema, as numbered migrations.
//!
//! A released migration never changes. A change to the schema is a new folder with the next number.

use crate::sql::Dialect;

/// The stored format that this release reads and writes.
pub const FORMAT: usize = 1;

const MYSQL: [&[&str]; FORMAT] = [&[
    include_str!("mysql/1/base.sql"),
    include_str!("mysql/1/outbox.sql"),
    include_str!("mysql/1/relay.sql"),
    include_str!("mysql/1/inbox.sql"),
]];

const POSTGRES: [&[&str]; FORMAT] = [&[
    include_str!("postgres/1/base.sql"),
    include_str!("postgres/1/outbox.sql"),
    include_str!("postgres/1/relay.sql"),
    include_str!("postgres/1/inbox.sql"),
    include_str!("postgres/1/inbox_functions.sql"),
]];

const SQLITE: [&[&str]; FORMAT] = [&[
    include_str!("sqlite/1/base.sql"),
    include_str!("sqlite/1/outbox.sql"),
    include_str!("sqlite/1/relay.sql"),
    include_str!("sqlite/1/inbox.sql"),
]];

/// The SQL that takes a database from format `from`, which is 0 for a new one, to [`FORMAT`].
pub fn migrations(dialect: Dialect, from: usize) -> String {
    let all = match dialect {
        Dialect::Mysql => MYSQL,
        Dialect::Postgres => POSTGRES,
        Dialect::Sqlite => SQLITE,
    };
    let record = dialect.render("INSERT INTO commitpost.migrations (version) VALUES");
    let migration = |(parts, number): (&[&str], usize)| {
        let parts = parts.join("\n");
        format!("-- commitpost: migration {number}\n\n{parts}\n{record} ({number});\n")
    };
    all.into_iter().zip(1..).skip(from).map(migration).collect()
}

/// Every migration, for a tool that splits a script into statements by itself.
pub fn printed(dialect: Dialect) -> String {
    let sql = migrations(dialect, 0);
    match dialect {
        Dialect::Mysql => sql
            .replace("\nCREATE TRIGGER", "\nDELIMITER //\nCREATE TRIGGER")
            .replace("\nEND;", "\nEND//\nDELIMITER ;"),
        Dialect::Postgres | Dialect::Sqlite => sql,
    }
}
