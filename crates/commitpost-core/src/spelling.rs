//! The ways in which drivers and ORMs spell a database's URL.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// What follows `jdbc:` or the like, if the URL starts with that.
pub(crate) fn without_java_prefix(url: &str) -> Option<&str> {
    ["jdbc:", "r2dbc:pool:", "r2dbc:"]
        .iter()
        .find_map(|prefix| {
            let (start, rest) = url.split_at_checked(prefix.len())?;
            start.eq_ignore_ascii_case(prefix).then_some(rest)
        })
}

/// A database's URL with a scheme of ours. None if it is no database's.
pub(crate) fn database_url(url: &str, java: bool) -> Option<String> {
    if let Some(url) = from_go(url) {
        return Some(url);
    }
    let (written, rest) = url.split_once(':')?;
    let written = written.to_ascii_lowercase();
    // SQLAlchemy names its driver after a plus.
    let (name, driver) = written.split_once('+').unwrap_or((&written, ""));
    let scheme = match name {
        "postgres" | "postgresql" | "mysql" | "mariadb" => name,
        "postgis" | "pgsql" | "psql" | "pgx" | "pgx5" => "postgres",
        "mysql2" | "trilogy" | "mysqlgis" | "mysql-connector" => "mysql",
        "sqlite" | "sqlite3" => "sqlite",
        _ => return None,
    };
    // These name no driver, but a way to connect that the rest of the URL does not ask for.
    if ["ssl", "tls", "srv", "ssh"].contains(&driver) {
        return None;
    }
    let rest = match (scheme, rest.split_once('?')) {
        // To SQLAlchemy three slashes start a relative path, and four an absolute one.
        ("sqlite", _) if !driver.is_empty() => rest.replacen("///", "//", 1),
        ("sqlite", _) if java => rest.trim_start_matches("file:").to_owned(),
        // These two Java drivers read a plus in a parameter as a space.
        ("postgresql" | "mysql", Some((place, query))) if java => {
            format!("{place}?{}", query.replace('+', "%20"))
        }
        _ => rest.to_owned(),
    };
    Some(format!("{scheme}:{rest}"))
}

/// Reads `user:password@tcp(host:port)/database`, alone or after `mysql://`. Only the second form
/// has escapes in its password.
fn from_go(url: &str) -> Option<String> {
    let (login, rest) = url.rsplit_once("@tcp(")?;
    let (host, rest) = rest.split_once(')')?;
    let login = match login.strip_prefix("mysql://") {
        Some(escaped) => escaped.to_owned(),
        None if login.contains("://") => return None,
        None => {
            let escape = |part| utf8_percent_encode(part, NON_ALPHANUMERIC).to_string();
            Vec::from_iter(login.splitn(2, ':').map(escape)).join(":")
        }
    };
    Some(format!("mysql://{login}@{host}{rest}"))
}
