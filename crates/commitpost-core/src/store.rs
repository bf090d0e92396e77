//! Small named values that a pipeline keeps in its state database: positions and routing epochs.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;

use crate::Fault;

/// One pipeline's values. A write is durable when it returns.
#[async_trait]
pub trait Store: Send + Sync {
    async fn get(&self, name: &str) -> Result<Option<String>, Fault>;

    /// The names that start with `prefix` and their values, sorted by name.
    async fn list(&self, prefix: &str) -> Result<Vec<(String, String)>, Fault>;

    async fn put(&self, name: &str, value: &str) -> Result<(), Fault>;

    /// Writes or removes a value only if it is still `old`, and says whether it did.
    async fn swap(&self, name: &str, old: Option<&str>, new: Option<&str>) -> Result<bool, Fault>;
}

/// The name of the pipeline that `--from` and `--to` describe.
pub const AD_HOC_PIPELINE: &str = "default";

/// What a source or sink knows about its pipeline.
#[derive(Clone)]
pub struct Context {
    pub pipeline: String,
    /// The sink's name, unique in the pipeline. Empty for a source.
    pub name: String,
    /// Needs no lease, so every relay and command can use it.
    pub store: Arc<dyn Store>,
    /// Whether any sink's format reads [`crate::Event::columns`], which are costly to fill.
    pub wants_columns: bool,
    /// A source that can tell a larger payload by its size need not read it.
    pub max_event_size: u64,
}

/// A store for testing a source or sink without a database.
#[derive(Default)]
pub struct MemoryStore(Mutex<BTreeMap<String, String>>);

impl MemoryStore {
    fn values(&self) -> std::sync::MutexGuard<'_, BTreeMap<String, String>> {
        self.0.lock().expect("no holder panics")
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn get(&self, name: &str) -> Result<Option<String>, Fault> {
        Ok(self.values().get(name).cloned())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, String)>, Fault> {
        let all = self.values().clone().into_iter();
        Ok(all.filter(|(name, _)| name.starts_with(prefix)).collect())
    }

    async fn put(&self, name: &str, value: &str) -> Result<(), Fault> {
        self.values().insert(name.to_owned(), value.to_owned());
        Ok(())
    }

    async fn swap(&self, name: &str, old: Option<&str>, new: Option<&str>) -> Result<bool, Fault> {
        let mut values = self.values();
        if values.get(name).map(String::as_str) != old {
            return Ok(false);
        }
        match new {
            Some(new) => values.insert(name.to_owned(), new.to_owned()),
            None => values.remove(name),
        };
        Ok(true)
    }
}
