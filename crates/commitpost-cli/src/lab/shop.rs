//! Carries out the visitor's actions, and keeps reading the shop's files for the page.
//!
//! One task does both, so nothing reads a folder while it is being removed.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::sleep,
};

use crate::demo::{
    data::{self, Totals},
    stage::{Crash, Design, Stage},
};

/// The page lists this many of the newest orders. The tally counts all.
const LISTED: usize = 50;
const READ_WHILE_BUSY: Duration = Duration::from_millis(25);
const READ_WHILE_IDLE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ShopAction {
    /// Starts afresh, with no orders.
    Build(Design),
    Order(Option<Crash>),
}

pub type ShopJob = (ShopAction, oneshot::Sender<Result<()>>);

/// Runs the shop. It starts as a dual write with no inbox, the design that shows every fault.
pub async fn keep(mut jobs: mpsc::Receiver<ShopJob>, view: watch::Sender<Value>) -> Result<()> {
    let naive = Design {
        outbox: false,
        inbox: false,
    };
    let (mut stage, mut shop) = build(naive).await?;
    loop {
        view.send_replace(shop.read(false)?);
        let (action, done) = tokio::select! {
            Some(job) = jobs.recv() => job,
            () = sleep(READ_WHILE_IDLE) => continue,
        };
        let outcome = match action {
            ShopAction::Build(design) => build(design).await.map(|new| (stage, shop) = new),
            ShopAction::Order(crash) => {
                shop.crashes.push(crash);
                tokio::select! {
                    placed = stage.order(crash) => placed.map(drop),
                    failed = shop.follow(&view) => failed,
                }
            }
        };
        view.send_replace(shop.read(false)?);
        // The visitor may have left.
        let _ = done.send(outcome);
    }
}

async fn build(design: Design) -> Result<(Stage, ShopState)> {
    let stage = Stage::new(design).await?;
    let shop = ShopState {
        design,
        dir: stage.dir().to_owned(),
        crashes: Vec::new(),
    };
    Ok((stage, shop))
}

/// What was asked of a shop, and where to read what came of it.
struct ShopState {
    design: Design,
    dir: PathBuf,
    /// One for each order, the first of which has the number 1.
    crashes: Vec<Option<Crash>>,
}

impl ShopState {
    /// Keeps the page's view up to date. Returns only if the files cannot be read.
    async fn follow(&self, view: &watch::Sender<Value>) -> Result<()> {
        loop {
            view.send_replace(self.read(true)?);
            sleep(READ_WHILE_BUSY).await;
        }
    }

    /// While `busy`, the newest order is on its way, and must not be counted as lost.
    fn read(&self, busy: bool) -> Result<Value> {
        let mut trails = data::trails(&self.dir)?;
        let marks = match self.design.outbox {
            true => data::marks(&self.dir)?,
            false => BTreeMap::new(),
        };
        let newest = u32::try_from(self.crashes.len())?;
        let listed = (1..=newest)
            .zip(&self.crashes)
            .skip(self.crashes.len().saturating_sub(LISTED));
        let describe = |(number, crash)| {
            let trail = trails.get(&number).copied().unwrap_or_default();
            json!({
                "number": number,
                "crash": crash,
                "moving": busy && number == newest,
                "committed": trail.committed,
                "marked": marks.get(&number),
                "deliveries": trail.deliveries,
                "charges": trail.charges,
            })
        };
        let orders: Vec<_> = listed.map(describe).collect();
        if busy {
            trails.remove(&newest);
        }
        Ok(json!({ "design": self.design, "orders": orders, "tally": Totals::of(&trails) }))
    }
}
