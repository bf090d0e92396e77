//! Values that a source keeps in its pipeline's store as JSON.

use commitpost_core::{Fault, Store};
use serde::{Serialize, de::DeserializeOwned};

/// The repair for a damaged position.
pub const START_OVER: &str = "Restore it, or delete it to start over";

pub async fn load<T: DeserializeOwned>(
    store: &dyn Store,
    name: &str,
    repair: &str,
) -> Result<Option<T>, Fault> {
    let text = store.get(name).await?;
    let parsed = text.map(|text| serde_json::from_str(&text));
    parsed.transpose().map_err(|error| {
        Fault::fatal(format!(
            "the row {name} in commitpost's state table is damaged ({error}). {repair}"
        ))
    })
}

pub async fn save(store: &dyn Store, name: &str, value: &impl Serialize) -> Result<(), Fault> {
    let text = serde_json::to_string(value).expect("it is plain data");
    store.put(name, &text).await
}

pub async fn forget(store: &dyn Store, name: &str) -> Result<(), Fault> {
    let old = store.get(name).await?;
    store.swap(name, old.as_deref(), None).await.map(drop)
}
