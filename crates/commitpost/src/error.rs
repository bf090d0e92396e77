//! What can go wrong in a call of this library.

use std::fmt;

use crate::sql::{self, ErrorKind};

/// A failed call. Roll the transaction back after any of them.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The given aggregate version is not above the aggregate's last: another writer came first.
    /// Read the aggregate again and decide anew.
    VersionConflict,
    /// A deadlock, serialisation failure or lock timeout. Run the same transaction again.
    Contention(Box<dyn std::error::Error + Send + Sync>),
    /// An event or argument breaks a stated limit, or a message is not a CloudEvent.
    Invalid(String),
    /// The database lacks commitpost's tables.
    NotInstalled(Box<dyn std::error::Error + Send + Sync>),
    /// Any other failure. The box holds the driver's own error, and can be downcast to it.
    Database(Box<dyn std::error::Error + Send + Sync>),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::VersionConflict => {
                "version conflict: the aggregate has this version already. Read it again and retry"
            }
            Self::Contention(_) => "the transaction lost to another. Roll it back and run it again",
            Self::Invalid(text) => text,
            Self::NotInstalled(_) => {
                "commitpost's tables are missing. Run `commitpost init URL` on this database"
            }
            Self::Database(error) => return error.fmt(f),
        })
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::VersionConflict | Self::Invalid(_) => None,
            Self::Contention(cause) | Self::NotInstalled(cause) => Some(&**cause),
            Self::Database(error) => error.source(),
        }
    }
}

#[doc(hidden)]
impl From<sql::Error> for Error {
    fn from(error: sql::Error) -> Self {
        let cause = error.cause.unwrap_or_else(|| error.message.clone().into());
        match (error.message.strip_prefix("commitpost: "), error.kind) {
            (Some(ours), _) if ours.starts_with("version conflict") => Self::VersionConflict,
            (Some(ours), _) => Self::Invalid(ours.to_owned()),
            (None, ErrorKind::Contention) => Self::Contention(cause),
            (None, ErrorKind::Missing) => Self::NotInstalled(cause),
            (None, _) => Self::Database(cause),
        }
    }
}
