//! A limit on how long a server may be silent.

use std::time::Duration;

use commitpost::sql::{Error, ErrorKind};

/// Makes silence an error.
pub async fn within<T>(
    deadline: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let silent = |_| {
        let text = format!("no answer within {deadline:?}");
        Error::new(ErrorKind::Unavailable, text)
    };
    tokio::time::timeout(deadline, work).await.map_err(silent)?
}
