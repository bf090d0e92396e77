//! What an outbox in log mode must do, beside pollers and other pipelines.

use std::sync::Arc;

use async_trait::async_trait;
use commitpost_core::{Fault, Store};
use serde_json::json;

use super::rig::{Mode, ROOM, Rig, numbers, settle, take};

const MODES: [Mode; 4] = [Mode::Poll, Mode::Log, Mode::Poll, Mode::Log];

fn mail(number: u32) -> String {
    format!("INSERT INTO mail VALUES ({number}, 'k', '{number}', false)")
}

pub async fn an_interrupted_backlog_goes_on_where_it_was(rig: Rig) {
    rig.write(0..600).await;
    let pipeline = rig.pipeline();
    let settled = pipeline
        .term(false, async |reader| {
            let records = take(reader, 1, ROOM).await;
            settle(reader, &records).await;
            numbers(&records).len() as u32
        })
        .await;
    rig.write(600..601).await;
    assert!(settled < 600);
    assert_eq!(pipeline.drain().await, Vec::from_iter(settled..601));
}

pub async fn a_switch_from_polling_passes_over_nothing(rig: Rig) {
    let own = [1, 2].map(|number| rig.insert("k", number..number + 1));
    for (name, table, inserts) in [
        ("own", "commitpost.outbox", own),
        ("theirs", "mail", [1, 2].map(mail)),
    ] {
        rig.session.exec(&inserts[0]).await;
        let polling = rig.pipeline_with(name, Mode::Poll, json!({"table": table}));
        assert_eq!(polling.drain().await, [1]);
        rig.session.exec(&inserts[1]).await;
        let tailing = rig.pipeline_with(
            name,
            Mode::Log,
            json!({"table": table, "snapshot": "never"}),
        );
        assert_eq!(tailing.drain().await, [2]);
    }
}

pub async fn settled_rows_of_a_users_table_are_marked_or_deleted(rig: Rig) {
    let steps = [
        (Mode::Poll, "mark"),
        (Mode::Log, "mark"),
        (Mode::Log, "delete"),
        (Mode::Log, "mark"),
        (Mode::Poll, "mark"),
    ];
    for ((mode, after_ack), number) in steps.into_iter().zip(0..) {
        rig.session.exec(&mail(number)).await;
        let settings = json!({"table": "mail", "after_ack": after_ack});
        assert_eq!(
            rig.pipeline_with("orders", mode, settings).drain().await,
            [number]
        );
    }
    assert_eq!(
        rig.column("SELECT id FROM mail ORDER BY id").await,
        ["0", "1", "3", "4"]
    );
}

/// Empty, and every write fails.
struct Unwritable(Fault);

#[async_trait]
impl Store for Unwritable {
    async fn get(&self, _: &str) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    async fn list(&self, _: &str) -> Result<Vec<(String, String)>, Fault> {
        Ok(Vec::new())
    }

    async fn put(&self, _: &str, _: &str) -> Result<(), Fault> {
        Err(self.0.clone())
    }

    async fn swap(&self, _: &str, old: Option<&str>, new: Option<&str>) -> Result<bool, Fault> {
        if old == new {
            Ok(true)
        } else {
            Err(self.0.clone())
        }
    }
}

pub async fn a_refused_first_start_does_not_hold_pruning_back_and_an_outage_does(rig: Rig) {
    let pipeline = rig.pipeline();
    for (fault, readers) in [
        (Fault::fatal("denied"), &[][..]),
        (Fault::outage("down"), &["orders"]),
    ] {
        let opened = pipeline
            .try_open(Arc::new(Unwritable(fault.clone())), false)
            .await;
        assert_eq!(opened.err(), Some(fault));
        assert_eq!(rig.readers().await, readers);
        assert_eq!(rig.slots().await, [""; 0]);
    }
}

pub async fn switching_after_a_drain_repeats_nothing(rig: Rig) {
    for (mode, start) in MODES.into_iter().zip((0..).step_by(4)) {
        let pipeline = rig.pipeline_with("orders", mode, json!({}));
        for first in [start, start + 2] {
            rig.write(first..first + 2).await;
            assert_eq!(pipeline.drain().await, [first, first + 1]);
        }
        assert!(mode == Mode::Log || rig.slots().await.is_empty());
    }
}

pub async fn after_polling_only_the_marks_count(rig: Rig) {
    rig.write(1..3).await;
    assert_eq!(rig.pipeline().drain().await, [1, 2]);
    assert_eq!(
        rig.pipeline_with("orders", Mode::Poll, json!({}))
            .drain()
            .await,
        [0; 0]
    );
    // The row is below the fence from the first drain.
    let unmark = format!(
        "UPDATE {} SET delivered_at = NULL WHERE aggregate_version = 2",
        rig.table("outbox")
    );
    rig.session.exec(&unmark).await;
    let pipeline = rig.pipeline();
    assert_eq!(pipeline.source.report().await.unwrap().facts["backlog"], 1);
    assert_eq!(pipeline.drain().await, [2]);
}

pub async fn the_marks_of_another_pipeline_hide_nothing(rig: Rig) {
    let poller = rig.pipeline_with("poller", Mode::Poll, json!({}));
    rig.write(0..2).await;
    poller.drain().await;
    assert_eq!(rig.pipeline().drain().await, [0, 1]);

    rig.write(2..4).await;
    poller.drain().await;
    poller.source.remove().await.unwrap();
    assert_eq!(
        rig.pipeline_with("orders", Mode::Poll, json!({}))
            .drain()
            .await,
        [2, 3]
    );
}

pub async fn pruning_waits_for_every_pipeline_and_status_names_the_slowest(rig: Rig) {
    let [slow, quick] = ["slow", "quick"]
        .map(|name| rig.pipeline_with(name, Mode::Log, json!({"retention": "0s"})));
    let count = format!("SELECT count(*) FROM {}", rig.table("outbox"));
    slow.drain().await;
    rig.write(0..3).await;
    assert_eq!(quick.drain().await, [0, 1, 2]);
    assert_eq!(rig.column(&count).await, ["3"]);
    assert_eq!(
        quick.source.report().await.unwrap().facts["pruning_waits_for"],
        "slow"
    );

    assert_eq!(slow.drain().await, [0, 1, 2]);
    assert_eq!(rig.column(&count).await, ["0"]);
}
