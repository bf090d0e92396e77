//! `commitpost dead`

use commitpost_core::Fault;
use commitpost_formats::cloudevents;
use commitpost_relay::operations::{Shelf, shelves};
use commitpost_sql::parking::letters::{Choice, DeadLetter, Request};
use serde_json::json;

use crate::{
    output::{inert, say, table},
    selection::Selection,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List dead letters, with their errors
    List {
        #[command(flatten)]
        which: Which,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Show dead letters in full, with their events
    Show(Which),
    /// Ask the relay to deliver them again, and then the events held behind them
    Retry(Which),
    /// Ask the relay to drop them for good, and to deliver the events held behind them
    Discard(Which),
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Which {
    /// An id from `dead list`, or an event id
    id: Option<String>,
    /// An aggregate id
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// Every dead letter
    #[arg(long)]
    all: bool,
}

impl Which {
    fn choice(self) -> Option<Choice> {
        self.id
            .map(Choice::Id)
            .or(self.key.map(Choice::Key))
            .or(self.all.then_some(Choice::All))
    }

    fn required(self) -> Result<Choice, Fault> {
        self.choice().ok_or_else(|| {
            Fault::fatal("say which: an id from `commitpost dead list`, --key KEY or --all")
        })
    }
}

pub async fn run(command: Command, selection: &Selection) -> anyhow::Result<()> {
    let config = selection.load()?;
    let (shelves, faults) = shelves(&config.pipelines, selection.is_whole()).await;
    let done = carry_out(command, &shelves).await;
    faults
        .into_iter()
        .next()
        .map_or(done, |fault| Err(fault.into()))
}

async fn carry_out(command: Command, shelves: &[Shelf]) -> anyhow::Result<()> {
    let (choice, request) = match command {
        Command::List { which, json } => {
            return list(shelves, &which.choice().unwrap_or(Choice::All), json).await;
        }
        Command::Show(which) => (which.required()?, None),
        Command::Retry(which) => (which.required()?, Some(Request::Retry)),
        Command::Discard(which) => (which.required()?, Some(Request::Discard)),
    };
    let found = find(shelves, &choice).await?;
    anyhow::ensure!(
        !found.is_empty() || matches!(choice, Choice::All),
        "no such dead letter. See `commitpost dead list`"
    );
    let Some(request) = request else {
        return show(&found).await;
    };
    // Each state database numbers its own dead letters, and an event id can be a number too.
    let differ = found
        .iter()
        .any(|(_, letter)| letter.event_id != found[0].1.event_id);
    anyhow::ensure!(
        !(differ && matches!(choice, Choice::Id(_))),
        "that id fits more than one event. Add --pipeline NAME, or use --key"
    );
    let mut count = 0;
    for shelf in shelves {
        count += shelf.request(&choice, request).await?;
    }
    let verb = if request == Request::Retry {
        "retry"
    } else {
        "discard"
    };
    say!(
        "dead letters to {verb}: {count}. A running relay does it within a second; otherwise the next one does"
    );
    Ok(())
}

async fn find<'a>(
    shelves: &'a [Shelf],
    choice: &Choice,
) -> Result<Vec<(&'a Shelf, DeadLetter)>, Fault> {
    let mut found = Vec::new();
    for shelf in shelves {
        let mut after = 0;
        loop {
            let page = shelf.list(choice, after).await?;
            let Some(last) = page.last() else { break };
            after = last.number;
            found.extend(page.into_iter().map(|letter| (shelf, letter)));
        }
    }
    Ok(found)
}

fn fields(shelf: &Shelf, letter: &DeadLetter) -> [(&'static str, serde_json::Value); 12] {
    [
        ("id", shelf.id(letter)),
        ("pipeline", json!(shelf.pipeline())),
        ("sink", json!(letter.sink)),
        ("state", json!(letter.state)),
        ("event_id", json!(letter.event_id)),
        ("event_type", json!(letter.event_type)),
        ("aggregate_type", json!(letter.aggregate_type)),
        ("key", json!(letter.aggregate_id)),
        ("held", json!(letter.held)),
        ("attempts", json!(letter.attempts)),
        ("parked_at", json!(letter.parked_at.to_string())),
        ("error", json!(letter.error)),
    ]
}

fn plain(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(
        || {
            if value.is_null() {
                "-".to_owned()
            } else {
                value.to_string()
            }
        },
        str::to_owned,
    )
}

async fn list(shelves: &[Shelf], choice: &Choice, json: bool) -> anyhow::Result<()> {
    const COLUMNS: [&str; 8] = [
        "id", "pipeline", "sink", "state", "event_id", "key", "held", "error",
    ];
    let mut rows = vec![
        COLUMNS
            .map(|name| name.replace('_', " ").to_uppercase())
            .to_vec(),
    ];
    let found = find(shelves, choice).await?;
    for (shelf, letter) in &found {
        let fields = fields(shelf, letter).into_iter();
        if json {
            say!("{}", serde_json::Value::from_iter(fields));
        } else {
            rows.push(
                fields
                    .filter(|(name, _)| COLUMNS.contains(name))
                    .map(|(_, value)| plain(&value))
                    .collect(),
            );
        }
    }
    if found.is_empty() {
        tracing::info!("there are no dead letters");
    } else if !json {
        table(&rows)?;
    }
    Ok(())
}

async fn show(found: &[(&Shelf, DeadLetter)]) -> anyhow::Result<()> {
    for (shelf, letter) in found {
        for (name, value) in fields(shelf, letter) {
            say!("{:15} {}", name.replace('_', " "), inert(&plain(&value)));
        }
        let event = shelf.event(letter).await?;
        let mut line = Vec::new();
        cloudevents::write_json(&event, &mut line);
        say!("{:15} {}\n", "event", String::from_utf8(line)?);
    }
    Ok(())
}
