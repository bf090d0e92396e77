//! Upgrading from the real binary of the first release, which `scripts/released` builds.

use commitpost_testkit::{
    HttpReceiver, Kafka, Nats, Process, RabbitMq, Redis, Reply, command, eventually, oracle::judge,
    released,
};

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

#[tokio::test]
#[ignore = "slow: scripts/check-more runs it"]
async fn the_first_release_does_not_overtake_the_spool() {
    let db = Db::postgres().await;
    db.init().await;
    let receiver = HttpReceiver::new(|_| Reply::status(503)).await;
    let sinks = [url(&receiver.url()), url(&format!("file://{OUT}"))];
    let project = Project::new(&pipeline(
        "orders",
        "",
        &db.source(),
        &[&sinks[0], &sinks[1]],
    ));
    db.emit_many(100, 10).await;
    let mut relay = project.relay();
    project.until_check_fails(&["its events are spooled"]).await;
    relay.terminate().await.ok();
    receiver.script(|_| Reply::ok());
    db.emit_many(100, 10).await;
    let refusal = old(&project, &["run", "--drain"]).await.wait().await;
    refusal.fails_with(&["spooled by a newer release"]);
    project.drain().await;
    db.emit_many(100, 10).await;
    old(&project, &["run", "--drain"]).await.wait().await.ok();
    judge(&db.committed().await, &receiver.accepted()).assert_clean();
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

#[tokio::test]
#[ignore = "slow: scripts/check-more runs it"]
async fn each_broker_gets_the_first_releases_messages_byte_for_byte() {
    let db = Db::sqlite().await;
    db.init().await;
    db.emit("k", "{\"n\":\n9007199254740993}").await;
    db.emit("k", "\"é\"").await;
    db.emit("é \"%", "1.10").await;
    let (kafka, rabbit, redis) = tokio::join!(Kafka::shared(), RabbitMq::new(), Redis::new());
    for format in ["cloudevents", "debezium"] {
        let mut sent = Vec::new();
        for release in ["first", "this"] {
            // Each release gets a NATS of its own, which would drop the other's messages as repeats.
            let (nats, hook) = (Nats::new().await, HttpReceiver::new(|_| Reply::ok()).await);
            let topic = format!("{release}.{format}");
            nats.create_stream("events", &["events"]).await;
            kafka.create_topic(&topic, 3, &[]).await;
            rabbit.declare(&topic, "classic", &[]).await;
            let sink = |address: String, topic: &str| {
                format!("{}format = {format:?}\ntopic = {topic:?}", url(&address))
            };
            let sinks = [
                sink(kafka.url(), &topic),
                sink(rabbit.url(), &topic),
                sink(redis.url(), &topic),
                sink(nats.url(), "events"),
                format!("{}format = {format:?}", url(&hook.url())),
            ];
            let sinks = sinks.each_ref().map(String::as_str);
            let project = Project::new(&pipeline("orders", "", &db.source(), &sinks));
            match release {
                "first" => old(&project, &["run", "--drain"]).await.wait().await.ok(),
                _ => project.drain().await,
            };
            db.exec(
                "UPDATE commitpost_outbox SET delivered_at = NULL; DELETE FROM commitpost_state",
            )
            .await;

            let on_nats = nats.messages("events").await.into_iter();
            let on_redis = redis.entries(&topic).await.into_iter();
            let requests = hook.requests().into_iter().map(|mut request| {
                request
                    .headers
                    .retain(|name, _| !["host", "webhook-timestamp"].contains(&name.as_str()));
                (request.headers, request.body)
            });
            sent.push([
                sorted(kafka.records(&topic).await),
                sorted(rabbit.take(&topic).await),
                sorted(on_redis.map(|entry| (entry.fields, entry.data))),
                sorted(on_nats.map(|message| (message.headers, message.payload))),
                sorted(requests),
            ]);
        }
        for (first, this) in sent[0].iter().zip(&sent[1]) {
            assert_eq!(first.len(), 3, "{format}");
            assert_eq!(first, this, "{format}");
        }
    }
}

/// Different keys have no order among themselves.
fn sorted(messages: impl IntoIterator<Item = impl std::fmt::Debug>) -> Vec<String> {
    let mut texts = Vec::from_iter(messages.into_iter().map(|one| format!("{one:?}")));
    texts.sort();
    texts
}

/// Both releases read the same stretch of the log. Then the first goes on from this one's position.
#[tokio::test]
#[ignore = "slow: scripts/check-more runs it"]
async fn raw_changes_are_sent_and_parked_as_by_the_first_release_and_positions_go_back() {
    for db in [Db::postgres_log().await, Db::mysql_log().await] {
        let (state, parked) = (db.table("state"), db.table("parked"));
        let slot = if db.is_mysql() { "" } else { "slot = 'cdc'" };
        let project = Project::new(&pipeline(
            "cdc",
            "max_attempts = 1\nmax_event_size = 300",
            &format!("{}capture = ['t']\n{slot}", url(&db.url())),
            &[
                &url("file://events"),
                &(url("file://debezium") + "format = 'debezium'"),
            ],
        ));
        let old_drain = async || old(&project, &["run", "--drain"]).await.wait().await.ok();
        let outcome = async || {
            let take = |name| {
                let text = std::fs::read_to_string(project.path(name)).unwrap_or_default();
                std::fs::write(project.path(name), "").unwrap();
                sorted(text.lines())
            };
            let columns = "sink, key_hash, fingerprint, state, event";
            let rows = db.rows(&format!("SELECT {columns} FROM {parked}")).await;
            (["events", "debezium"].map(take), sorted(rows))
        };
        old(&project, &["init", &db.url()]).await.wait().await.ok();
        db.exec("CREATE TABLE t (id int PRIMARY KEY, price decimal(9, 2), note text)")
            .await;
        db.exec(&format!(
            "CREATE TABLE saved AS SELECT * FROM {state} WHERE false"
        ))
        .await;
        old_drain().await;
        outcome().await;
        db.exec(&format!("INSERT INTO saved SELECT * FROM {state}"))
            .await;
        if !db.is_mysql() {
            db.exec("SELECT pg_copy_logical_replication_slot('cdc', 'saved')")
                .await;
        }
        for change in [
            "INSERT INTO t VALUES (1, 1.10, 'é'), (2, NULL, repeat('x', 400))",
            "UPDATE t SET price = 2 WHERE id = 1",
            "DELETE FROM t WHERE id = 1",
        ] {
            db.exec(change).await;
        }
        old_drain().await;
        let before = outcome().await;
        assert_eq!((before.0[0].len(), before.1.len()), (3, 2), "{before:?}");

        db.exec(&format!(
            "DELETE FROM {parked}; DELETE FROM {state}; INSERT INTO {state} SELECT * FROM saved"
        ))
        .await;
        if !db.is_mysql() {
            let busy = "SELECT count(*) FROM pg_replication_slots WHERE active";
            eventually("the slot is free", async || db.number(busy).await == 0).await;
            db.exec("SELECT pg_drop_replication_slot('cdc')").await;
            db.exec("SELECT pg_copy_logical_replication_slot('saved', 'cdc')")
                .await;
        }
        project.drain().await;
        assert_eq!(outcome().await, before);

        db.exec("INSERT INTO t VALUES (3, 3, 'last')").await;
        old_drain().await;
        let ([events, _], _) = outcome().await;
        assert!(
            matches!(&events[..], [only] if only.contains("last")),
            "{events:?}"
        );
    }
}
