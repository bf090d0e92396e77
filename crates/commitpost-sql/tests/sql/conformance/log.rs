//! What every source that reads a log must do.

use commitpost_core::Fault;
use serde_json::json;

use super::rig::{Mode, Rig};

pub async fn a_first_start_can_pass_over_the_rows_that_are_there(rig: Rig) {
    let pipeline = rig.pipeline_with("orders", rig.mode, json!({"snapshot": "never"}));
    rig.write(1..2).await;
    assert_eq!(pipeline.drain().await, [0; 0]);
    rig.write(2..3).await;
    assert_eq!(pipeline.drain().await, [2]);
}

pub async fn a_row_that_its_own_transaction_deletes_is_delivered(rig: Rig) {
    let (pipeline, insert, table) = (rig.pipeline(), rig.insert("k", 1..3), rig.source_table());
    pipeline.drain().await;
    rig.session
        .exec(&format!("BEGIN; {insert} DELETE FROM {table}; COMMIT"))
        .await;
    assert_eq!(pipeline.drain().await, [1, 2]);
}

pub async fn the_position_of_another_source_is_refused_by_run_and_doctor(rig: Rig) {
    let other = if rig.mode == Mode::Log {
        Mode::Capture
    } else {
        Mode::Log
    };
    rig.pipeline_with("orders", other, json!({})).drain().await;
    let (pipeline, readers) = (rig.pipeline(), rig.readers().await);
    let Err(Fault::Fatal(refusal)) = pipeline.try_open(pipeline.store.clone(), true).await else {
        panic!("it is not refused");
    };
    assert!(refusal.contains("`commitpost drop orders`"), "{refusal}");
    let failures = pipeline.failures().await;
    assert!(failures.contains(&refusal), "{failures:?}");
    assert_eq!(rig.readers().await, readers);
}
