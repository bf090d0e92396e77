//! One face for the two places where dead letters lie.

use std::borrow::Borrow;

use commitpost_core::{Event, Fault};
use commitpost_sql::{
    Database,
    inbox::letters as inbox_letters,
    parking::letters::{self, Choice, DeadLetter, Request},
};
use serde_json::Value;

use super::{Inbox, inboxes};
use crate::pipeline::Pipeline;

#[derive(Clone)]
pub enum Shelf {
    /// What a pipeline's sinks rejected, in its state database.
    Relay {
        state: Database,
        scope: String,
        pipeline: String,
    },
    /// What an inbox acknowledged and could not apply.
    Inbox(Inbox),
}

/// The pipelines' own, then those of [`inboxes`], with that function's faults.
pub async fn shelves(
    pipelines: &[impl Borrow<Pipeline>],
    others: bool,
) -> (Vec<Shelf>, Vec<Fault>) {
    let own = pipelines
        .iter()
        .map(Borrow::borrow)
        .map(|pipeline: &Pipeline| Shelf::Relay {
            state: pipeline.state.clone(),
            scope: pipeline.scope.clone(),
            pipeline: pipeline.name.clone(),
        });
    let mut shelves = Vec::from_iter(own);
    let (inboxes, faults) = inboxes(pipelines, others).await;
    shelves.extend(inboxes.into_iter().map(Shelf::Inbox));
    (shelves, faults)
}

impl Shelf {
    /// None for the inbox of an application's own consumer.
    pub fn pipeline(&self) -> Option<&str> {
        match self {
            Self::Relay { pipeline, .. } => Some(pipeline),
            Self::Inbox(inbox) => inbox.sink.as_ref().map(|(pipeline, _)| pipeline.as_str()),
        }
    }

    /// What names a letter in a [`Choice::Id`].
    pub fn id(&self, letter: &DeadLetter) -> Value {
        match self {
            Self::Relay { .. } => letter.number.into(),
            Self::Inbox(_) => format!("{}{}", inbox_letters::PREFIX, letter.number).into(),
        }
    }

    /// The next page, which is empty at the end. A consumer with no sink stands in for its name.
    pub async fn list(&self, choice: &Choice, after: i64) -> Result<Vec<DeadLetter>, Fault> {
        let work = |mut conn| async move {
            let Self::Inbox(inbox) = self else {
                return letters::list(&mut conn, self.name(), choice, after).await;
            };
            let mut page = inbox_letters::list(&mut conn, self.name(), choice, after).await?;
            if let Some((_, sink)) = &inbox.sink {
                page.iter_mut()
                    .for_each(|letter| letter.sink.clone_from(sink));
            }
            Ok(page)
        };
        self.database().with(work).await
    }

    pub async fn event(&self, letter: &DeadLetter) -> Result<Event, Fault> {
        let work = |mut conn| async move {
            match self {
                Self::Relay { .. } => letters::event(&mut conn, letter.number).await,
                Self::Inbox(_) => inbox_letters::event(&mut conn, letter.number).await,
            }
        };
        self.database().with(work).await
    }

    /// Returns how many dead letters it concerns.
    pub async fn request(&self, choice: &Choice, request: Request) -> Result<u64, Fault> {
        let name = self.name();
        let work = |mut conn| async move {
            match self {
                Self::Relay { .. } => letters::request(&mut conn, name, choice, request).await,
                Self::Inbox(_) => inbox_letters::request(&mut conn, name, choice, request).await,
            }
        };
        self.database().with(work).await
    }

    fn database(&self) -> &Database {
        match self {
            Self::Relay { state, .. } => state,
            Self::Inbox(inbox) => &inbox.database,
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Relay { scope, .. } => scope,
            Self::Inbox(inbox) => &inbox.consumer,
        }
    }
}
