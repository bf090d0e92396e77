//! Database errors, sorted by what can be done about them.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The server is away, read-only or out of some resource.
    Unavailable,
    /// A wrong user, password or database name.
    Login,
    /// A deadlock, serialisation failure or lock timeout: the same transaction may pass next time.
    Contention,
    /// A table, column or function does not exist.
    Missing,
    /// A privilege is lacking.
    Denied,
    /// The statement is wrong, whatever its parameters.
    Statement,
    /// The statement failed on these values: a bad cast, a constraint, a raised exception.
    Data,
}

#[derive(Debug)]
pub struct Error {
    pub kind: ErrorKind,
    /// PostgreSQL's SQLSTATE, MySQL's error number, or SQLite's extended result code.
    pub code: Option<String>,
    pub message: String,
    /// The driver's own error.
    pub cause: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self {
            kind,
            code: None,
            message: message.to_string(),
            cause: None,
        }
    }

    pub fn postgres(sqlstate: &str, message: impl ToString) -> Self {
        let kind = match (sqlstate.get(..2).unwrap_or_default(), sqlstate) {
            ("40", _) | (_, "55P03") => ErrorKind::Contention,
            ("28" | "3D", _) => ErrorKind::Login,
            (_, "42501") => ErrorKind::Denied,
            (_, "42P01" | "42703" | "42883" | "42704" | "3F000") => ErrorKind::Missing,
            ("42" | "0A", _) => ErrorKind::Statement,
            ("08" | "25" | "53" | "55" | "57" | "58" | "72" | "F0" | "XX", _) => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Data,
        };
        let code = Some(sqlstate.to_owned());
        Self {
            code,
            ..Self::new(kind, message)
        }
    }

    /// Many errors share the state `HY000`. One that is not known to blame the values is an outage.
    pub fn mysql(number: u16, sqlstate: &str, message: impl ToString) -> Self {
        let kind = match (number, sqlstate.get(..2).unwrap_or_default()) {
            (1020 | 1205 | 1213 | 3572, _) | (_, "40") => ErrorKind::Contention,
            (1203 | 1226 | 1461, _) => ErrorKind::Unavailable,
            (1044 | 1049 | 1130 | 1820 | 1862 | 3118 | 3159 | 4151, _) | (_, "28") => {
                ErrorKind::Login
            }
            (1142 | 1143 | 1227 | 1370 | 1419, _) => ErrorKind::Denied,
            (1054 | 1146 | 1305 | 1356 | 1449, _) => ErrorKind::Missing,
            (1136 | 1241 | 1267 | 1270 | 1271 | 1295 | 1422 | 1442, _) => ErrorKind::Statement,
            (1172 | 1300 | 1364 | 1366 | 1411 | 1525 | 1526 | 1643 | 1644 | 1918 | 1977, _)
            | (3819 | 3854 | 3988 | 4035..=4051, _) => ErrorKind::Data,
            (_, "42" | "0A") => ErrorKind::Statement,
            (_, "08" | "25" | "70" | "HY" | "XA") => ErrorKind::Unavailable,
            _ => ErrorKind::Data,
        };
        let code = Some(number.to_string());
        Self {
            code,
            ..Self::new(kind, message)
        }
    }

    pub fn sqlite(extended_code: i32, message: impl ToString) -> Self {
        let text = message.to_string();
        let missing = text.starts_with("no such ") || text.contains("has no column named");
        // SQLite gives code 1 both to bad statements and to functions that refuse their arguments.
        let refused = ["malformed JSON", "JSON ", "integer overflow"];
        let kind = match extended_code & 0xff {
            1 if missing => ErrorKind::Missing,
            1 if refused.iter().any(|start| text.starts_with(start)) => ErrorKind::Data,
            1 | 21 | 25 => ErrorKind::Statement,
            3 | 8 | 23 => ErrorKind::Denied,
            5 | 6 => ErrorKind::Contention,
            14 | 26 => ErrorKind::Login,
            18..=20 => ErrorKind::Data,
            _ => ErrorKind::Unavailable,
        };
        let code = Some(extended_code.to_string());
        Self {
            code,
            ..Self::new(kind, text)
        }
    }

    #[must_use]
    pub fn caused_by(self, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self {
            cause: Some(Box::new(cause)),
            ..self
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
