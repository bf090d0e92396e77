//! Database URLs, certificates, the defaults that a server gives our sessions, pools and slow links.

mod certificates;
mod defaults;
mod pool;
mod slow_links;
mod urls;

use commitpost_testkit::{Output, Proxy};

use crate::{
    db::Db,
    support::{Project, url},
};

/// A proxy for the server at `address`, and the URL that leads through it with one connection a login.
async fn link(db: &Db, address: &str) -> (Proxy, String) {
    let mut address = ::url::Url::parse(address).unwrap();
    let proxy = Proxy::new(address.port().unwrap()).await;
    address.set_port(Some(proxy.port())).unwrap();
    address.set_query((!db.is_mysql()).then_some("sslmode=disable"));
    (proxy, address.into())
}

/// Runs `doctor`, with all that it prints as `stderr`. The tests' passwords start with "hunter".
async fn doctor(address: &str) -> Output {
    let mut output = Project::to_file(&url(address)).run(&["doctor"]).await;
    assert!(!format!("{output:?}").contains("hunter"), "{output:?}");
    output.stderr = format!("{address}\n{}{}", output.stdout, output.stderr);
    output
}
