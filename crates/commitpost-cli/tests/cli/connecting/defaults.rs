//! Limits and defaults that a database or role sets for the application.

use std::time::Duration;

use commitpost_testkit::{HttpReceiver, Mysql, PgBouncer, Postgres, Process, Reply};

use crate::{
    db::{Db, Server, Session},
    support::{OUT, Project, each, pipeline, url},
};

const SETTINGS: &str = "SELECT current_setting('statement_timeout'), current_setting('DateStyle'), \
    current_setting('default_transaction_isolation'), current_setting('search_path')";

#[tokio::test]
async fn postgres_defaults_are_replaced_without_leaking_through_a_pooler() {
    let mut db = Db::postgres().await;
    db.init().await;
    // A mark takes longer than the limit, and fails under any other isolation than ours.
    db.exec(
        "CREATE TABLE mail (id int, aggregate interval, payload text, published bool);
         CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           ASSERT current_setting('transaction_isolation') = 'read committed';
           PERFORM pg_sleep(0.6); RETURN NEW; END $$;
         CREATE TRIGGER slow BEFORE UPDATE ON mail FOR EACH ROW EXECUTE FUNCTION slow()",
    )
    .await;
    let admin = db.session().await;
    for setting in [
        "statement_timeout = 500",
        "default_transaction_isolation = serializable",
        "DateStyle = German",
        "IntervalStyle = iso_8601",
        "search_path = ''",
    ] {
        admin
            .exec(&format!("ALTER DATABASE postgres SET {setting}"))
            .await;
    }
    let pool = PgBouncer::new(db.pg(), 1).await;
    let application = Session::open(&pool.url()).await.unwrap();
    let before = application.rows(SETTINGS).await;
    for (id, address) in [db.url(), pool.url()].iter().enumerate() {
        admin
            .exec(&format!(
                "INSERT INTO mail VALUES ({id}, '1 day', '1', false)"
            ))
            .await;
        let source = match id {
            0 => url(address) + "table = 'public.mail'",
            _ => url(&format!("{address}?schema=public")) + "table = 'mail'",
        };
        let project = Project::to_file(&source);
        project.drain().await;
        assert_eq!(each(&project.events(OUT), "subject"), ["1 day"]);
        project.run(&["status", "--check"]).await.ok();
    }
    assert_eq!(application.rows(SETTINGS).await, before);
}

#[tokio::test]
async fn a_serializable_default_does_not_reach_a_mark() {
    let db = Db::postgres().await;
    db.init().await;
    db.emit("a", "1").await;
    db.exec("ALTER DATABASE postgres SET default_transaction_isolation = serializable")
        .await;
    let other = db.session().await;
    other
        .exec("BEGIN; UPDATE commitpost.outbox SET delivered_at = NULL")
        .await;
    let project = Project::to_file(&db.source());
    let mut relay = Process::spawn(&mut project.command(&["run", "--drain"]));
    let waits = "SELECT count(*) FROM pg_locks WHERE NOT granted";
    relay
        .until("the mark waits", async || db.number(waits).await > 0)
        .await;
    other.exec("COMMIT").await;
    relay.wait().await.ok();
    assert_eq!(project.events(OUT).len(), 1);
}

#[tokio::test]
async fn a_handler_keeps_the_databases_forms_and_policies() {
    let (source, mut sink) = (Db::sqlite().await, Db::postgres().await);
    source.init().await;
    sink.init().await;
    source.emit("a", "1").await;
    sink.exec(
        "CREATE TABLE seen (day text, visible int); CREATE TABLE secrets AS SELECT 1 AS n;
         ALTER TABLE secrets ENABLE ROW LEVEL SECURITY;
         CREATE ROLE app LOGIN PASSWORD 'pw'; ALTER ROLE app SET DateStyle = German;
         GRANT USAGE ON SCHEMA commitpost TO app; GRANT ALL ON ALL TABLES IN SCHEMA commitpost, public TO app",
    )
    .await;
    let handler = "INSERT INTO seen SELECT date '2024-01-02'::text, count(*) FROM secrets";
    let lines = format!(
        "{}inbox = 'dedupe'\nhandler = {handler:?}",
        url(&sink.pg().url_as("app", "pw"))
    );
    Project::new(&pipeline("orders", "", &source.source(), &[&lines]))
        .drain()
        .await;
    assert_eq!(sink.rows("SELECT * FROM seen").await, [["02.01.2024", "0"]]);
}

#[tokio::test]
async fn an_idle_session_is_not_ended() {
    let db = Db::postgres().await;
    db.init().await;
    let admin = db.session().await;
    admin
        .exec("ALTER DATABASE postgres SET idle_session_timeout = 200")
        .await;
    let project = Project::to_file(&(db.source() + "poll_interval = '5s'"));
    let mut relay = project.relay();
    let rested = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'commitpost' \
                  AND state = 'idle' AND state_change < now() - interval '500 ms'";
    relay
        .until("a session has rested", async || {
            !admin.rows(rested).await.is_empty()
        })
        .await;
}

/// The sink is slow enough for the transaction, and for the first load, to outlast the limit.
#[tokio::test]
#[ignore = "slow: scripts/check-more runs it"]
async fn transaction_timeout_does_not_end_the_stream_or_a_first_load() {
    let mut db = Db::polled(Server::Postgres(Postgres::version("18", &[]).await));
    db.mode = "log";
    db.init().await;
    let admin = db.session().await;
    admin
        .exec("CREATE TABLE mail (id serial PRIMARY KEY, aggregate text, payload text)")
        .await;
    admin
        .exec("ALTER DATABASE postgres SET transaction_timeout = '1s'")
        .await;
    let receiver = HttpReceiver::new(|_| Reply::ok().after(Duration::from_millis(20))).await;
    let source = db.source() + "table = 'mail'";
    let project = Project::new(&pipeline("orders", "", &source, &[&url(&receiver.url())]));
    for round in 1..=2 {
        admin
            .exec("INSERT INTO mail (aggregate, payload) SELECT n, repeat('x', 20000) FROM generate_series(1, 2000) n")
            .await;
        let said = project.drain().await.stderr;
        assert!(!said.contains("timeout"), "{said}");
        assert_eq!(receiver.accepted().len(), round * 2000);
    }
}

#[tokio::test]
async fn mysql_limits_and_defaults_are_replaced() {
    let db = Db::mysql().await;
    db.init().await;
    // A scan takes longer than the limit.
    db.exec(
        "CREATE TABLE rows_of_mail (id int PRIMARY KEY, aggregate text, payload text, published bool);
         INSERT INTO rows_of_mail VALUES (1, 'k', '1', 0), (2, 'k', '2', 0);
         CREATE VIEW mail AS SELECT * FROM rows_of_mail WHERE published OR sleep(0.2) = 0",
    )
    .await;
    let limit = match Mysql::is_mariadb() {
        true => "max_statement_time = 0.15",
        false => "max_execution_time = 150",
    };
    let admin = db.session().await;
    for setting in [
        limit,
        "max_join_size = 1",
        "sql_select_limit = 1",
        "sql_safe_updates = 1",
        "autocommit = 0",
        "sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES'",
    ] {
        admin.exec(&format!("SET GLOBAL {setting}")).await;
    }
    let project = Project::to_file(&(db.source() + "table = 'mail'"));
    project.drain().await;
    assert_eq!(each(&project.events(OUT), "data"), ["1", "2"]);
    let marked = "SELECT count(*) FROM rows_of_mail WHERE published";
    assert_eq!(admin.rows(marked).await, [["2"]]);
}
