//! Some keys of one sink are busy, hang or fail.

use std::time::Duration;

use commitpost_testkit::{HttpReceiver, Process, RabbitMq, Reply, eventually};

use super::{FLOOD, assert_nothing_is_left, flood, until_complete, until_fact};
use crate::{
    brokers::producer,
    db::Db,
    support::{Project, pipeline, url},
};

const HOT: [&str; 10] = ["h0", "h1", "h2", "h3", "h4", "h5", "h6", "h7", "h8", "h9"];

/// The hot keys fill the buffer and get `reply`. Returns once a key behind them all is delivered.
async fn behind(db: &Db, hot: &[&str], reply: Reply) -> (Project, HttpReceiver, Process) {
    db.init().await;
    flood(db, FLOOD, hot).await;
    db.emit("calm", "1").await;
    let receiver = HttpReceiver::new(move |request| match request.header("ce-subject") {
        "calm" => Reply::ok(),
        _ => reply.clone(),
    })
    .await;
    let sink = url(&receiver.url()) + "timeout = '5s'";
    let project = Project::new(&pipeline("orders", "", &db.source(), &[&sink]));
    let relay = project.relay();
    eventually("the calm key is delivered", async || {
        let accepted = receiver.accepted();
        accepted
            .iter()
            .any(|one| one.header("ce-subject") == "calm")
    })
    .await;
    assert!(receiver.accepted().len() < FLOOD / 2);
    (project, receiver, relay)
}

on!(mysql_log, postgres_log, sqlite: a_busy_key_delays_no_other_and_is_named);
async fn a_busy_key_delays_no_other_and_is_named(db: Db) {
    let slow = Reply::ok().after(Duration::from_millis(500));
    let (project, receiver, mut relay) = behind(&db, &HOT[..1], slow).await;
    until_fact(&project, "lagging_keys", |keys| {
        keys[0]["key"] == "h0" && keys[0]["events"].as_u64() > Some(50)
    })
    .await;
    relay.terminate().await.ok();
    receiver.script(|_| Reply::ok());
    project.drain().await;
    assert_eq!(until_complete(&db, &receiver).await, 0);
    assert_nothing_is_left(&db).await;
}

on!(mysql, postgres, postgres_log: keys_that_get_a_500_delay_no_other_and_are_parked);
async fn keys_that_get_a_500_delay_no_other_and_are_parked(db: Db) {
    let (project, receiver, _relay) = behind(&db, &HOT, Reply::status(500)).await;
    until_fact(&project, "held_events", |count| count == FLOOD - HOT.len()).await;
    receiver.script(|_| Reply::ok());
    project.run(&["dead", "retry", "--all"]).await.ok();
    until_complete(&db, &receiver).await;
}

on!(postgres_log, sqlite: keys_that_hang_delay_no_other);
async fn keys_that_hang_delay_no_other(db: Db) {
    let (project, receiver, _relay) = behind(&db, &HOT, Reply::hang()).await;
    project.until_check_fails(&["h0"]).await;
    receiver.script(|_| Reply::ok());
    until_complete(&db, &receiver).await;
}

/// The broker sends only so many unacknowledged messages, far fewer than the buffer takes.
#[tokio::test]
async fn failing_keys_do_not_use_up_a_brokers_window() {
    let (db, rabbit) = tokio::join!(Db::sqlite(), RabbitMq::shared());
    db.init().await;
    rabbit.declare("window", "quorum", &[]).await;
    db.emit_many(600, 3).await;
    db.emit("calm", "1").await;
    let broker = url(&rabbit.url());
    producer(&db, &format!("{broker}topic = 'window'"))
        .drain()
        .await;
    let receiver = HttpReceiver::new(|request| match request.header("ce-subject") {
        "calm" => Reply::ok(),
        _ => Reply::status(500),
    })
    .await;
    let project = Project::consumer(&(broker + "topics = ['window']"), &[&url(&receiver.url())]);
    let _relay = project.relay();
    until_fact(&project, "held_events", |count| count == 597).await;
    receiver.script(|_| Reply::ok());
    project.run(&["dead", "retry", "--all"]).await.ok();
    until_complete(&db, &receiver).await;
}
