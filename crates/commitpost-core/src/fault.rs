//! Why a pipeline cannot go on.

use std::{error::Error, fmt};

/// A failure that is no single event's fault. Its text says what happened and what to do, and
/// never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// May pass by itself. The pipeline starts over from its stored position, with back-off.
    Outage(String),
    /// Needs a person. The pipeline stops; others go on.
    Fatal(String),
}

impl Fault {
    pub fn outage(text: impl fmt::Display) -> Self {
        Self::Outage(text.to_string())
    }

    pub fn fatal(text: impl fmt::Display) -> Self {
        Self::Fatal(text.to_string())
    }

    /// Says what the fault happened to.
    #[must_use]
    pub fn about(self, subject: impl fmt::Display) -> Self {
        match self {
            Self::Outage(text) => Self::Outage(format!("{subject}: {text}")),
            Self::Fatal(text) => Self::Fatal(format!("{subject}: {text}")),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Outage(text) | Self::Fatal(text)) = self;
        f.write_str(text)
    }
}

impl Error for Fault {}

/// An error with its causes, on one line.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
