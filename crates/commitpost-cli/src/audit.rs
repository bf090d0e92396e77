//! `commitpost audit`

use commitpost_relay::{
    config::Config,
    operations::audit::{Audit, Finding, Kind, Options, audit},
};
use serde_json::json;

use crate::{
    events::{Events, check_sink},
    output::{inert, say, table},
};

#[derive(clap::Args)]
pub struct Args {
    /// Only this sink, and the consumers behind it
    #[arg(long, value_name = "NAME")]
    sink: Option<String>,
    /// Other producers write to the same topics: pass over their messages
    #[arg(long)]
    shared: bool,
    /// The most events to name for each sink and kind of finding
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    events: Events,
}

pub async fn run(args: Args, config: Config) -> anyhow::Result<()> {
    config.require_sinks()?;
    check_sink(&config.pipelines, args.sink.as_deref())?;
    let options = Options {
        selector: args.events.selector()?,
        sink: args.sink,
        shared: args.shared,
        limit: args.limit,
    };
    let audits = audit(&config.pipelines, &options).await?;
    let broken: u64 = audits.iter().map(Audit::broken).sum();
    let unread = audits.iter().filter(|audit| audit.error.is_some()).count();
    if args.json {
        say!(
            "{:#}",
            json!({ "ok": broken == 0 && unread == 0, "sinks": audits })
        );
    } else {
        audits.iter().try_for_each(print)?;
    }
    anyhow::ensure!(
        broken == 0,
        "findings that break a guarantee: {broken}. `commitpost trace ID` shows an event's way, and \
         `commitpost replay --id ID` sends it again"
    );
    anyhow::ensure!(
        unread == 0,
        "sinks that could not be read: {unread}. See `commitpost doctor`"
    );
    Ok(())
}

fn word(kind: Kind) -> String {
    let word = json!(kind).as_str().unwrap_or_default().replace('_', " ");
    if kind.breaks_a_guarantee() {
        word.to_uppercase()
    } else {
        word
    }
}

fn print(audit: &Audit) -> anyhow::Result<()> {
    let Audit {
        pipeline,
        sink,
        events,
        confirmed,
        ..
    } = audit;
    let heading = format!("pipeline {pipeline:?}: sink {sink:?}");
    if let Some(error) = &audit.error {
        say!("{heading}: NOT CHECKED: {}", inert(error));
    } else if let (Some(first), Some(last)) = (audit.first, audit.last) {
        say!(
            "{heading}: has {confirmed} of the {events} events archived from {first:.0} to {last:.0}"
        );
    } else if audit.unchecked.is_empty() {
        say!("{heading}: the archive has no events for it");
    } else {
        say!("{heading}");
    }
    for (&kind, &count) in &audit.counts {
        let named = audit
            .findings
            .iter()
            .filter(|finding| finding.kind == kind)
            .count();
        match named as u64 == count {
            true => say!("  {}: {count}", word(kind)),
            false => say!(
                "  {}: {count}, of which {named} are named; --limit names more",
                word(kind)
            ),
        }
    }
    for unchecked in &audit.unchecked {
        say!("  not checked: {unchecked}");
    }
    let row = |Finding {
                   kind,
                   event,
                   detail,
               }: &Finding| {
        let key = [&event.aggregate_type, &event.key].map(|part| part.as_deref().unwrap_or("-"));
        let version = event.version.as_ref().map(|version| format!("v{version}"));
        vec![
            String::new(),
            word(*kind),
            key.join("/"),
            version.unwrap_or_default(),
            event.event_id.clone(),
            detail.clone(),
        ]
    };
    table(&Vec::from_iter(audit.findings.iter().map(row)))
}
