//! Redis as production has it: narrow users, and a server that is out of memory.

use commitpost_testkit::{Redis, oracle::judge};

use crate::{
    brokers::{assert_finds, consumer, producer},
    db::Db,
    support::{OUT, url},
};

/// The rights that the manual lists.
const SINK: &str = "+xadd +multi +exec";
const SOURCE: &str = "+xread +exists +xpending +xinfo|stream +xinfo|groups +xinfo|consumers \
                      +xgroup|create +xgroup|setid";
const TO_ORDERS: &str = "topic = 'order.events'\n";
const FROM_ORDERS: &str = "topics = ['order.events']\n";

/// Gives the user `app` these rights alone, and returns its `url` line.
async fn user(redis: &Redis, rights: &str) -> String {
    let rules = format!("ACL SETUSER app reset on >app ~order.events {rights}");
    redis.run::<()>(&rules).await;
    url(&format!("redis://app:app@127.0.0.1:{}", redis.port()))
}

async fn outbox(events: usize) -> Db {
    let db = Db::sqlite().await;
    db.init().await;
    db.emit_many(events, 3).await;
    db
}

#[tokio::test]
async fn the_listed_rights_suffice_and_doctor_misses_none_of_them() {
    let (redis, db) = (Redis::new().await, outbox(10).await);
    let manual = include_str!("../../../../docs/redis.md");
    assert!(manual.contains(SINK) && manual.contains(SOURCE));
    let app = user(&redis, SINK).await;
    let (shop, bank) = (
        producer(&db, &(app.clone() + TO_ORDERS)),
        consumer(&(app + FROM_ORDERS)),
    );
    for (project, rights) in [(&shop, SINK), (&bank, SOURCE)] {
        for right in rights.split(' ') {
            user(&redis, &rights.replacen(right, "+ping", 1)).await;
            assert_finds(
                project,
                &["doctor"],
                &["no permissions", &format!("'{}'", &right[1..])],
            )
            .await;
        }
        user(&redis, &format!("resetkeys ~other {rights}")).await;
        assert_finds(project, &["doctor"], &["NoPerm", "order.events"]).await;
        user(&redis, rights).await;
        project.run(&["doctor"]).await.ok();
    }
    assert_eq!(redis.run::<usize>("DBSIZE").await, 0, "doctor wrote");
    for (project, rights) in [(&shop, SINK), (&bank, SOURCE)] {
        user(&redis, rights).await;
        project.drain().await;
        project.run(&["doctor"]).await.ok();
    }
    judge(&db.committed().await, &bank.events(OUT)).assert_clean();
    assert_eq!(redis.entries("order.events").await.len(), 10);

    redis.run::<()>("SET order.events text").await;
    assert_finds(&bank, &["doctor"], &["WRONGTYPE"]).await;
    user(&redis, &format!("{SINK} +type")).await;
    assert_finds(&shop, &["doctor"], &["not a stream"]).await;
}

#[tokio::test]
async fn a_sink_that_lacks_a_right_writes_nothing() {
    let (redis, db) = (Redis::new().await, outbox(10).await);
    for (rights, settings, lacking) in [
        ("+@read +@write +@connection +info", "", "'multi'"),
        (SINK, "replicas = 1", "'wait'"),
    ] {
        let shop = producer(&db, &(user(&redis, rights).await + settings));
        let mut relay = shop.relay();
        relay.until_logged("NoPerm").await;
        assert_eq!(redis.entries("order.events").await, []);
        assert_finds(&shop, &["doctor"], &[lacking]).await;
        assert_finds(&shop, &["status", "--check"], &[lacking]).await;
        relay.terminate().await;
    }
}

#[tokio::test]
async fn a_server_that_is_out_of_memory_is_still_read() {
    let (redis, db) = (Redis::new().await, outbox(600).await);
    let shop = producer(&db, &url(&redis.url()));
    let bank = consumer(&(url(&redis.url()) + FROM_ORDERS));
    bank.drain().await;
    shop.drain().await;
    redis.run::<()>("CONFIG SET maxmemory 1").await;
    bank.run(&["doctor"]).await.ok();
    bank.drain().await;
    judge(&db.committed().await, &bank.events(OUT)).assert_clean();
    assert_finds(&shop, &["doctor"], &["maxmemory"]).await;
    // Redis makes no new group then.
    let late = consumer(&(url(&redis.url()) + "topics = ['user.events']"));
    assert_finds(&late, &["doctor"], &["maxmemory"]).await;
}
