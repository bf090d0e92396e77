//! What every database source must do.

use std::collections::BTreeSet;

use commitpost_core::{Record, Room};
use commitpost_testkit::eventually;

use super::rig::{Mode, ROOM, Rig, numbers, settle, take};

pub async fn earlier_rows_come_before_later_ones(rig: Rig) {
    // More than one read gives, and than PostgreSQL's page.
    rig.write(0..1100).await;
    let pipeline = rig.pipeline();
    let records = pipeline
        .term(false, async |reader| {
            let mut records = take(reader, 1, ROOM).await;
            rig.write(1100..1110).await;
            settle(reader, &records).await;
            // A row that is written during a first load may also come from the log.
            while BTreeSet::from_iter(numbers(&records)).len() < 1110 {
                let more = take(reader, 1, ROOM).await;
                settle(reader, &more).await;
                records.extend(more);
            }
            records
        })
        .await;
    let mut got = numbers(&records);
    // Each captured row is a key of its own.
    if rig.mode == Mode::Capture {
        got.sort_unstable();
        got.dedup();
    }
    assert_eq!(got[..1110], Vec::from_iter(0..1110));
}

pub async fn a_reader_follows_new_events_within_its_room(rig: Rig) {
    let pipeline = rig.pipeline();
    assert_eq!(pipeline.drain().await, [0; 0]);
    pipeline
        .term(false, async |reader| {
            for start in [0, 20] {
                rig.write(start..start + 20).await;
                let records = take(reader, 20, Room { events: 3, ..ROOM }).await;
                assert_eq!(numbers(&records), Vec::from_iter(start..start + 20));
                settle(reader, &records).await;
            }
        })
        .await;
}

pub async fn unsettled_events_come_again_in_order(rig: Rig) {
    let pipeline = rig.pipeline();
    pipeline.drain().await;
    for start in [0, 3, 6] {
        rig.write(start..start + 3).await;
    }
    let first = pipeline
        .term(false, async |reader| {
            let records = take(reader, 9, ROOM).await;
            // The term ends in the middle of a transaction.
            settle(reader, &records[..4]).await;
            records
        })
        .await;
    let events =
        |records: &[Record]| Vec::from_iter(records.iter().map(|record| record.event.clone()));
    let (first, again) = (events(&first), events(&pipeline.drain_records().await));
    assert!(
        again.len() >= 5 && first.ends_with(&again),
        "{first:#?} and then {again:#?}"
    );
}

pub async fn a_drain_leaves_nothing_to_read_again(rig: Rig) {
    let pipeline = rig.pipeline();
    for start in [0, 5] {
        rig.write(start..start + 5).await;
        assert_eq!(pipeline.drain().await, Vec::from_iter(start..start + 5));
    }
    assert_eq!(rig.pipeline().drain().await, [0; 0]);
}

pub async fn a_drain_elsewhere_waits_for_the_reader(rig: Rig) {
    let (pipeline, standby) = (rig.pipeline(), rig.pipeline().source);
    pipeline.drain().await;
    rig.write(0..5).await;
    pipeline
        .term(false, async |reader| {
            let records = take(reader, 5, ROOM).await;
            assert!(!standby.drained_elsewhere().await.unwrap());
            settle(reader, &records).await;
            let is_drained = async || standby.drained_elsewhere().await.unwrap();
            tokio::select! {
                () = eventually("the standby sees it", is_drained) => {}
                more = take(reader, 1, ROOM) => panic!("{more:?}"),
            }
        })
        .await;
}

pub async fn doctor_and_status_pass_and_drop_leaves_nothing(rig: Rig) {
    let pipeline = rig.pipeline();
    assert_eq!(pipeline.failures().await, [""; 0]);
    assert_eq!([rig.readers().await, rig.slots().await].concat(), [""; 0]);
    rig.write(0..3).await;
    let report = pipeline.source.report().await.unwrap();
    assert_eq!(
        report.facts["mode"],
        if rig.mode == Mode::Poll {
            "poll"
        } else {
            "log"
        }
    );
    assert!(
        rig.mode == Mode::Capture || report.facts["backlog"] == 3,
        "{report:?}"
    );

    pipeline.drain().await;
    assert_eq!(pipeline.failures().await, [""; 0]);
    assert_eq!(pipeline.source.report().await.unwrap().problems, [""; 0]);
    let made = [rig.readers().await, rig.slots().await].concat();
    assert!(pipeline.source.remove().await.unwrap().len() >= made.len());
    assert_eq!([rig.readers().await, rig.slots().await].concat(), [""; 0]);
}

pub async fn a_late_commit_is_not_skipped(rig: Rig) {
    let (pipeline, slow) = (rig.pipeline(), rig.another_session().await);
    pipeline.drain().await;
    pipeline
        .term(false, async |reader| {
            slow.exec(&format!("BEGIN; {}", rig.insert("slow", 1..2)))
                .await;
            rig.write(2..3).await;
            let quick = take(reader, 1, ROOM).await;
            assert_eq!(numbers(&quick), [2]);
            settle(reader, &quick).await;
            slow.exec("COMMIT").await;
            assert_eq!(numbers(&take(reader, 1, ROOM).await), [1]);
        })
        .await;
}

pub async fn an_old_open_transaction_holds_nothing_back(rig: Rig) {
    let (pipeline, idle) = (rig.pipeline(), rig.another_session().await);
    pipeline.drain().await;
    idle.exec("BEGIN; INSERT INTO other VALUES (1)").await;
    rig.session
        .exec(&format!("BEGIN; {} ROLLBACK", rig.insert("k", 1..2)))
        .await;
    rig.write(2..3).await;
    assert_eq!(pipeline.drain().await, [2]);
}

pub async fn an_older_transaction_with_a_later_version_comes_later(rig: Rig) {
    let (pipeline, older) = (rig.pipeline(), rig.another_session().await);
    for (first, second) in [(1, 2), (3, 4)] {
        older
            .exec("BEGIN; DELETE FROM other; INSERT INTO other VALUES (1)")
            .await;
        rig.write(first..first + 1).await;
        older
            .exec(&(rig.insert("k", second..second + 1) + "COMMIT"))
            .await;
        assert_eq!(pipeline.drain().await, [first, second]);
    }
}
