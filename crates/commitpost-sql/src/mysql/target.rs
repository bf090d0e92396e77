//! The server that a `mysql://` URL names.

use std::path::PathBuf;

use commitpost::sql::{Error, ErrorKind};
use commitpost_core::{Endpoint, Fault};
use percent_encoding::percent_decode_str;
use tokio::net::{TcpStream, UnixStream};

use super::{client::Client, login};
use crate::postgres::{Mode, Tls, Wire};

/// Each mode under MySQL's name and under PostgreSQL's.
const MODES: [(&str, &str, Mode); 5] = [
    ("disabled", "disable", Mode::Disable),
    ("preferred", "prefer", Mode::Prefer),
    ("required", "require", Mode::Require),
    ("verify_ca", "verify-ca", Mode::VerifyCa),
    ("verify_identity", "verify-full", Mode::VerifyFull),
];

pub(crate) struct Target {
    host: String,
    port: u16,
    socket: Option<PathBuf>,
    tls: Tls,
    pub(super) user: String,
    pub(super) password: String,
    pub(super) database: String,
}

impl Target {
    pub(crate) fn new(url: &Endpoint) -> Result<Self, Fault> {
        let parsed = url.url()?;
        Self::read(&parsed).map_err(|cause| Fault::fatal(format!("the URL {url}: {cause}")))
    }

    /// No error repeats a value, since a misplaced password could be in it.
    fn read(url: &url::Url) -> Result<Self, String> {
        let decode = |text: &str| match percent_decode_str(text).decode_utf8() {
            Ok(text) if !text.contains('\0') => Ok(text.into_owned()),
            _ => Err("a part of it is not UTF-8 text. Write % as %25".to_owned()),
        };
        let (mut mode, mut socket, mut ca, mut certificate, mut key) =
            (None, None, None, None, None);
        for pair in url.query().into_iter().flat_map(|query| query.split('&')) {
            let Some((name, value)) = pair.split_once('=') else {
                return Err("a parameter has no `=`. In a value write & as %26".into());
            };
            let value = decode(value)?;
            match name.replace(['-', '_'], "").to_lowercase().as_str() {
                "sslmode" => mode = Some(ssl_mode(&value.to_lowercase())?),
                "sslca" | "sslrootcert" => ca = Some(value.into()),
                "sslcert" => certificate = Some(value.into()),
                "sslkey" => key = Some(value.into()),
                "socket" => socket = Some(value.into()),
                // So that an application's URL works as it is. We always use utf8mb4 and UTC.
                "charset" | "collation" | "timezone" | "parsetime" => {}
                _ => {
                    let known = "ssl-mode, ssl-ca, ssl-cert, ssl-key and socket";
                    return Err(format!("unknown parameter `{name}`. Use only {known}"));
                }
            }
        }
        let usual = ca.as_ref().map_or(Mode::Prefer, |_| Mode::VerifyCa);
        let mode = mode.unwrap_or(usual);
        if mode == Mode::VerifyCa && ca.is_none() {
            return Err("ssl-mode=VERIFY_CA needs an authority. Add ssl-ca=FILE".into());
        }
        if certificate.is_some() != key.is_some() {
            return Err("a client certificate needs both ssl-cert=FILE and ssl-key=FILE".into());
        }
        let database = decode(url.path().trim_start_matches('/'))?;
        let host = url.host_str().unwrap_or("localhost");
        Ok(Self {
            host: host.trim_matches(['[', ']']).to_owned(),
            port: url.port().unwrap_or(3306),
            socket,
            tls: Tls::with_files(mode, ca, certificate.zip(key)),
            user: decode(url.username())?,
            password: decode(url.password().unwrap_or_default())?,
            database,
        })
    }

    /// Connects and logs in.
    pub(super) async fn open(&self) -> Result<Client, Error> {
        if self.database.is_empty() {
            let text = "the URL names no database, as in mysql://user@host/database";
            return Err(Error::new(ErrorKind::Login, text));
        }
        let unreachable = |error| Error::new(ErrorKind::Unavailable, error);
        if let Some(path) = &self.socket {
            let mut socket = UnixStream::connect(path).await.map_err(unreachable)?;
            let greeting = login::greeting(&mut socket).await?;
            let wire = Wire::new(socket, None);
            return login::finish(self, greeting, wire, login::Channel::Local).await;
        }
        let socket = TcpStream::connect((self.host.as_str(), self.port)).await;
        let mut socket = socket.map_err(unreachable)?;
        socket.set_nodelay(true).map_err(unreachable)?;
        let greeting = login::greeting(&mut socket).await?;
        let (wire, channel) = match (self.tls.mode, greeting.offers_tls()) {
            (Mode::Disable, _) | (Mode::Allow | Mode::Prefer, false) => {
                (Wire::new(socket, None), login::Channel::Plain)
            }
            (_, false) => {
                let text = "the server has no TLS. Turn it on there, or use ssl-mode=PREFERRED";
                return Err(Error::new(ErrorKind::Login, text));
            }
            (mode, true) => {
                login::ask_for_tls(&mut socket).await?;
                let verified = mode >= Mode::VerifyCa;
                let wire = self.tls.handshake(&self.host, socket).await?;
                (wire, login::Channel::Tls { verified })
            }
        };
        login::finish(self, greeting, wire, channel).await
    }
}

fn ssl_mode(value: &str) -> Result<Mode, &'static str> {
    let found = MODES.iter().find(|(a, b, _)| [*a, *b].contains(&value));
    let wrong = "`ssl-mode` must be DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY";
    found.map(|&(_, _, mode)| mode).ok_or(wrong)
}
