//! Connections to SQLite.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use commitpost::sql::{Error, ErrorKind};
use commitpost_core::{Endpoint, Fault};
use rusqlite::{Connection, OpenFlags, functions::FunctionFlags, types::Value};

use super::{bucket_of, parameters::Parameters, text_or_hex};

/// The file that a URL names. Its parameters are for the application's driver.
pub(crate) fn path(url: &Endpoint) -> Result<PathBuf, Fault> {
    let given = Parameters::of(url).ok();
    let secrets = ["key", "hexkey", "pragma_key", "password", "cipher"];
    match secrets
        .iter()
        .find(|name| given.as_ref().is_some_and(|given| given.has(name)))
    {
        None => url.path(),
        Some(name) => Err(Fault::fatal(format!(
            "the URL {url}: `{name}` cannot be honoured: encrypted SQLite files are not supported"
        ))),
    }
}

/// Explains a missing file whose URL was probably written for SQLAlchemy.
fn other_reading(path: &Path) -> Option<String> {
    let relative = path.strip_prefix("/").ok()?;
    (!path.exists() && relative.is_file()).then(|| {
        format!(
            "three slashes start an absolute path here, unlike in SQLAlchemy. For the file in this \
             folder write sqlite://{}",
            relative.display()
        )
    })
}

/// A connection whose calls run on a blocking thread.
pub(crate) struct Session(Arc<Mutex<Connection>>);

impl Session {
    pub(crate) async fn open(path: &Path, create: bool) -> Result<Self, Error> {
        let path = path.to_owned();
        let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        flags.set(OpenFlags::SQLITE_OPEN_CREATE, create);
        blocking(move || {
            if let Some(advice) = other_reading(&path) {
                let text = format!("{} does not exist: {advice}", path.display());
                return Err(Error::new(ErrorKind::Statement, text));
            }
            let mut connection = Connection::open_with_flags(path, flags)?;
            connection.busy_handler(Some(wait_for_lock))?;
            connection.execute_batch("PRAGMA synchronous = FULL")?;
            let pure = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
            connection.create_scalar_function("commitpost_bucket", 1, pure, |call| {
                Ok(bucket_of(call.get_raw(0).as_bytes().unwrap_or_default()))
            })?;
            connection
                .create_scalar_function("commitpost_real", 1, pure, |call| call.get(0).map(real))?;
            connection.create_scalar_function("commitpost_text", 1, pure, |call| {
                let bytes = call.get_raw(0).as_bytes().ok();
                Ok(bytes.map(|bytes| text_or_hex(bytes.to_vec())))
            })?;
            Ok(Self(Arc::new(Mutex::new(connection))))
        })
        .await
    }

    pub(crate) async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let connection = self.0.clone();
        blocking(move || work(&connection.lock().expect("no holder panics"))).await
    }
}

/// Text that spells a number other than an integer, as the nearest double.
fn real(value: Value) -> Value {
    match &value {
        Value::Text(text) if text.parse::<i64>().is_err() => {
            let number = text.parse().ok().filter(|number: &f64| number.is_finite());
            number.map_or(value, Value::Real)
        }
        _ => value,
    }
}

/// Tries every millisecond for ten seconds. SQLite's own handler backs off to 100 ms, and so
/// starves beside a busy writer.
fn wait_for_lock(tries: i32) -> bool {
    std::thread::sleep(Duration::from_millis(1));
    tries < 10_000
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let result = tokio::task::spawn_blocking(work).await;
    result.map_err(|error| Error::new(ErrorKind::Unavailable, error))?
}
