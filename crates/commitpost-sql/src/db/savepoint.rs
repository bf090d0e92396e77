//! The savepoint that shows whether a handler has ended the inbox's transaction.

use commitpost::sql::{Error, ErrorKind};

pub(crate) const SAVEPOINT: &str = "SAVEPOINT commitpost";
pub(crate) const RELEASE: &str = "RELEASE SAVEPOINT commitpost";

/// Explains MySQL's and PostgreSQL's errors for a savepoint that is gone.
pub(crate) fn unreleased(error: Error) -> Error {
    match error.code.as_deref() {
        Some("1305" | "25P01" | "3B001") => Error::new(
            ErrorKind::Statement,
            "the handler ended the inbox's transaction, by COMMIT, ROLLBACK, START TRANSACTION or \
             DDL, so the effects of the last batch may be incomplete or repeated",
        ),
        _ => error,
    }
}
