//! Upgrading from the real binary of the first release, which `scripts/released` builds.

use commitpost_testkit::{Process, command, oracle::judge, released};

use crate::{
    db::Db,
    support::{OUT, Project, pipeline, url},
};

async fn old(project: &Project, args: &[&str]) -> Process {
    Process::spawn(
        command(released().await)
            .args(args)
            .current_dir(project.path("")),
    )
}

#[tokio::test]
#[ignore = "slow: scripts/check-more runs it"]
async fn relays_are_replaced_one_by_one_after_a_newer_init() {
    for make in 0..5 {
        let db = match make {
            0 => Db::sqlite().await,
            1 => Db::postgres().await,
            2 => Db::postgres_log().await,
            3 => Db::mysql().await,
            _ => Db::mysql_log().await,
        };
        let project = Project::to_file(&db.source());
        old(&project, &["init", &db.url()]).await.wait().await.ok();
        let mut relays = [old(&project, &["run"]).await, old(&project, &["run"]).await];
        let mut count = 0;
        let mut flows = async || {
            db.emit_many(200, 50).await;
            count += 200;
            project.until_events(OUT, count).await;
        };
        flows().await;
        db.init().await;
        for relay in &mut relays {
            flows().await;
            relay.terminate().await.ok();
            flows().await;
            *relay = project.relay();
            relay.until_logged("pipeline").await;
            project.until_check_passes().await;
        }
        flows().await;
        judge(&db.committed().await, &project.events(OUT)).assert_clean();
        project.run(&["audit"]).await.ok();
    }
}

/// Both releases deliver one outbox from the same start, to sinks that each refuse one event.
#[tokio::test]
#[ignore = "slow: scripts/check-more runs it"]
async fn what_is_sent_and_stored_is_the_first_releases_byte_for_byte() {
    let db = Db::sqlite().await;
    db.init().await;
    db.emit_many(20, 3).await;
    db.emit("k0", &format!("\"{}\"", "x".repeat(200))).await;
    db.emit("k0", "{\"n\":\n9007199254740993}").await;
    db.emit("é \"", "1.10").await;
    let debezium = url("file://debezium") + "format = 'debezium'\naggregate_types = ['order']";
    let project = Project::new(&pipeline(
        "orders",
        "max_attempts = 1\nmax_event_size = 100",
        &db.source(),
        &[&url("file://events"), &debezium],
    ));
    let outcome = async || {
        let take = |name| {
            let text = std::fs::read_to_string(project.path(name)).unwrap();
            std::fs::remove_file(project.path(name)).unwrap();
            text
        };
        let stored = [
            "SELECT name, value FROM commitpost_state WHERE name <> 'left' ORDER BY 1",
            "SELECT sink, key_hash, fingerprint, state, hex(event) FROM commitpost_parked ORDER BY 1, id",
        ];
        let found = (
            ["events", "debezium"].map(take),
            db.rows(stored[0]).await,
            db.rows(stored[1]).await,
        );
        db.exec("UPDATE commitpost_outbox SET delivered_at = NULL; DELETE FROM commitpost_state; DELETE FROM commitpost_parked").await;
        found
    };
    old(&project, &["run", "--drain"]).await.wait().await.ok();
    let before = outcome().await;
    assert_eq!((before.1.len(), before.2.len()), (4, 4));
    project.drain().await;
    assert_eq!(outcome().await, before);
}
