//! Users who cannot see everything, and objects that belong to another user.

use super::{is_refused, is_repaired, is_reported, is_whole, started};
use crate::{
    db::{Db, Session},
    support::{Project, pipeline, url},
};

#[tokio::test]
async fn a_mysql_user_who_cannot_read_triggers_still_finds_them_broken() {
    let mut db = Db::mysql().await;
    db.exec(
        "CREATE USER relay@'127.0.0.1' IDENTIFIED BY 'pw'; CREATE USER admin@'127.0.0.1' IDENTIFIED BY 'pw'; \
         GRANT SELECT, INSERT, UPDATE, DELETE ON app.* TO relay@'127.0.0.1'; \
         GRANT ALL ON *.* TO admin@'127.0.0.1'",
    )
    .await;
    let project = Project::to_file(&url(&db.my().url_as("relay", "pw")));
    project
        .run(&["init", &db.my().url_as("admin", "pw")])
        .await
        .ok();
    let said = project.run(&["doctor"]).await.ok().stdout;
    assert!(said.contains("hidden from this user"), "{said}");
    assert!(db.committed().await.is_empty());

    db.exec("DROP USER admin@'127.0.0.1'").await;
    is_reported(&project, "a user who is gone").await;
    is_repaired(&db, &project, "a user who is gone").await;
    for (damage, words) in [
        ("DROP TRIGGER commitpost_outbox_advance", "is missing"),
        ("TRUNCATE commitpost_tickets", "is behind"),
    ] {
        db.exec(damage).await;
        is_refused(&project, words).await;
        is_repaired(&db, &project, words).await;
    }
    is_whole(&db, &project).await;

    // Tables that it has no right to are not missing.
    let tables = "migrations identity outbox tickets relays leases state outbox_readers parked";
    let grant = |table| {
        format!(
            "GRANT SELECT, INSERT, UPDATE, DELETE ON app.commitpost_{table} TO few@'127.0.0.1';"
        )
    };
    let grants: String = tables.split(' ').map(grant).collect();
    db.exec(&format!(
        "CREATE USER few@'127.0.0.1' IDENTIFIED BY 'pw'; {grants}"
    ))
    .await;
    let few = Project::to_file(&url(&db.my().url_as("few", "pw")));
    few.drain().await;
    few.run(&["status", "--check"]).await.ok();
    let said = few.run(&["doctor"]).await.ok().stdout;
    assert!(said.contains("commitpost_aggregates is hidden"), "{said}");
}

#[tokio::test]
async fn the_documented_postgres_rights_are_enough_to_work_and_to_see_damage() {
    let mut db = Db::postgres().await;
    for role in ["owner", "app", "relay", "consumer"] {
        db.exec(&format!("CREATE ROLE {role} LOGIN PASSWORD 'pw'"))
            .await;
    }
    db.exec("GRANT CREATE ON DATABASE postgres TO owner").await;
    let [owner, app, relay, consumer] =
        ["owner", "app", "relay", "consumer"].map(|role| db.pg().url_as(role, "pw"));
    Project::empty().run(&["init", &owner]).await.ok();
    let page = include_str!("../../../../../docs/database.md");
    let grants = page
        .split("```sql\n")
        .find(|block| block.starts_with("GRANT"));
    db.exec(grants.unwrap().split("```").next().unwrap()).await;
    db.exec("CREATE TABLE effects (version bigint); GRANT INSERT ON effects TO consumer")
        .await;

    let handler = "handler = 'INSERT INTO effects VALUES (:aggregateversion)'";
    let sink = format!("{}inbox = 'ordered'\n{handler}", url(&consumer));
    let project = Project::new(&pipeline("orders", "", &url(&relay), &[&sink]));
    let app = Session::open(&app).await.unwrap();
    app.exec(&db.insert("a", "1").repeat(2)).await;
    project.drain().await;
    assert_eq!(db.number("SELECT count(*) FROM effects").await, 2);
    project.run(&["doctor"]).await.ok();

    db.exec("ALTER SEQUENCE commitpost.outbox_id_seq RESTART")
        .await;
    is_refused(&project, "outbox_id_seq is behind").await;
    let refusal = project.run(&["init", &relay]).await;
    refusal.fails_with(&["cannot repair", "as the owner"]);
    // What a superuser makes again must be open to the triggers.
    db.exec("DROP TABLE commitpost.aggregates").await;
    db.init().await;
    app.exec(&db.insert("a", "1")).await;
    project.drain().await;
    assert_eq!(db.number("SELECT max(version) FROM effects").await, 3);
    let said = project.run(&["doctor"]).await.ok().stdout;
    assert!(said.contains("aggregates cannot be checked"), "{said}");
}

#[tokio::test]
async fn damage_to_a_sinks_inbox_fails_status_and_stops_the_pipeline() {
    let (source, sink) = (Db::sqlite().await, Db::sqlite().await);
    started(&source).await;
    sink.init().await;
    sink.exec("CREATE TABLE effects (id text); DROP TABLE commitpost_inbox_horizons")
        .await;
    let lines = url(&sink.url()) + "inbox = 'dedupe'\nhandler = 'INSERT INTO effects VALUES (:id)'";
    let project = Project::new(&pipeline("orders", "", &source.source(), &[&lines]));
    is_refused(&project, "inbox_horizons is missing").await;
    sink.init().await;
    project.drain().await;
}
