//! Relays die and freeze while one of two sinks fails in every way, so that events move between the
//! source, the spool and stored retries.

use std::collections::HashSet;

use commitpost_testkit::{HttpReceiver, Reply, Request, eventually, oracle::judge};
use fastrand::Rng;

use super::{assert_nothing_is_left, flood, until_complete, until_fact};
use crate::{
    db::Db,
    support::{OUT, Project, pipeline, url},
};

/// Takes `budget` events and is then down again. It refuses some at their first attempt.
fn fickle(mut budget: usize, mut rng: Rng) -> impl FnMut(&Request) -> Reply {
    let mut refused = HashSet::new();
    move |request| match budget {
        0 => Reply::status(503),
        _ if rng.u8(..40) == 0 && refused.insert(request.header("ce-id").to_owned()) => {
            Reply::status(422)
        }
        _ => {
            budget -= 1;
            Reply::ok()
        }
    }
}

on!(mysql, postgres, postgres_log, sqlite: spooled_and_waiting_events_survive_their_relays);
async fn spooled_and_waiting_events_survive_their_relays(db: Db) {
    let seed = std::env::var("COMMITPOST_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    db.init().await;
    let receiver = HttpReceiver::new(|_| Reply::status(503)).await;
    let partner = url(&receiver.url()) + "retry = ['1s', '1s', '1s', '1s', '1s']";
    let sinks = [&*partner, &url(&format!("file://{OUT}"))];
    let project = Project::new(&pipeline(
        "orders",
        "backoff_max = '200ms'",
        &db.source(),
        &sinks,
    ));
    let mut relays = [project.relay(), project.relay()];
    for round in 0..3 {
        flood(&db, 200, &["hot", "hot", "hot", "k1"]).await;
        db.emit_many(300, 20).await;
        until_fact(&project, "spooled_events", |count| {
            count.as_u64() > Some(400)
        })
        .await;
        let goal = receiver.accepted().len() + 100;
        receiver.script(fickle(150, rng.fork()));
        eventually("it takes some", async || receiver.accepted().len() >= goal).await;
        if round == 1 {
            db.freeze_client(&relays[0]).await;
            db.emit_many(64, 64).await;
            project.until_events(OUT, db.committed().await.len()).await;
            relays[0].thaw();
        } else {
            relays[round / 2].kill();
            relays[1 - round / 2].terminate().await.ok();
            relays = [project.relay(), project.relay()];
        }
    }
    receiver.script(|_| Reply::ok());
    until_complete(&db, &receiver).await;
    assert!(receiver.requests().len() > receiver.accepted().len());
    project.drain().await;
    judge(&db.committed().await, &project.events(OUT)).assert_clean();
    assert_nothing_is_left(&db).await;
}
