//! A commit that the server has not yet made durable.

use commitpost_testkit::{Postgres, oracle::judge};

use crate::{
    db::{Db, Server},
    support::{OUT, Project},
};

#[tokio::test]
async fn an_asynchronous_commit_is_made_durable_before_it_is_delivered() {
    // Left alone, such a commit would stay in memory until the crash.
    let postgres = Postgres::with(&["wal_writer_delay = 10s", "autovacuum = off"]).await;
    let mut db = Db::polled(Server::Postgres(postgres));
    db.init().await;
    let hasty = "ALTER SYSTEM SET synchronous_commit = off";
    db.exec(hasty).await;
    db.pg().restart().await;

    let project = Project::to_file(&db.source());
    let mut relay = project.relay();
    for count in 1..=3 {
        db.emit("a", "{}").await;
        project.until_events(OUT, count).await;
    }
    relay.kill();
    db.crash_and_recover().await;
    db.emit("a", "{}").await;
    project.drain().await;
    judge(&db.committed().await, &project.events(OUT)).assert_clean();
}
