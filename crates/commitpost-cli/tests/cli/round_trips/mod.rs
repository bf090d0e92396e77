//! What work costs across a link with delay, counted in round trips.

mod poison;
mod tables;

use std::time::Duration;

use commitpost_testkit::Proxy;

use crate::{db::Db, support::Project};

/// A database, and a way to it that takes 5 ms each way.
struct Distant {
    db: Db,
    proxy: Proxy,
    url: String,
}

impl Distant {
    async fn new(mut db: Db) -> Self {
        db.init().await;
        let port = match db.is_mysql() {
            true => db.my().port(),
            false => db.pg().port(),
        };
        let proxy = Proxy::new(port).await;
        proxy.delay(Duration::from_millis(5));
        let url = (db.url()).replace(&format!(":{port}/"), &format!(":{}/", proxy.port()));
        Self { db, proxy, url }
    }

    /// The round trips of a command that succeeds.
    async fn cost(&self, project: &Project, args: &[&str]) -> usize {
        let before = self.proxy.round_trips();
        project.run(args).await.ok();
        self.proxy.round_trips() - before
    }
}
