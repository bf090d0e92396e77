//! Cancels that race the due time, beside three relays that are killed again and again.
//!
//! `COMMITPOST_TEST_SEED` chooses the times and the victims.

use std::{cell::Cell, time::Duration};

use commitpost_testkit::{Process, eventually, oracle::judge};
use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::{after, cancel, entered, schedule, until_entered};
use crate::{
    db::Db,
    support::{OUT, Project},
};

const WRITERS: usize = 3;
const ROWS: usize = 24;

/// The race goes on until this many relays are killed, and each side has won this many rows.
const KILLS: usize = 4;
const WINS: usize = 50;

#[derive(Default)]
struct Score {
    kills: Cell<usize>,
    cancelled: Cell<usize>,
    too_late: Cell<usize>,
}

impl Score {
    fn is_enough(&self) -> bool {
        self.kills.get() >= KILLS && self.cancelled.get().min(self.too_late.get()) >= WINS
    }
}

on!(mysql, mysql_log, postgres, postgres_log, sqlite: each_row_is_cancelled_or_takes_effect_once);
async fn each_row_is_cancelled_or_takes_effect_once(db: Db) {
    let seed = std::env::var("COMMITPOST_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, score) = (Rng::with_seed(seed), Score::default());
    db.init().await;
    let project = Project::to_file(&db.source());
    let mut relays = [(); 3].map(|()| project.relay());
    db.exec(&schedule(&db, &after(&db, 0), "first", "first"))
        .await;
    until_entered(&db, "first").await;

    let writers = Vec::from_iter((0..WRITERS).map(|number| write(&db, number, rng.fork(), &score)));
    let kill = async {
        while !score.is_enough() {
            sleep(Duration::from_millis(rng.u64(300..900))).await;
            assert!(
                relays.iter_mut().all(Process::is_running),
                "a relay gave up"
            );
            let victim = &mut relays[rng.usize(..3)];
            victim.kill();
            *victim = project.relay();
            score.kills.update(|kills| kills + 1);
        }
    };
    let (kept, ()) = tokio::join!(join_all(writers), kill);

    let left = format!("SELECT count(*) FROM {}", db.table("scheduled"));
    eventually("every row has moved", async || db.number(&left).await == 0).await;
    let entered = entered(&db).await;
    for (number, kept) in kept.iter().enumerate() {
        for key in 0..2 {
            let prefix = format!("{number}-{key}-");
            let of_key = |name: &&String| name.starts_with(&prefix);
            let [found, expected] =
                [&entered, kept].map(|it| Vec::from_iter(it.iter().filter(of_key)));
            assert_eq!(found, expected, "seed {seed}");
        }
    }
    let committed = db.committed().await;
    let delivered = project.until_events(OUT, committed.len()).await;
    judge(&committed, &delivered).assert_clean();
}

/// Gives the rows that it did not cancel, in order. No statement may fail, as one in a deadlock would.
async fn write(db: &Db, number: usize, mut rng: Rng, score: &Score) -> Vec<String> {
    let (session, mut kept) = (db.session().await, Vec::new());
    if db.is_mysql() {
        // Otherwise the writers' gap locks deadlock them with each other.
        let isolation = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";
        session.exec(isolation).await;
    }
    let sqlite = db.url().starts_with("sqlite");
    let begin = if sqlite { "BEGIN IMMEDIATE;" } else { "BEGIN;" };
    for round in 0..200 {
        if score.is_enough() {
            return kept;
        }
        let key = |row: usize| format!("{number}-{}", row % 2);
        let name = |row: usize| format!("{}-{round}-{row}", key(row));
        let due = after(db, 0.05);
        let rows =
            String::from_iter((0..ROWS).map(|row| schedule(db, &due, &name(row), &key(row))));
        session.exec(&format!("{begin} {rows} COMMIT")).await;
        for row in 0..ROWS {
            let delete = match db.is_mysql() {
                true => cancel(db, &name(row)) + "SELECT 1 FROM DUAL WHERE row_count() = 1;",
                false => cancel(db, &name(row)).replace(';', " RETURNING 1;"),
            };
            // The relay needs both locks, and a writer may take them in either order.
            let mut writes = [delete, db.insert(&key(row), "0")];
            rng.shuffle(&mut writes);
            let deleted = session.rows(&format!("{begin} {}", writes.concat())).await;
            sleep(Duration::from_millis(rng.u64(..3))).await;
            let commits = rng.u8(..4) > 0;
            session
                .exec(if commits { "COMMIT" } else { "ROLLBACK" })
                .await;
            if deleted.is_empty() {
                score.too_late.update(|count| count + 1);
            }
            match commits && !deleted.is_empty() {
                true => score.cancelled.update(|count| count + 1),
                false => kept.push(name(row)),
            }
            sleep(Duration::from_millis(rng.u64(..15))).await;
        }
    }
    panic!("the writer ran out of rounds");
}
