//! Compares what came out with the application's own table of changes, never with the outbox.

use std::{collections::BTreeMap, fs};

use commitpost_testkit::oracle::{self, Committed, Delivery};
use serde_json::Value;

use crate::{
    Counts,
    chain::{Chain, POLICIES},
    writers::is_invoice,
};

/// Far below what a backlog held in memory would take, and enough for a debug build.
const MEMORY_LIMIT: u64 = 160 << 20;

/// Each key's versions in order, with whether they delete it.
type Histories = BTreeMap<String, Vec<(u64, bool)>>;

pub async fn judge(chain: &Chain, counts: &mut Counts) {
    let session = chain.database.session().await;
    let changes = session
        .rows("SELECT account, n, deletes, tx FROM changes ORDER BY account, n")
        .await;
    let committed = |row: &Vec<String>| Committed {
        id: name(&row[3], &row[0], &row[1]),
        key: row[0].clone(),
        version: row[1].parse().unwrap(),
    };
    let mut committed: Vec<_> = changes.iter().map(committed).collect();
    counts.insert("events committed".into(), committed.len());

    // G1 to G4, and G6, since poison and lost logs must have left no hole.
    let seen = fs::read_to_string(chain.disk.path().join("seen.jsonl")).unwrap();
    let lines = seen
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(|line| {
            let event: Value =
                serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
            let text = |value: &Value| value.as_str().unwrap().to_owned();
            let id = name(
                &text(&event["data"]["tx"]),
                &text(&event["subject"]),
                &text(&event["aggregateversion"]),
            );
            Delivery {
                id,
                content: event.to_string(),
            }
        });
    let through_broker = oracle::judge(&committed, lines);
    through_broker.assert_clean();

    committed.retain(|event| is_invoice(event.key.parse().unwrap()));
    let accepted = chain.webhook.accepted();
    let posts = accepted.iter().map(|request| {
        let data: Value = serde_json::from_slice(&request.body).unwrap();
        let id = name(
            data["tx"].as_str().unwrap(),
            request.header("ce-subject"),
            request.header("ce-aggregateversion"),
        );
        Delivery {
            id,
            ..request.into()
        }
    });
    let at_webhook = oracle::judge(&committed, posts);
    at_webhook.assert_clean();
    counts.insert(
        "deliveries repeated".into(),
        through_broker.duplicates + at_webhook.duplicates,
    );
    counts.insert(
        "deliveries refused as poison".into(),
        chain.webhook.requests().len() - accepted.len(),
    );

    let truth = histories(&changes);
    for policy in POLICIES {
        let select = format!(
            "SELECT account, version, deletes FROM effects WHERE policy = '{policy}' ORDER BY id"
        );
        let effects = session.rows(&select).await;
        counts.insert(format!("effects under {policy}"), effects.len());
        let applied = histories(&effects);
        assert!(applied.keys().eq(truth.keys()), "{policy}: the keys differ");
        for ((key, applied), truth) in applied.iter().zip(truth.values()) {
            if policy == "latest" {
                let only_rises = applied.is_sorted_by(|earlier, later| earlier.0 < later.0);
                assert!(
                    only_rises && applied.last() == truth.last(),
                    "G7: key {key} had {applied:?}"
                );
            } else {
                assert!(applied == truth, "G5: {policy}: key {key} had {applied:?}");
            }
        }
    }

    assert!(
        chain.peak_memory < MEMORY_LIMIT,
        "G8: a process took {} bytes",
        chain.peak_memory
    );
    counts.insert(
        "peak MB in one process".into(),
        (chain.peak_memory / 1_000_000) as usize,
    );
}

fn name(transaction: &str, key: &str, version: &str) -> String {
    format!("key {key} version {version} of transaction {transaction}")
}

fn histories(rows: &[Vec<String>]) -> Histories {
    let mut histories = Histories::new();
    for row in rows {
        histories
            .entry(row[0].clone())
            .or_default()
            .push((row[1].parse().unwrap(), row[2] == "1"));
    }
    histories
}
