//! The crash lab, in Chromium.

use std::fs;

use commitpost_testkit::{Browser, Process, eventually, free_port, temp_dir};

use crate::support::Project;

/// Presses a button, and waits until the newest order has met this fate.
async fn order(browser: &Browser, button: &str, fate: &str) {
    browser.click(button).await;
    browser
        .until_shown("#orders > :first-child .fate", fate)
        .await;
    browser.until_shown("#health", "Ready").await;
}

async fn switch(browser: &Browser, button: &str) {
    browser.click(button).await;
    let pressed = format!("{button}[aria-pressed=true]");
    browser.until_shown(&pressed, "O").await;
    browser.until_shown("#health", "Ready").await;
}

/// Committed, lost, phantom, duplicated and applied.
async fn tally(browser: &Browser) -> String {
    browser.text("#tally .figure").await.replace('\n', " ")
}

#[tokio::test]
async fn crashes_lose_and_repeat_charges_until_outbox_and_inbox_are_on() {
    let (project, temporary, port) = (Project::empty(), temp_dir(), free_port());
    let address = format!("127.0.0.1:{port}");
    let mut command = project.command(&["lab", "--listen", &address]);
    let mut lab = Process::spawn(command.env("TMPDIR", temporary.path()));
    lab.until_listening(port).await;
    let url = format!("http://{address}/");
    let browser = Browser::new().await;
    browser.open(&url).await;

    order(&browser, "#place", "Charged once").await;
    order(&browser, "#after-commit", "Lost").await;
    order(&browser, "#before-commit", "Phantom").await;
    order(&browser, "#publisher", "Charged twice").await;
    assert_eq!(tally(&browser).await, "3 1 1 1 4");
    browser.check_layouts("lab-dual-write").await;

    switch(&browser, "#outbox-on").await;
    order(&browser, "#after-commit", "Charged once").await;
    order(&browser, "#consumer", "Charged twice").await;
    assert_eq!(tally(&browser).await, "2 0 0 0 3");

    switch(&browser, "#inbox-on").await;
    order(&browser, "#before-commit", "No order, no charge").await;
    order(&browser, "#publisher", "Sent twice, charged once").await;
    order(&browser, "#consumer", "Charged once").await;
    assert_eq!(tally(&browser).await, "2 0 0 1 2");
    browser.until_shown(".lane", "marked").await;
    browser.check_layouts("lab-outbox").await;
    assert_eq!(browser.errors().await, [""; 0]);

    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", lab.id())).unwrap();
    assert_eq!(children.split_whitespace().count(), 2, "relay and consumer");
    assert!(lab.terminate().await.ok().stdout.contains(&url));
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
    let ended = |pid| fs::read_link(format!("/proc/{pid}/cwd")).is_err();
    eventually("its children end", async || {
        children.split_whitespace().all(ended)
    })
    .await;
    browser.until_shown("#health", "not answering").await;
}
