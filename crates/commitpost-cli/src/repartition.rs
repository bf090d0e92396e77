//! `commitpost repartition`

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use commitpost_core::{Fault, Repartition, Sink};
use commitpost_relay::config::Config;

use crate::output::say;

#[derive(clap::Args)]
pub struct Args {
    /// Only this topic [default: each whose partition count has changed]
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// A consumer group that must drain the old routing first; repeat it for several
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// Wait for no group: one that is behind may then see a key out of order
    #[arg(long, conflicts_with = "group")]
    no_groups: bool,
    /// Give up a move that is under way, and end its pause
    #[arg(long, conflicts_with_all = ["group", "no_groups"])]
    cancel: bool,
}

pub async fn run(mut args: Args, config: Config) -> anyhow::Result<()> {
    args.group.sort();
    args.group.dedup();
    let topic = args.topic.clone();
    let groups = (args.no_groups || !args.group.is_empty()).then_some(args.group);
    let request = match args.cancel {
        true => Repartition::Cancel { topic },
        false => Repartition::Start { topic, groups },
    };
    let (mut pinned, mut found, mut moving) = (false, false, Vec::new());
    for pipeline in &config.pipelines {
        for route in &pipeline.routes {
            let about = format!("pipeline {:?}, sink {:?}", pipeline.name, route.name);
            let answer = route.sink.repartition(&request).await;
            let Some(moves) = answer.context(about.clone())? else {
                continue;
            };
            pinned = true;
            found |= !moves.notes.is_empty() || !moves.waiting.is_empty();
            for note in moves.notes {
                say!("{about}: {note}");
            }
            if !moves.waiting.is_empty() {
                moving.push((about, &route.sink));
            }
        }
    }
    ensure!(
        pinned,
        "only a Kafka sink pins its partitions, and the config has none that does"
    );
    ensure!(
        found || args.cancel,
        "no event has been sent to {} yet, so nothing is pinned. `commitpost status` lists the topics",
        args.topic
            .map_or("Kafka".to_owned(), |topic| format!("topic {topic:?}"))
    );
    if !found {
        say!("no move is under way");
    }
    // Side by side, since a topic may be paused until its next step is taken.
    let all = moving
        .iter()
        .map(|(about, sink)| finish(about, &***sink, &args.topic));
    futures_util::future::try_join_all(all).await.map(drop)
}

async fn finish(about: &str, sink: &dyn Sink, topic: &Option<String>) -> anyhow::Result<()> {
    let request = Repartition::Continue {
        topic: topic.clone(),
    };
    let mut shown: Option<Instant> = None;
    loop {
        let waiting = match sink.repartition(&request).await {
            Ok(moves) => {
                let moves = moves.unwrap_or_default();
                if moves.waiting.is_empty() {
                    return moves.notes.iter().try_for_each(|note| {
                        say!("{about}: {note}");
                        Ok(())
                    });
                }
                moves.waiting
            }
            Err(Fault::Outage(text)) => vec![text],
            Err(fault) => return Err(fault.about(about).into()),
        };
        if shown.is_none_or(|shown| shown.elapsed() > Duration::from_secs(2)) {
            waiting
                .iter()
                .for_each(|line| tracing::info!("{about}: {line}"));
            shown = Some(Instant::now());
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
