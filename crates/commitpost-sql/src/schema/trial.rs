//! Tries MySQL's triggers with an event that is rolled back.
//!
//! Nothing else shows whether they work, where the user may not read them or where they run as
//! another user, who may be gone. It uses up an id, as any rollback does.

use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Statements},
};

use super::{
    catalog::Catalog,
    flaw::{Fix, SchemaFlaw, Severity},
    object::{ObjectKind, ObjectName, table},
    wanted::Wanted,
};
use crate::db::Conn;

const SQL: Statements = Statements(include_str!("trial.sql"));

/// The outbox and the tables that its triggers write must be in InnoDB.
pub(super) async fn examine(
    conn: &mut Conn,
    wanted: &[&Wanted],
    catalog: &Catalog,
) -> Result<Option<SchemaFlaw<'static>>, Error> {
    let is_in_doubt = |Wanted { name, .. }: &&Wanted| {
        name.kind == ObjectKind::Trigger
            && (catalog.hidden.contains(name) || catalog.all(name).any(|it| it.is("foreign")))
    };
    if !wanted.iter().any(is_in_doubt) {
        return Ok(None);
    }
    conn.begin().await?;
    // An application can lock all aggregates at once, and `status` must not wait for that.
    conn.script("SET @wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = 1")
        .await?;
    let outcome = write(conn).await;
    conn.script("SET innodb_lock_wait_timeout = CAST(@wait AS UNSIGNED)")
        .await?;
    conn.rollback().await?;
    let (severity, text, fix) = match outcome {
        Ok(true) => return Ok(None),
        Ok(false) => (
            Severity::Harmful,
            "give events no version".to_owned(),
            Fix::None,
        ),
        Err(error) if blames_definer(&error) => {
            let text = format!("run as a user who is gone or lacks a right ({error})");
            (Severity::Harmful, text, Fix::Adopt)
        }
        Err(error) if OUR_CHECK.iter().any(|name| error.message.contains(name)) => {
            (Severity::Harmful, "give events no id".to_owned(), Fix::None)
        }
        // The server may be read-only, or the table may have rules of the application's.
        Err(error) => (
            Severity::Unknown,
            format!("cannot be tried ({error})"),
            Fix::None,
        ),
    };
    let outbox = table(Dialect::Mysql, "outbox");
    Ok(Some(SchemaFlaw {
        name: ObjectName::new(ObjectKind::Trigger, &outbox, ""),
        severity,
        text: format!("the triggers of {outbox} {text}"),
        fix,
    }))
}

/// What MySQL and MariaDB call the constraint that an id is above 0.
const OUR_CHECK: [&str; 2] = ["'commitpost_outbox_chk_1'", "`commitpost_outbox.id`"];

/// Whether the event and its aggregate got their version.
async fn write(conn: &mut Conn) -> Result<bool, Error> {
    // A key of its own, so that it waits for nobody.
    let id = params![uuid::Uuid::new_v4().to_string()];
    conn.run(SQL, "insert", &id).await?;
    conn.run(SQL, "mark", &id).await?;
    // The table may be missing, and a relay need not have the right to insert into it.
    if let Err(error) = conn.run(SQL, "schedule", &[]).await
        && blames_definer(&error)
    {
        return Err(error);
    }
    match conn.row(SQL, "versioned", &id).await {
        // This refusal is of our own user, whatever table it names.
        Err(error) if error.kind == ErrorKind::Denied => Err(Error::new(error.kind, error.message)),
        row => Ok(row?.int(0)? == 1),
    }
}

/// Our own statements write only the outbox, and need no `TRIGGER`.
fn blames_definer(error: &Error) -> bool {
    let theirs = ["TRIGGER", "commitpost_aggregates", "commitpost_tickets"];
    match error.code.as_deref() {
        Some("1449") => true,
        Some("1142" | "1143") => theirs.iter().any(|word| error.message.contains(word)),
        _ => false,
    }
}
