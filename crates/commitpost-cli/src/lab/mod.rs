//! `commitpost lab`: the demo's shop behind a page, where the visitor chooses design and crashes.

mod shop;

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use hyper::StatusCode;
use serde_json::{Value, json};
use shop::ShopJob;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot, watch},
};

use crate::{
    output::say,
    web::{self, Files, Request, Response, WebServer},
};

const FILES: Files = &[
    ("/", include_str!("page/index.html")),
    ("/lab.css", include_str!("page/lab.css")),
    ("/lab.js", include_str!("page/lab.js")),
];

/// How many actions may wait for the shop, which takes one at a time.
const WAITING: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The loopback address of the page
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9188")]
    listen: SocketAddr,
}

pub async fn run(Args { listen }: Args) -> Result<()> {
    ensure!(
        listen.ip().to_canonical().is_loopback(),
        "the lab starts and kills processes, so it listens on loopback only. Use --listen 127.0.0.1:{}",
        listen.port()
    );
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let server = WebServer::bind(&listen.to_string(), None).await?;
    say!("The lab is at http://{}/ until Ctrl-C.", server.address);

    let (jobs, waiting) = mpsc::channel(WAITING);
    let (publisher, view) = watch::channel(Value::Null);
    let answer = move |request| answer(request, jobs.clone(), view.clone());
    // Dropping the shop kills its processes and removes its files.
    tokio::select! {
        result = shop::keep(waiting, publisher) => result,
        never = server.serve(FILES, answer) => never,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
    }
}

async fn answer(
    request: Request,
    jobs: mpsc::Sender<ShopJob>,
    view: watch::Receiver<Value>,
) -> Response {
    match (request.method.as_str(), request.path.as_str()) {
        ("GET", "/api/shop") => web::json(Ok(view.borrow().clone())),
        ("POST", "/api/shop") => web::json(act(&request.body, &jobs).await),
        _ => web::text(StatusCode::NOT_FOUND, "there is no such page"),
    }
}

async fn act(body: &[u8], jobs: &mpsc::Sender<ShopJob>) -> Result<Value> {
    let action = serde_json::from_slice(body).context("the lab has no such action")?;
    let (done, outcome) = oneshot::channel();
    let taken = jobs.try_send((action, done)).is_ok();
    ensure!(taken, "the shop is busy. Try again in a moment");
    outcome.await.context("the lab is closing")??;
    Ok(json!({}))
}
