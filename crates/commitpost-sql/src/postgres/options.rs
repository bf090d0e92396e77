//! libpq's connection options, from a URL and the `PG*` variables.

use std::{collections::BTreeMap, path::PathBuf};

use percent_encoding::percent_decode_str;

/// Each option that has an effect, and the variable that stands in for it.
const KNOWN: [(&str, &str); 16] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
];

/// Accepted so that an application's URL works as it is. Every statement has a deadline of ours,
/// text is always UTF-8, and of several hosts we always take the primary.
const IMPLIED: [&str; 8] = [
    "client_encoding",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "load_balance_hosts",
    "target_session_attrs",
    "tcp_user_timeout",
];

/// No error repeats a value, since a misplaced password could be in it.
pub(super) struct Options {
    values: BTreeMap<&'static str, String>,
    home: Option<PathBuf>,
}

impl Options {
    pub(super) fn parse(
        url: &str,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, String> {
        let rest = url.split_once("://").unwrap_or_default().1;
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, dbname) = place.split_once('/').unwrap_or((place, ""));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(host_and_port).unzip();
        let (hosts, ports) = (hosts.join(","), ports.join(","));
        let mut pairs = vec![
            ("user", user),
            ("password", password),
            ("host", &hosts),
            ("dbname", dbname),
        ];
        if !ports.trim_matches(',').is_empty() {
            pairs.push(("port", &ports));
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            pairs.push(match pair.split_once('=') {
                Some(("ssl", "true")) => ("sslmode", "require"),
                Some(pair) => pair,
                None => return Err("a parameter has no `=`. In a value write & as %26".into()),
            });
        }

        let inherited = |&(key, name)| Some((key, variable(name).filter(|v| !v.is_empty())?));
        let mut values: BTreeMap<_, _> = KNOWN.iter().filter_map(inherited).collect();
        for (key, value) in pairs {
            if value.is_empty() || IMPLIED.contains(&key) {
                continue;
            }
            let Some(&(key, _)) = KNOWN.iter().find(|(known, _)| *known == key) else {
                let known = KNOWN.map(|(known, _)| known).join(", ");
                return Err(format!("unknown parameter `{key}`. Use only {known}"));
            };
            match percent_decode_str(value).decode_utf8() {
                Ok(value) if !value.contains('\0') => values.insert(key, value.into_owned()),
                _ => return Err(format!("`{key}` is not UTF-8 text. Write % as %25")),
            };
        }
        if let Some(user) = variable("USER").or_else(|| variable("LOGNAME")) {
            values.entry("user").or_insert(user);
        }
        let home = variable("HOME").map(PathBuf::from);
        Ok(Self { values, home })
    }

    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    pub(super) fn list(&self, key: &str) -> Vec<&str> {
        self.get(key).map_or(Vec::new(), |v| v.split(',').collect())
    }

    pub(super) fn choice<T: Copy>(
        &self,
        key: &str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, String> {
        let pick = |value| {
            let found = choices.iter().find(|(name, _)| *name == value);
            found.map(|&(_, choice)| choice).ok_or_else(|| {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                format!("`{key}` must be one of {}", names.join(", "))
            })
        };
        self.get(key).map(pick).transpose()
    }

    /// The file that an option names, or else libpq's usual one in the home folder, if it is there.
    pub(super) fn file(&self, key: &str, usual: &str) -> Option<PathBuf> {
        let usual = || Some(self.home.as_ref()?.join(usual)).filter(|path| path.exists());
        self.get(key).map(PathBuf::from).or_else(usual)
    }
}

fn host_and_port(text: &str) -> (&str, &str) {
    match text.strip_prefix('[').and_then(|v6| v6.split_once(']')) {
        Some((host, port)) => (host, port.trim_start_matches(':')),
        None => text.split_once(':').unwrap_or((text, "")),
    }
}

/// The password in the first line of a password file that fits host, port, database and user.
pub(super) fn password_in(file: &str, wanted: [&str; 4]) -> Option<String> {
    file.trim_start_matches('\u{feff}')
        .lines()
        .find_map(|line| {
            let mut fields = vec![String::new()];
            let mut chars = line.chars();
            while let Some(char) = chars.next() {
                match char {
                    ':' => fields.push(String::new()),
                    '\\' => fields.last_mut()?.push(chars.next().unwrap_or('\\')),
                    other => fields.last_mut()?.push(other),
                }
            }
            let fits = |(field, wanted): (&String, &str)| field == "*" || field == wanted;
            (fields.len() >= 5 && fields.iter().zip(wanted).all(fits))
                .then(|| fields.swap_remove(4))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<Options, String> {
        Options::parse(url, |name| match name {
            "PGPORT" => Some("6000".into()),
            "PGUSER" => Some("inherited".into()),
            _ => None,
        })
    }

    #[test]
    fn the_query_outranks_the_rest_of_the_url_which_outranks_variables() {
        let options = parse("postgres://me:p%40ss@a+b@db/sh%C3%B6p?host=%2Frun").unwrap();
        let got = ["user", "password", "host", "port", "dbname"].map(|key| options.get(key));
        assert_eq!(got, ["me", "p@ss@a+b", "/run", "6000", "shöp"].map(Some));
        assert_eq!(parse("postgres://").unwrap().get("user"), Some("inherited"));
    }

    #[test]
    fn each_host_keeps_its_port() {
        let options = parse("postgres://a:1,[::1]:2,c/db").unwrap();
        assert_eq!(options.list("host"), ["a", "::1", "c"]);
        assert_eq!(options.list("port"), ["1", "2", ""]);
    }

    #[test]
    fn a_wrong_parameter_is_named_without_its_value() {
        let error = parse("postgres://db?pasword=hunter2").err().unwrap();
        assert!(error.contains("`pasword`") && !error.contains("hunter2"));
    }

    #[test]
    fn a_password_file_may_have_wildcards_escapes_and_any_line_ending() {
        let file = "\u{feff}db:1:*:me:a\\:b\r\n# note\r\n*:*:*:*:other\r\n";
        assert_eq!(password_in(file, ["db", "1", "x", "me"]).unwrap(), "a:b");
        assert_eq!(password_in(file, ["db", "2", "x", "me"]).unwrap(), "other");
    }
}
