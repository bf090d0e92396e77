//! The stream itself: big transactions, slow sinks, dead connections and stuck standbys.

use commitpost_testkit::{HttpReceiver, Process, Proxy, Reply, oracle::judge};

use super::{DEBEZIUM_TABLE, duplicates, row, server, streaming, tailing, until};
use crate::{
    db::Db,
    support::{OUT, Project, each, pipeline, until_accepted, url},
};

/// One statement that inserts `count` events with `size` bytes of padding, over ten keys.
fn bulk(count: usize, size: usize) -> String {
    format!(
        "INSERT INTO commitpost.outbox (aggregate_type, aggregate_id, event_type, payload) \
         SELECT 'order', (n % 10)::text, 'Big', to_json(repeat('x', {size})) \
         FROM generate_series(1, {count}) n;"
    )
}

/// A relay whose webhook is down, with more in the log than it and the sockets can hold.
async fn backed_up(db: &Db) -> (HttpReceiver, Project, Process) {
    let receiver = HttpReceiver::new(|_| Reply::status(503)).await;
    let (sink, settings) = (url(&receiver.url()), "backoff_max = '200ms'");
    let project = Project::new(&pipeline("orders", settings, &db.source(), &[&sink]));
    project.drain().await;
    let relay = streaming(&project).await;
    db.exec(&bulk(40, 1_000_000)).await;
    let blocked = "SELECT count(*) = 1 FROM pg_stat_activity \
                   WHERE wait_event IN ('WalSenderWriteData', 'WalSenderWrite')";
    until(db, blocked).await;
    (receiver, project, relay)
}

#[tokio::test]
async fn a_spilled_transaction_arrives_after_its_commit_without_what_it_rolled_back() {
    let db = server(&["logical_decoding_work_mem = 64kB"]).await;
    let project = tailing(&db, "").await;
    let (writer, many) = (db.session().await, bulk(2000, 10));
    let work = format!(
        "BEGIN; {many} SAVEPOINT s; {many} ROLLBACK TO s; {}",
        bulk(1, 10)
    );
    writer.exec(&work).await;
    project.drain().await;
    assert_eq!(project.events(OUT).len(), 0);

    writer.exec("COMMIT").await;
    project.drain().await;
    assert_eq!(project.events(OUT).len(), 2001);
    assert_eq!(duplicates(&db, &project).await, 0);
}

#[tokio::test]
async fn events_come_in_commit_order_and_cost_the_outbox_no_write() {
    let db = server(&[]).await;
    let project = tailing(&db, "").await;
    let slow = db.session().await;
    slow.exec(&format!("BEGIN; {}", db.insert("slow", "{}")))
        .await;
    db.emit("quick", "{}").await;
    slow.exec("COMMIT").await;
    let versions = "SELECT xmin, xmax, ctid FROM commitpost.outbox";
    let before = db.rows(versions).await;
    project.drain().await;
    assert_eq!(each(&project.events(OUT), "subject"), ["quick", "slow"]);
    assert_eq!(db.rows(versions).await, before);
}

#[tokio::test]
async fn a_transaction_cut_off_half_way_is_read_again() {
    let mut db = server(&[]).await;
    let proxy = Proxy::new(db.pg().port()).await;
    let address = format!("postgres://postgres@127.0.0.1:{}/postgres", proxy.port());
    let project = Project::to_file(&(url(&address) + "mode = 'log'"));
    project.drain().await;
    let mut relay = streaming(&project).await;
    proxy.cut_after(1_500_000);
    db.exec(&bulk(3000, 1000)).await;
    project.until_events(OUT, 3000).await;
    relay.until_logged("trying again").await;
    duplicates(&db, &project).await;
}

