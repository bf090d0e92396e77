//! Why a config was refused or a pipeline stopped.

use std::fmt;

use commitpost_core::Fault;

/// Why a config was refused or a pipeline stopped. Its text names the remedy and holds no secret.
///
/// If several pipelines stopped, the text has a line for each, and the rest is about the first.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    text: String,
    pipeline: Option<String>,
    cause: Fault,
}

/// What can be done about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The config is wrong, or does not fit the handlers and sinks that were given.
    Config,
    /// A drain could not reach its source. The same call may work later.
    Unavailable,
    /// A pipeline met a fault that needs a person.
    Stopped,
    /// The shutdown came before a drain was complete. Nothing is lost.
    Interrupted,
}

impl Error {
    /// What can be done about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The pipeline that stopped, unless the config was refused.
    pub fn pipeline(&self) -> Option<&str> {
        self.pipeline.as_deref()
    }

    pub(crate) fn config(text: impl fmt::Display) -> Self {
        Fault::fatal(text).into()
    }

    pub(crate) fn of_pipeline(name: &str, cause: Fault, is_shutting_down: bool) -> Self {
        Self {
            kind: match cause {
                _ if is_shutting_down => ErrorKind::Interrupted,
                Fault::Outage(_) => ErrorKind::Unavailable,
                Fault::Fatal(_) => ErrorKind::Stopped,
            },
            text: format!("pipeline {name:?}: {cause}"),
            pipeline: Some(name.to_owned()),
            cause,
        }
    }

    pub(crate) fn and(mut self, other: Self) -> Self {
        self.text = format!("{}\n{}", self.text, other.text);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.pipeline.as_ref().map(|_| &self.cause as _)
    }
}

#[doc(hidden)]
impl From<Fault> for Error {
    fn from(cause: Fault) -> Self {
        Self {
            kind: ErrorKind::Config,
            text: cause.to_string(),
            pipeline: None,
            cause,
        }
    }
}
