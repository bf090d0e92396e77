//! The parameters of a database's URL, which was often written for an application's own driver.
//!
//! Each is taken by the code that honours it, or is known to make no difference to us, or is
//! refused. So none that asks for security or for another server can go unnoticed. No error repeats
//! a value, since a misplaced password could be in it.

use commitpost_core::Endpoint;
use percent_encoding::percent_decode_str;

/// Lines of names that make no difference to us. `#` starts a comment, `name*` stands for any
/// ending, and `name=a,b` for those values only.
const HARMLESS: &str = include_str!("parameters.txt");

/// Requests for security that we cannot meet, by the start of their name, and what to use instead.
const UNMET: [(&[&str], &str); 5] = [
    (
        &["gssencmode"],
        "Kerberos is not supported. Encrypt with sslmode=verify-full",
    ),
    (
        &["sslcrl"],
        "lists of revoked certificates are not read. Remove it to connect without that check",
    ),
    (
        &[
            "sslidentity",
            "sslpassword",
            "sslcapath",
            "sslfactory",
            "keystore",
            "truststore",
            "clientcertificatekeystore",
            "trustcertificatekeystore",
        ],
        "certificates and keys are read only from unencrypted PEM files. Give those as \
         sslrootcert, sslcert and sslkey",
    ),
    (
        &["require", "allownativepasswords", "sslcertmode"],
        "the way of logging in cannot be limited here. Limit it on the server, and prove who the \
         server is with sslmode=verify-full",
    ),
    (
        &["sslcipher", "enabledsslciphersuites", "tlsciphersuites"],
        "ciphers cannot be chosen here. Limit them on the server",
    ),
];

pub(crate) struct Parameters {
    left: Vec<Parameter>,
    /// The names that have been asked for, to tell a misspelling of one.
    known: Vec<&'static str>,
}

struct Parameter {
    written: String,
    name: String,
    value: String,
    /// It may then be the rest of a password that has a bare `&` in it.
    follows_password: bool,
}

impl Parameters {
    /// One with an empty value counts as absent.
    pub fn of(url: &Endpoint) -> Result<Self, String> {
        let query = url.expose().split_once('?').unwrap_or_default().1;
        let (mut left, mut follows_password) = (Vec::new(), false);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (written, value) = match pair.split_once('=') {
                Some(pair) => pair,
                None if pair == "ssl" => (pair, "true"),
                None => return Err("a parameter has no `=`. In a value write & as %26".into()),
            };
            let name = plain(written);
            let is_password = name.contains("password");
            left.push(Parameter {
                written: written.to_owned(),
                name,
                value: decode(value)?,
                follows_password,
            });
            follows_password = is_password;
        }
        left.retain(|parameter| !parameter.value.is_empty());
        let known = Vec::new();
        Ok(Self { left, known })
    }

    pub fn has(&self, name: &str) -> bool {
        let name = plain(name);
        self.left.iter().any(|parameter| parameter.name == name)
    }

    /// The last value given under any of the names.
    pub fn take(&mut self, names: &[&'static str]) -> Option<String> {
        self.known.extend(names);
        let names = Vec::from_iter(names.iter().map(|name| plain(name)));
        let wanted = |parameter: &mut Parameter| names.contains(&parameter.name);
        Some(self.left.extract_if(.., wanted).last()?.value)
    }

    pub fn flag(&mut self, name: &'static str) -> Result<Option<bool>, String> {
        let read = |value: String| flag(&value).ok_or(format!("`{name}` must be true or false"));
        self.take(&[name]).map(read).transpose()
    }

    /// Refuses what has not been taken, unless it is harmless.
    pub fn finish(self) -> Result<(), String> {
        let Some(stray) = self.left.iter().find(|parameter| !parameter.is_harmless()) else {
            return Ok(());
        };
        let Parameter { written, name, .. } = stray;
        let likeness = |known: &&str| strsim::damerau_levenshtein(&plain(known), name);
        let names = harmless().filter_map(|entry| entry.split(['=', '*']).next());
        let meant = self.known.iter().copied().chain(names).min_by_key(likeness);
        let meant = meant.filter(|known| likeness(known) <= 2.min(name.len() / 3));
        let is_unmet = |(starts, _): &&(&[&str], _)| starts.iter().any(|s| name.starts_with(s));
        Err(match (UNMET.iter().find(is_unmet), meant) {
            (Some((_, advice)), _) => format!("`{written}` cannot be honoured: {advice}"),
            (None, Some(meant)) if plain(meant) != *name => {
                format!("unknown parameter `{written}`. Did you mean `{meant}`?")
            }
            (None, Some(_)) => format!("`{written}` cannot be honoured with this value. Remove it"),
            (None, None) if stray.follows_password => {
                "the parameter after the password is unknown. Remove it, or in the password write \
                 & as %26"
                    .into()
            }
            (None, None) => format!(
                "unknown parameter `{written}`. If only your application's driver needs it, leave \
                 it out of this URL"
            ),
        })
    }
}

impl Parameter {
    fn is_harmless(&self) -> bool {
        harmless().any(
            |entry| match (entry.split_once('='), entry.strip_suffix('*')) {
                (Some((name, values)), _) => {
                    let is_given = |value: &str| value.eq_ignore_ascii_case(&self.value);
                    plain(name) == self.name && values.split(',').any(is_given)
                }
                (None, Some(start)) => self.name.starts_with(&plain(start)),
                (None, None) => plain(entry) == self.name,
            },
        )
    }
}

fn harmless<'a>() -> impl Iterator<Item = &'a str> {
    let lines = HARMLESS.lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(str::split_whitespace)
}

/// Drivers write one name as `ssl-mode`, `ssl_mode` and `sslMode`.
fn plain(name: &str) -> String {
    name.replace(['-', '_'], "").to_lowercase()
}

pub(crate) fn flag(value: &str) -> Option<bool> {
    match value.to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Some(true),
        "false" | "0" | "no" | "off" => Some(false),
        _ => None,
    }
}

pub(crate) fn decode(text: &str) -> Result<String, String> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err("a part of it is not UTF-8 text. Write % as %25".to_owned()),
    }
}
