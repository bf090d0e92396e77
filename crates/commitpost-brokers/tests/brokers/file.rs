//! Files: the conformance suite, and what is particular to them.

use std::{fs, io::Write, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use commitpost_core::{Event, Fault, Level, Outcome};
use commitpost_formats::cloudevents;
use commitpost_testkit::{TempDir, temp_dir};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{
    conformance::{Broker, Need, Readable, Stored},
    support::*,
};

struct File(TempDir);

impl File {
    fn with(content: impl AsRef<[u8]>) -> Self {
        let file = Self(temp_dir());
        fs::write(file.path(), content).unwrap();
        file
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("events.jsonl")
    }

    fn append(&self, bytes: impl AsRef<[u8]>) {
        let mut file = fs::File::options()
            .append(true)
            .create(true)
            .open(self.path())
            .unwrap();
        file.write_all(bytes.as_ref()).unwrap();
    }

    fn input(&self) -> Input {
        Input::new(&self.url(), json!({}))
    }

    /// Panics on any line that is not JSON.
    fn lines(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.path()).unwrap();
        text.lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    fn ids(&self) -> Vec<String> {
        self.lines()
            .iter()
            .map(|line| line["id"].as_str().unwrap().to_owned())
            .collect()
    }
}

impl Broker for File {
    async fn start(_: &str, _: Need) -> Self {
        Self(temp_dir())
    }

    fn url(&self) -> String {
        format!("file://{}", self.path().display())
    }

    fn source_settings(_: &str) -> Value {
        json!({})
    }

    async fn stored(&self, _: &str) -> Vec<Stored> {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        Vec::from_iter(self.lines().iter().map(|line| Stored {
            id: text(&line["id"]),
            key: text(&line["partitionkey"]),
            payload: match (line.get("data"), line.get("data_base64")) {
                (Some(data), _) => data.to_string().into(),
                (_, Some(base64)) => BASE64_STANDARD.decode(text(base64)).unwrap(),
                (None, None) => Vec::new(),
            },
        }))
    }
}

impl Readable for File {
    async fn publish_foreign(&self, _: &str, body: &[u8]) {
        self.append([body, b"\n"].concat());
    }
}

conformance!(File: sink, source, leased_source);

fn json(event: &Event) -> String {
    let mut json = Vec::new();
    cloudevents::write_json(event, &mut json);
    String::from_utf8(json).unwrap()
}

#[tokio::test]
async fn a_line_torn_at_any_byte_is_repaired_and_never_read() {
    let events = history(1, 1..=2);
    let (first, second) = (json(&events[0]), json(&events[1]));
    for cut in (1..second.len()).step_by(7).chain([second.len() - 1]) {
        let file = File::with(format!("{first}\n{}", &second[..cut]));
        let input = file.input();
        assert_eq!(input.drain().await, events[..1]);
        deliver(&*sink(&file.url(), json!({})), &events[1..]).await;
        assert_eq!(file.ids(), ids(&events));
        assert_eq!(
            input.elsewhere(&file.url(), json!({})).drain().await,
            events[1..]
        );
    }
}

#[tokio::test]
async fn a_last_line_that_lacks_only_its_line_feed_is_kept() {
    let events = history(1, 1..=2);
    let file = File::with(json(&events[0]));
    let input = file.input();
    assert_eq!(input.drain().await, events[..1]);
    deliver(&*sink(&file.url(), json!({})), &events[1..]).await;
    assert_eq!(file.ids(), ids(&events));
    assert_eq!(
        input.elsewhere(&file.url(), json!({})).drain().await,
        events[1..]
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn several_writers_lose_no_line_among_writers_that_die() {
    let (file, events) = (File::with(""), history(4, 1..=60));
    let (url, torn) = (file.url(), json(&event("dead", 1, "{}")));
    let follow = async { events_of(&take(&*file.input().open(false).await, events.len()).await) };
    let write = async |key| {
        let sink = sink(&url, json!({}));
        for (round, event) in events.iter().skip(key).step_by(4).enumerate() {
            if round % 10 == 0 {
                file.append(&torn[..20 + round]);
            }
            deliver(&*sink, std::slice::from_ref(event)).await;
        }
    };
    let (read, _) = tokio::join!(follow, join_all((0..4).map(write)));
    assert_in_order(&events, file.ids().iter().map(String::as_str));
    assert_in_order(&events, ids(&read));
}

#[tokio::test]
async fn a_good_line_behind_remains_that_nobody_blanked_is_read() {
    let events = history(1, 1..=1);
    let line = json(&events[0]);
    let file = File::with(format!("{}{line}\n", &line[..40]));
    assert_eq!(file.input().drain().await, events);
}

#[tokio::test]
async fn events_that_an_append_has_joined_on_one_line_are_all_read_once() {
    let events = history(1, 1..=3);
    let file = File::with(String::from_iter(events.iter().map(|event| json(event))) + "\n");
    let input = file.input();
    assert_eq!(input.drain().await, events);
    assert_eq!(input.drain().await, []);
}

#[tokio::test]
async fn blank_lines_and_an_unfinished_one_are_no_backlog() {
    let events = history(1, 1..=1);
    let line = json(&events[0]);
    let file = File::with(format!("{line}\n\n"));
    let input = file.input();
    assert_eq!(input.drain().await, events);
    for (more, waits) in [("", false), (&line[..30], false), (&line[30..], true)] {
        file.append(more);
        let facts = input.source.report().await.unwrap().facts;
        assert_eq!(facts["backlog_bytes"] != 0, waits, "{more}");
    }
}

#[tokio::test]
async fn a_follower_waits_for_the_end_of_a_line() {
    let events = history(1, 1..=2);
    let (first, second) = (json(&events[0]), json(&events[1]));
    let file = File::with(format!("{first}\n{}", &second[..30]));
    let reader = file.input().open(false).await;
    assert!(
        matches!(read(&*reader, ROOM).await, Ok(commitpost_core::Read::Records(r)) if r.len() == 1)
    );
    file.append(format!("{}\n", &second[30..]));
    assert_eq!(events_of(&take(&*reader, 1).await), events[1..]);
}

#[tokio::test]
async fn a_file_as_an_editor_saves_it_reads_the_same_or_names_the_cause() {
    let events = history(1, 1..=2);
    let text = format!(
        "\u{FEFF}{}\r\n\r\n  {} \r\n\r\n",
        json(&events[0]),
        json(&events[1])
    );
    assert_eq!(File::with(&text).input().drain().await, events);
    let wide = File::with(Vec::from_iter(
        text.encode_utf16().flat_map(u16::to_le_bytes),
    ));
    assert_says(wide.input().fatal().await, &["UTF-16"]);
}

#[tokio::test]
async fn a_truncated_replaced_or_removed_file_stops_the_pipeline_and_a_copy_does_not() {
    let lines = |versions| String::from_iter(history(1, versions).iter().map(|e| json(e) + "\n"));
    let file = File::with(lines(1..=2));
    let input = file.input();
    let reader = input.open(false).await;
    settle(&*reader, &take(&*reader, 2).await).await;
    fs::remove_file(file.path()).unwrap();
    assert!(matches!(read(&*reader, ROOM).await, Err(Fault::Fatal(_))));
    assert_says(input.fatal().await, &["removed", "commitpost drop billing"]);
    for other in [lines(1..=1), lines(3..=9)] {
        fs::write(file.path(), other).unwrap();
        assert_says(input.fatal().await, &["truncated or replaced"]);
        assert_eq!(input.source.report().await.unwrap().problems.len(), 1);
    }
    fs::write(file.path(), lines(1..=3)).unwrap();
    assert_eq!(input.drain().await, history(1, 3..=3));
    input.source.remove().await.unwrap();
    assert_eq!(input.drain().await.len(), 3);
}

#[tokio::test]
async fn a_huge_line_is_parked_under_its_key_without_being_held() {
    let huge = event("a", 1, format!("\"{}\"", "x".repeat(100_000)));
    let (junk, next) = ("y".repeat(100_000), event("a", 2, "{}"));
    let file = File::with(format!("{}\n{junk}\n{}\n{junk}", json(&huge), json(&next)));
    let events = Input::new(&file.url(), json!({"max_line_size": "1KiB"}))
        .drain()
        .await;
    assert_eq!(
        (&events[0].id, &events[0].subject),
        (&huge.id, &huge.subject)
    );
    for event in &events[..2] {
        assert_says(event.defect.as_ref().unwrap(), &["max_line_size"]);
        assert!(event.data.len() <= 1024);
    }
    assert_eq!(events[2..], [next]);
}

#[tokio::test]
async fn a_path_that_cannot_be_used_is_named() {
    let dir = temp_dir();
    let url = format!("file://{}/absent/events.jsonl", dir.path().display());
    let nowhere = sink(&url, json!({}));
    assert_outage(&send_one(&*nowhere).await, &["Create the folder"]);
    assert_says(found(&nowhere.inspect().await, Level::Fail), &["absent"]);
    assert_says(
        Input::new(&url, json!({})).fatal().await,
        &["does not exist"],
    );
    fs::create_dir(dir.path().join("absent")).unwrap();
    assert_eq!(send_one(&*nowhere).await, Outcome::Durable);
    let folder = sink(&format!("file://{}", dir.path().display()), json!({}));
    assert_outage(&send_one(&*folder).await, &["not a regular file"]);
}
