//! The database, its slot and its tables.

use anyhow::{Context, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{ConfigTable, connector::ConnectorConfig};

/// The characters that are percent-encoded in a URL. Those of a `${VARIABLE}` are not.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'_')
    .remove(b'-')
    .remove(b'.')
    .remove(b'$')
    .remove(b'{')
    .remove(b'}');

pub fn connection(connector: &mut ConnectorConfig) -> anyhow::Result<ConfigTable> {
    let class = connector
        .take_literal("connector.class")
        .unwrap_or_default();
    ensure!(
        !class.starts_with(['"', '\'']),
        "connector.class is in quotes, which a properties file takes literally. Remove them from \
         every value"
    );
    connector.is_mysql = class.ends_with("MySqlConnector");
    ensure!(
        connector.is_mysql || class.ends_with("PostgresConnector"),
        "connector.class is not Debezium's PostgresConnector or MySqlConnector, the only ones that \
         can be imported"
    );
    let mut source = ConfigTable::default();
    source.set("url", url(connector)?);
    source.set("mode", "log");
    match connector.is_mysql {
        true => binlog(connector),
        false => slot(connector, &mut source),
    }
    let modes = [
        "initial",
        "when_needed",
        "exported",
        "no_data",
        "never",
        "schema_only",
    ];
    let snapshot = match connector.word("snapshot.mode", &modes).as_deref() {
        Some("no_data" | "never" | "schema_only") => "never",
        Some("when_needed") => {
            let text = "after a lost slot the pipeline stops and names the repair, instead of \
                        taking a snapshot unasked";
            connector.note("snapshot.mode", text);
            "initial"
        }
        Some(_) | None => "initial",
    };
    source.set("snapshot", snapshot);
    if snapshot == "initial" {
        for key in [
            "snapshot.select.statement.overrides",
            "snapshot.include.collection.list",
        ] {
            let why = "a snapshot reads every row of every table. If Debezium has taken its own \
                       already, set snapshot.mode=no_data";
            connector.refuse_all(key, why);
        }
    }
    Ok(source)
}

fn slot(connector: &mut ConnectorConfig, source: &mut ConfigTable) {
    let slot = connector
        .take("slot.name")
        .unwrap_or_else(|| "debezium".to_owned());
    let publication = connector.take("publication.name");
    match connector.take_literal("plugin.name") {
        Some(plugin) if plugin.eq_ignore_ascii_case("pgoutput") => {
            source.set("slot", slot);
            source.set(
                "publication",
                publication.as_deref().unwrap_or("dbz_publication"),
            );
        }
        _ => connector.note(
            "plugin.name",
            "only a pgoutput slot can be taken over, so slot.name and publication.name are not \
             carried over. Start commitpost before you stop Debezium, expect repeats, and drop the \
             old slot afterwards",
        ),
    }
    if connector.flag("slot.drop.on.stop") == Some(true) {
        let text =
            "Debezium will drop the slot when it stops. Set this to false and restart it first";
        connector.note("slot.drop.on.stop", text);
    }
}

fn binlog(connector: &mut ConnectorConfig) {
    let text = "Debezium's place in the binlog is not carried over. Start commitpost before you stop \
                Debezium, and expect repeats; snapshot.mode=no_data spares a second snapshot";
    connector.note("connector.class", text);
    if connector.flag("include.schema.changes") != Some(false) {
        connector.note(
            "include.schema.changes",
            "commitpost writes no topic of DDL statements",
        );
    }
    connector.word("bigint.unsigned.handling.mode", &["long"]);
    connector.word("include.query", &["false"]);
    for key in [
        "gtid.source.includes",
        "gtid.source.excludes",
        "database.exclude.list",
    ] {
        connector.refuse_all(
            key,
            "commitpost reads every change of the tables in table.include.list",
        );
    }
    connector.leave(
        "database.server.id",
        "each connection draws an id of its own",
    );
    for key in ["database.ssl.truststore", "database.ssl.keystore"] {
        connector.leave(
            key,
            "add the same as PEM files to the URL: ssl-ca, ssl-cert and ssl-key",
        );
    }
}

fn url(connector: &mut ConnectorConfig) -> anyhow::Result<String> {
    let encode = |text: String| utf8_percent_encode(&text, ESCAPED).to_string();
    let (scheme, usual_port) = match connector.is_mysql {
        true => ("mysql", "3306"),
        false => ("postgres", "5432"),
    };
    // MySQL's connector names no database, so commitpost's tables go beside the first of its own.
    let first = connector
        .peek("table.include.list")
        .and_then(|list| list.split(['.', '\\', '[']).next());
    let home = first
        .filter(|_| connector.is_mysql)
        .map(|name| name.trim_start_matches('^').to_owned());
    let mut needed = |key: &str, variable: &str| {
        connector.take(key).unwrap_or_else(|| {
            connector.note(
                key,
                &format!("it is missing. Set the environment variable {variable}"),
            );
            format!("${{{variable}}}")
        })
    };
    let user = encode(needed("database.user", "DATABASE_USER"));
    let host = needed("database.hostname", "DATABASE_HOST");
    let database = encode(home.unwrap_or_else(|| needed("database.dbname", "DATABASE_NAME")));
    let is_address = |c: char| c.is_ascii_alphanumeric() || "._-:[]${}".contains(c);
    ensure!(
        host.chars().all(is_address),
        "database.hostname is no host name"
    );
    let host = match host.contains(':') && !host.starts_with('[') {
        true => format!("[{host}]"),
        false => host,
    };
    let port = connector
        .take("database.port")
        .unwrap_or_else(|| usual_port.to_owned());
    if !port.starts_with("${") {
        port.parse::<u16>()
            .ok()
            .context("database.port is no port number")?;
    }

    let written = connector.peek("database.password").unwrap_or_default();
    let is_reference = written
        .strip_prefix("${")
        .is_some_and(|rest| rest.find('}') == rest.len().checked_sub(1));
    let password = match is_reference {
        true => connector.take("database.password"),
        false => connector.take_literal("database.password").map(|_| {
            connector.note(
                "database.password",
                "set the environment variable DATABASE_PASSWORD",
            );
            "${DATABASE_PASSWORD}".to_owned()
        }),
    };
    let password = password
        .map(|variable| format!(":{variable}"))
        .unwrap_or_default();
    let options = ["sslmode", "sslrootcert", "sslcert", "sslkey"]
        .into_iter()
        .filter_map(|name| {
            let value = encode(connector.take(&format!("database.{name}"))?);
            Some(format!("{name}={}", value.replace("%2F", "/")))
        });
    let mut options = Vec::from_iter(options);
    let mode = connector.take("database.ssl.mode");
    options.extend(mode.map(|mode| format!("ssl-mode={}", encode(mode))));
    let options = options.join("&");
    let mark = if options.is_empty() { "" } else { "?" };
    Ok(format!(
        "{scheme}://{user}{password}@{host}:{port}/{database}{mark}{options}"
    ))
}

/// The names in one of Debezium's lists, each of `parts` parts. Its entries are regular expressions,
/// and one that is more than a name or a choice of names is refused.
pub fn names(connector: &mut ConnectorConfig, key: &str, parts: usize) -> Vec<String> {
    let mut names = Vec::new();
    for pattern in connector.list(key) {
        let pattern = pattern.trim_start_matches('^').trim_end_matches('$');
        let pattern = pattern.replace("[.]", ".").replace("\\.", ".");
        let choice = pattern
            .split_once('(')
            .and_then(|(before, rest)| Some((before, rest.split_once(')')?)));
        let (before, (choices, after)) = choice.unwrap_or(("", (&pattern, "")));
        let choices = choices.trim_start_matches("?:").split('|');
        names.extend(choices.map(|choice| [before, choice, after].concat()));
    }
    let is_name = |name: &String| {
        !name.contains(['*', '+', '?', '[', '(', ')', '|', '\\', '{', '^', '$', '"'])
            && name.split('.').filter(|part| !part.is_empty()).count() == parts
    };
    if !names.iter().all(is_name) {
        let form = ["schema", "table", "column"][..parts].join(".");
        let why =
            format!("write each entry out as {form}: a pattern cannot be resolved from a file");
        connector.refuse(key, &why);
    }
    if names.iter().any(|name| name.contains(char::is_uppercase)) {
        let text =
            "Debezium ignores case here and commitpost does not, so check the names' spelling";
        connector.note(key, text);
    }
    names
}

/// A dotted name as SQL needs it written.
pub fn quoted(name: &str) -> String {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    let parts = name.split('.').map(|part| match part.chars().all(plain) {
        true => part.to_owned(),
        false => format!("\"{part}\""),
    });
    Vec::from_iter(parts).join(".")
}
