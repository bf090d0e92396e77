//! The copy that `mirror = true` keeps, and the floors beneath it.

use std::{
    collections::{HashMap, HashSet},
    fs,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use commitpost_testkit::eventually;
use fastrand::Rng;

use super::{FILE, Rig, flat, mirror_to, story, version};
use crate::{
    db::{Session, quote},
    support::{Project, pipeline, url},
};

const ITEMS: &str = "CREATE TABLE t (id int PRIMARY KEY, n bigint, note text)";
const LINES: &str = "CREATE TABLE u (a text, b int, n bigint, PRIMARY KEY (a, b))";

fn random_write(rng: &mut Rng) -> String {
    let (id, other, n) = (rng.u32(..9000), rng.u32(..9000), rng.i64(..));
    match rng.u32(..200) {
        0 => "TRUNCATE u".to_owned(),
        1..40 => {
            format!("INSERT INTO t (id, n, note) VALUES ({id}, {n}, 'new') ON CONFLICT DO NOTHING")
        }
        40..90 => format!("UPDATE t SET n = {n} WHERE id BETWEEN {id} AND {id} + 5"),
        90..110 => format!(
            "UPDATE t SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT FROM t WHERE id = {other})"
        ),
        110..140 => format!("DELETE FROM t WHERE id = {id}"),
        140..150 => format!("BEGIN; DELETE FROM t WHERE id < {id} AND id > {id} - 50; ROLLBACK"),
        150..190 => format!(
            "INSERT INTO u VALUES ('k{}', {}, {n}) ON CONFLICT (a, b) DO UPDATE SET n = {n}",
            id % 9,
            other % 9
        ),
        190.. => format!("DELETE FROM u WHERE b = {}", id % 9),
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn mirrors_equal_their_source_after_random_writes_kills_and_schema_changes() {
    let seed = std::env::var("COMMITPOST_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    let tables = format!("{ITEMS}; {LINES}");
    let rig = Rig::new(&format!(
        "{tables}; INSERT INTO t SELECT n, n, 'old' FROM generate_series(1, 9000) n"
    ))
    .await;
    let lite = format!("sqlite://{}", rig.project.path("copy.db").display());
    rig.project.run(&["init", &lite]).await.ok();
    let copies = [rig.copy().await, Session::open(&lite).await.unwrap()];
    for copy in &copies {
        copy.exec(&tables).await;
    }
    rig.configure(
        "capture = ['t', 'u']",
        &[FILE, &rig.mirror(), &mirror_to(&lite)],
    );

    // Each step allows the writer some more writes, which bounds the load.
    let (allowed, done, mut own) = (AtomicUsize::new(0), AtomicBool::new(false), rng.fork());
    let write = async {
        let session = rig.db.session().await;
        while !done.load(Relaxed) {
            if allowed
                .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
                .is_ok()
            {
                session.exec(&random_write(&mut own)).await;
            }
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    };
    let disturb = async {
        let delivered = || fs::metadata(rig.project.path("out.jsonl")).map_or(0, |file| file.len());
        let mut steps = [
            "kill", "add", "snapshot", "kill", "rebuild", "widen", "lose", "drop",
        ];
        rng.shuffle(&mut steps);
        let mut relay = rig.project.relay();
        for step in ["kill"].into_iter().chain(steps) {
            let goal = delivered() + rng.u64(20_000..100_000);
            let flowing = async || {
                allowed.store(200, Relaxed);
                delivered() > goal
            };
            relay.until("events flow", flowing).await;
            match step {
                "add" => {
                    for session in copies.iter().chain([&rig.db.session().await]) {
                        session.exec("ALTER TABLE t ADD extra text").await;
                    }
                    rig.db
                        .exec("UPDATE t SET extra = 'e' || id WHERE id = 77")
                        .await;
                }
                "widen" => {
                    rig.db
                        .exec("ALTER TABLE t ALTER note TYPE varchar(50)")
                        .await
                }
                "drop" => {
                    rig.db
                        .exec("ALTER TABLE u ADD gone int; ALTER TABLE u DROP gone")
                        .await
                }
                "snapshot" => drop(rig.project.run(&["snapshot", "t"]).await.ok()),
                "rebuild" => drop(rig.project.run(&["rebuild"]).await.ok()),
                _ => {
                    relay.kill();
                    if step == "lose" {
                        rig.lose_slot().await;
                        rig.db.exec("DELETE FROM t WHERE id = 4242").await;
                        rig.project.run(&["rebuild"]).await.ok();
                    }
                    relay = rig.project.relay();
                }
            }
        }
        done.store(true, Relaxed);
        relay.kill();
    };
    tokio::join!(write, disturb);
    rig.project.drain().await;

    for select in [
        "SELECT * FROM t ORDER BY id",
        "SELECT * FROM u ORDER BY a, b",
    ] {
        let source = HashSet::<String>::from_iter(flat(rig.db.rows(select).await));
        for copy in &copies {
            let copy = HashSet::from_iter(flat(copy.rows(select).await));
            let differing = Vec::from_iter(source.symmetric_difference(&copy).take(10));
            assert!(differing.is_empty(), "seed {seed}: {differing:?}");
        }
    }
    let (mut seen, mut last) = (HashSet::new(), HashMap::new());
    for event in rig
        .project
        .events("out.jsonl")
        .iter()
        .filter(|e| e["subject"].is_string())
    {
        if seen.insert(event["id"].to_string()) {
            let key = format!("{} {}", event["aggregatetype"], event["subject"]);
            assert!(
                last.insert(key, version(event)) < Some(version(event)),
                "seed {seed}: {event}"
            );
        }
    }
}

#[tokio::test]
async fn a_column_that_the_copy_lacks_pauses_the_pipeline_with_the_alter_to_run() {
    let rig = Rig::new(&format!("{ITEMS}; INSERT INTO t VALUES (1, 1, 'before')")).await;
    let copy = rig.copy().await;
    copy.exec(ITEMS).await;
    rig.configure("capture = ['t']", &[&rig.mirror()]);
    rig.project.drain().await;
    let mut relay = rig.project.relay();
    rig.db.exec(r#"ALTER TABLE t ADD "Cost" numeric(8, 2) DEFAULT 1.5; INSERT INTO t VALUES (2, 2, 'after', 9)"#).await;
    let alter = r#"ALTER TABLE public.t ADD COLUMN "Cost" numeric(8,2) DEFAULT 1.5;"#;
    relay.until_logged(alter).await;
    let status = async || rig.project.run(&["status"]).await.stdout.contains(alter);
    eventually("status gives the statement", status).await;
    copy.exec(alter).await;
    relay
        .until("it goes on", async || copy.rows("TABLE t").await.len() == 2)
        .await;
    rig.assert_mirrored("t").await;
    assert_eq!(
        rig.db
            .number("SELECT count(*) FROM commitpost.parked")
            .await,
        0
    );
}

#[tokio::test]
async fn a_floor_holds_in_whatever_order_events_arrive() {
    let rig = Rig::to_file(LINES.replace(" u ", " t ").as_str()).await;
    rig.drain().await;
    let changes = "INSERT INTO t VALUES ('a', 1, 1), ('a', 2, 1); TRUNCATE t; \
        INSERT INTO t VALUES ('a', 2, 2), ('a', 3, 2); DELETE FROM t WHERE b = 3";
    rig.db.exec(changes).await;
    let events = rig.drain().await;
    assert_eq!(story(&events)[2], "truncate");
    let copy = rig.copy().await;

    for (round, order) in [[5, 4, 3, 2, 1, 0], [0, 3, 4, 2, 1, 5], [2, 0, 1, 5, 3, 4]]
        .iter()
        .enumerate()
    {
        let project = Project::empty();
        let lite = format!("sqlite://{}", project.path("copy.db").display());
        project.run(&["init", &lite]).await.ok();
        let session = Session::open(&lite).await.unwrap();
        session.exec(&LINES.replace(" u ", " t ")).await;
        let lines = order
            .iter()
            .chain(order)
            .map(|&at| format!("{}\n", events[at]));
        fs::write(project.path("in"), String::from_iter(lines)).unwrap();
        project.configure(&pipeline(
            "far",
            "",
            &url("file://in"),
            &[&mirror_to(&lite)],
        ));
        project.drain().await;
        assert_eq!(
            flat(session.rows("SELECT * FROM t").await),
            ["a 2 2"],
            "{order:?}"
        );

        let mut applied = Vec::new();
        for &at in order.iter().chain(order) {
            let event = quote(&events[at].to_string());
            let accept =
                format!("SELECT * FROM commitpost.inbox_accept('c{round}', 'latest', {event})");
            applied.extend(copy.rows(&accept).await.iter().map(|_| at));
        }
        assert_eq!(
            applied,
            [&[5, 3, 2][..], &[0, 3, 4, 2, 5], &[2, 5, 3]][round]
        );
    }
}

#[tokio::test]
async fn a_mirror_that_cannot_work_says_why() {
    let rig = Rig::new(&format!("{ITEMS}; INSERT INTO t VALUES (1)")).await;
    rig.configure(
        "capture = ['t']",
        &[&rig.mirror().replace("latest", "dedupe")],
    );
    rig.project
        .run(&["run"])
        .await
        .fails_with(&["`mirror` needs inbox = \"latest\""]);
    rig.configure("capture = ['t']", &[&mirror_to(&rig.db.url())]);
    rig.project
        .relay()
        .until_logged("is the captured table itself")
        .await;
}
