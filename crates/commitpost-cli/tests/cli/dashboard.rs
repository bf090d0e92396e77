//! The dashboard, in Chromium.

use commitpost_testkit::{Browser, HttpReceiver, Reply, eventually};

use crate::{
    db::Db,
    monitoring::{FILE, Listening, TOKEN, picky},
    support::{pipeline, url},
};

const MARKUP: &str = r#"<script>window.ran = 1</script><img src=x onerror=window.ran=1>"#;

#[tokio::test]
async fn an_operator_finds_retries_and_discards_events_whose_text_stays_text() {
    let db = Db::postgres_log().await;
    db.init().await;
    let receiver = HttpReceiver::new(picky).await;
    let inbox = format!("{}inbox = 'ordered'\nhandler = 'SELECT 1'", url(&db.url()));
    let site = Listening::start(&format!(
        "token = {TOKEN:?}\n{}{}",
        pipeline(
            "orders",
            "max_attempts = 1",
            &db.source(),
            &[&url(&receiver.url())]
        ),
        pipeline("billing", "", "url = 'file://in.jsonl'", &[&inbox]),
    ))
    .await;
    let early = r#"{"specversion":"1.0","id":"3","source":"s","type":"Paid","aggregatetype":"invoice","subject":"17","aggregateversion":"3","previousversion":"2"}"#;
    std::fs::write(site.project.path("in.jsonl"), format!("{early}\n")).unwrap();
    db.emit_many(30, 3).await;
    let payload = format!(r#"{{"poison": "{MARKUP}", "amount": 9007199254740993}}"#);
    db.emit(MARKUP, &payload).await;
    db.emit(MARKUP, r#""behind it""#).await;

    let browser = Browser::new().await;
    browser.open(&site.url("/")).await;
    browser.submit("#token", "not-the-token").await;
    browser
        .until_shown("#login", "not this relay's token")
        .await;
    browser.check_layouts("login").await;
    browser.submit("#token", TOKEN).await;
    for text in [
        "Delivering",
        "30 delivered",
        "Slot time left",
        "1 dead letter and 1 held key.",
    ] {
        browser.until_shown("[data-key=orders]", text).await;
    }
    let refusals = browser.errors().await;
    assert!(
        refusals.iter().all(|error| error.contains("401")),
        "{refusals:?}"
    );
    browser.until_shown("[href='#gaps']", "1").await;
    browser.check_layouts("pipelines").await;

    browser.click("[href='#gaps']").await;
    browser.until_shown("tbody", "invoice / 17").await;
    browser.until_shown("[data-label=Missing]", "1 to 2").await;
    browser.check_layouts("gaps").await;

    browser.click("[href='#dead']").await;
    browser.until_shown(".letter .payload", &payload).await;
    browser.until_shown(".letter .facts", MARKUP).await;
    browser.until_shown(".letter .notice", "<script>").await;
    browser.until_shown(".letter .facts", "1 event").await;
    browser.check_layouts("dead").await;

    browser.click("[href='#events']").await;
    browser.until_shown("tbody", "order / k2").await;
    browser.check_layouts("events").await;
    browser.submit("#query", "nobody").await;
    browser.until_shown("#view", "No events found").await;
    browser.submit("#query", MARKUP).await;
    browser.until_shown("[data-label=Key]", MARKUP).await;
    browser.click("tbody a").await;
    browser.until_shown(".payload", "behind it").await;
    browser.until_shown(".way .bad", "held").await;
    browser.until_shown(".way .bad", "<script>").await;
    browser.check_layouts("trace").await;

    browser.click("[href='#dead']").await;
    browser.click(".discard").await;
    browser.click("#keep").await;
    receiver.script(|_| Reply::ok());
    browser.click(".retry").await;
    browser.until_shown("#view", "No dead letters").await;
    eventually("both arrive", async || receiver.accepted().len() == 32).await;

    receiver.script(picky);
    db.emit("b", r#""poison""#).await;
    db.emit("b", r#""goes on""#).await;
    browser.click(".discard").await;
    browser.click("#discard").await;
    browser.until_shown("#view", "No dead letters").await;
    eventually("the next arrives", async || receiver.accepted().len() == 33).await;
    assert_eq!(receiver.accepted()[32].text(), r#""goes on""#);

    assert_eq!(browser.eval("return 'ran' in window").await, false);
    assert_eq!(browser.errors().await, [""; 0]);
}

#[tokio::test]
async fn the_page_follows_traffic_an_outage_and_the_relays_end() {
    let db = Db::sqlite().await;
    db.init().await;
    let receiver = HttpReceiver::new(|_| Reply::ok()).await;
    let mut site = Listening::start(&pipeline(
        "orders",
        "",
        &db.source(),
        &[FILE, &(url(&receiver.url()) + "when_down = 'wait'")],
    ))
    .await;
    let browser = Browser::new().await;
    browser.open(&site.url("/")).await;
    browser.until_shown("#health", "Healthy").await;
    db.emit_many(50, 5).await;
    eventually("the rate's line leaves the floor", async || {
        let height = "return document.querySelector('.chart .line').getBBox().height";
        browser.eval(height).await.as_f64() > Some(1.0)
    })
    .await;

    receiver.script(|_| Reply::status(503));
    db.emit("a", "1").await;
    browser.until_shown(".pipeline header", "Held back").await;
    browser
        .until_shown(".problems", r#"sink "webhook" has held it back"#)
        .await;
    browser.check_layouts("outage").await;
    assert_eq!(browser.errors().await, [""; 0]);
    site.relay.kill();
    browser.until_shown("#health", "not answering").await;
}
