//! Several pipelines on one outbox.

use commitpost_testkit::eventually;

use crate::{
    db::Db,
    support::{Project, pipeline, url},
};

on!(postgres, mysql: an_abandoned_reader_fails_the_check_of_the_others);
async fn an_abandoned_reader_fails_the_check_of_the_others(db: Db) {
    db.init().await;
    let project = |name: &str, mode: &str, retention: &str| {
        let source = format!(
            "{}mode = '{mode}'\nretention = '{retention}'",
            url(&db.url())
        );
        Project::new(&pipeline(name, "", &source, &[&url("stdout:")]))
    };
    for (kept, abandoned) in [("poll", "log"), ("log", "poll"), ("log", "log")] {
        // An unknown log reader is found by max_lag, long before the retention is over.
        let retention = if abandoned == "log" { "20000d" } else { "1h" };
        let (kept, old) = (
            project("kept", kept, retention),
            project("old", abandoned, retention),
        );
        old.drain().await;
        kept.drain().await;
        db.exec(&format!(
            "INSERT INTO {} (aggregate_type, aggregate_id, event_type, payload, created_at) \
             VALUES ('order', 'a', 'OrderChanged', '1', '2020-01-01')",
            db.table("outbox")
        ))
        .await;
        eventually("the check names the other pipeline", async || {
            kept.drain().await;
            let check = kept.run(&["status", "--check"]).await;
            !check.status.success() && check.stdout.contains("`commitpost drop old --from URL`")
        })
        .await;
        let drop = ["drop", "old", "--from", &db.url()];
        Project::empty().run(&drop).await.ok();
        kept.run(&["status", "--check"]).await.ok();
        kept.run(&["drop", "kept"]).await.ok();
        db.exec(&format!("DELETE FROM {}", db.table("outbox")))
            .await;
    }
}