#[tokio::test]
async fn the_connection_outlasts_the_servers_timeout_while_a_sink_is_down() {
    let db = server(&["wal_sender_timeout = 3s"]).await;
    let (receiver, _project, _relay) = backed_up(&db).await;
    let sender = db.number("SELECT pid FROM pg_stat_replication").await;
    let now = db.rows("SELECT now()").await.concat().concat();
    until(&db, &format!("SELECT now() - '{now}' > '7s'")).await;
    receiver.script(|_| Reply::ok());
    until_accepted(&receiver, 40).await;
    assert_eq!(
        db.number("SELECT pid FROM pg_stat_replication").await,
        sender
    );
    judge(&db.committed().await, &receiver.accepted()).assert_clean();
}

#[tokio::test]
async fn a_stream_that_falls_silent_is_replaced() {
    let db = server(&[]).await;
    let project = tailing(&db, "").await;
    let mut relay = streaming(&project).await;
    // Only the stream stops: the relay's other connections would otherwise notice first.
    let sender = db.number("SELECT pid FROM pg_stat_replication").await;
    let signal = async |name| {
        let mut kill = commitpost_testkit::command("sh");
        Process::run(kill.args(["-c", &format!("kill -{name} {sender}")]))
            .await
            .ok();
    };
    signal("STOP").await;
    db.emit("a", "{}").await;
    relay.until_logged("no answer within").await;
    signal("CONT").await;
    project.until_events(OUT, 1).await;
}

#[tokio::test]
async fn a_standby_ends_the_stuck_walsender_of_a_frozen_relay() {
    let db = server(&[]).await;
    let (receiver, project, frozen) = backed_up(&db).await;
    let mut standby = project.relay();
    standby.until_logged("standing by").await;
    frozen.freeze();
    receiver.script(|_| Reply::ok());
    until_accepted(&receiver, 40).await;
    assert!(!db_log(db).contains("due to replication timeout"));
}

fn db_log(mut db: Db) -> String {
    db.pg().process().stderr()
}

#[tokio::test]
async fn a_relay_does_not_hold_up_a_shutdown_of_the_server() {
    let mut db = server(&[]).await;
    let source = db.source() + "heartbeat = '1h'";
    // With its state elsewhere, nothing else tells the relay that the server is going.
    let state = "state = 'sqlite://state.db'";
    let project = Project::new(&pipeline("p", state, &source, &[&url("stdout:")]));
    let _relay = streaming(&project).await;
    db.exec("CREATE TABLE unrelated ()").await;
    db.pg().stop().await;
}

#[tokio::test]
async fn a_row_that_is_not_visible_yet_is_delivered_and_deleted_once_it_is() {
    let db = server(&[
        "synchronous_standby_names = absent",
        "synchronous_commit = local",
    ])
    .await;
    db.exec(DEBEZIUM_TABLE).await;
    let project = tailing(&db, "table = 'outboxevent'\nafter_ack = 'delete'").await;
    let _relay = project.relay();
    let writer = db.session().await;
    let waiting = format!("SET synchronous_commit = on; {}", row(1));
    let watch = async {
        project.until_events(OUT, 1).await;
        assert_eq!(db.number("SELECT count(*) FROM outboxevent").await, 0);
        let looking = "SELECT count(*) > 0 FROM pg_stat_activity \
                       WHERE query LIKE '%pg_catalog.pg_locks%' AND pid <> pg_backend_pid()";
        until(&db, looking).await;
        db.exec("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
            .await;
    };
    tokio::join!(writer.exec(&waiting), watch);
    until(&db, "SELECT count(*) = 0 FROM outboxevent").await;
}

#[tokio::test]
async fn a_drain_beside_a_running_relay_ends_when_that_one_has_delivered() {
    let db = server(&[]).await;
    let project = tailing(&db, "heartbeat = '1h'").await;
    let _relay = streaming(&project).await;
    db.emit_many(500, 7).await;
    let log = project.drain().await.stderr;
    assert!(log.contains("standing by"), "{log}");
    assert_eq!(duplicates(&db, &project).await, 0);
}
