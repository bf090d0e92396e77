//! Connecting to NATS. A connection is given up at its first trouble and never resumed, since the
//! server that comes back may not know what the one before it knew.

use std::time::Duration;

use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event, ServerAddr, ServerError};
use commitpost_core::{Endpoint, Fault, Settings, describe};
use percent_encoding::percent_decode_str;
use tokio::sync::watch;

use crate::{link::step, tls::Tls};

/// Part of the server's error for a subject that the user may not publish to.
pub const PUBLISH_DENIED: &str = "Violation for Publish to";

#[derive(Clone)]
pub struct NatsServer {
    pub url: Endpoint,
    addresses: Vec<ServerAddr>,
    user: Option<(String, Option<String>)>,
    credentials_file: Option<String>,
    tls: Tls,
}

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    trouble: watch::Receiver<Option<(String, Duration)>>,
}

impl NatsServer {
    /// The URL is `nats://[user:password@|token@]host[:port][,host[:port]...]`.
    pub fn new(url: &Endpoint, settings: &mut Settings) -> Result<Self, Fault> {
        let rest = url.expose().split_once("//").unwrap_or_default().1;
        let (user, hosts) = rest.rsplit_once('@').unwrap_or(("", rest));
        let address = |host: &str| {
            let plain = !host.is_empty() && !host.contains(['/', '?']);
            let address = format!("{}://{host}", url.scheme()).parse().ok();
            address.filter(|_| plain).ok_or_else(|| {
                Fault::fatal(format!(
                    "write the URL {url} as nats://user:password@host:4222, with commas between \
                     hosts and no path. Subjects go in `topic` or `topics`"
                ))
            })
        };
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let addresses = hosts.trim_end_matches('/').split(',').map(address);
        Ok(Self {
            url: url.clone(),
            addresses: addresses.collect::<Result<_, _>>()?,
            user: match user.split_once(':') {
                Some((name, password)) => Some((decoded(name), Some(decoded(password)))),
                None => (!user.is_empty()).then(|| (decoded(user), None)),
            },
            credentials_file: settings.text("credentials_file")?,
            tls: Tls::new(settings)?,
        })
    }

    pub async fn connect(&self) -> Result<Connection, Fault> {
        let (report, trouble) = watch::channel(None);
        let options = self.options().await?.event_callback(move |event| {
            let trouble = match event {
                // A server error may concern only one subject, so the other subjects' answers get
                // time to arrive.
                Event::ServerError(error) => Some((advised(&error), Duration::from_secs(1))),
                Event::Disconnected | Event::Closed => {
                    Some(("the connection to NATS was lost".to_owned(), Duration::ZERO))
                }
                Event::Connected
                | Event::LameDuckMode
                | Event::Draining
                | Event::SlowConsumer(_)
                | Event::ClientError(_) => None,
            };
            if trouble.is_some() && report.borrow().is_none() {
                report.send_replace(trouble);
            }
            async {}
        });
        let connecting = async {
            options.connect(&self.addresses[..]).await.map_err(|error| {
                let advice = match error.kind() {
                    ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                        "Check the user and password in the URL, or `credentials_file`"
                    }
                    _ if describe(&error).contains("certificate") => "Check `ca_file` and the host",
                    _ => "Check the URL and that NATS is running",
                };
                Fault::outage(format!("{}. {advice}", describe(&error)))
            })
        };
        let about = |fault: Fault| fault.about(format!("cannot connect to {}", self.url));
        let client = step(connecting).await.map_err(about)?;
        Ok(Connection { client, trouble })
    }

    async fn options(&self) -> Result<ConnectOptions, Fault> {
        let mut options = ConnectOptions::new()
            .name("commitpost")
            .request_timeout(None)
            .max_reconnects(self.addresses.len())
            .ignore_discovered_servers();
        options = match self.user.clone() {
            Some((name, Some(password))) => options.user_and_password(name, password),
            Some((token, None)) => options.token(token),
            None => options,
        };
        if let Some(path) = &self.credentials_file {
            let wrong = |error| Fault::outage(format!("cannot use `credentials_file`: {error}"));
            options = options.credentials_file(path).await.map_err(wrong)?;
        }
        self.tls.load()?;
        if let Some(path) = &self.tls.ca_file {
            options = options.add_root_certificates(path.into());
        }
        if let Some((certificate, key)) = &self.tls.identity {
            options = options.add_client_certificate(certificate.into(), key.into());
        }
        Ok(options.require_tls(self.tls.is_set() || self.url.scheme() == "tls"))
    }
}

impl Connection {
    /// They came with 2.12. But before 2.14.6 a stream with one replica can fail to store a message
    /// of a batch, as at its account's limit, and acknowledge the whole all the same.
    pub fn has_atomic_batches(&self) -> bool {
        self.client.is_server_compatible(2, 14, 6)
    }

    pub fn is_troubled(&self) -> bool {
        self.trouble.borrow().is_some()
    }

    /// Waits for the connection's first error. Returns it, and for how long answers may still
    /// arrive.
    pub async fn trouble(&self) -> (String, Duration) {
        let mut trouble = self.trouble.clone();
        let found = trouble.wait_for(Option::is_some).await;
        let found = found.ok().and_then(|trouble| trouble.clone());
        found.unwrap_or(("the NATS client has ended".into(), Duration::ZERO))
    }

    /// Waits until answers can no longer be expected, and says why.
    pub async fn failure(&self) -> Fault {
        let (reason, grace) = self.trouble().await;
        tokio::time::sleep(grace).await;
        Fault::Outage(reason)
    }
}

fn advised(error: &ServerError) -> String {
    let text = error.to_string();
    if text.contains("Violation for Subscription to") {
        format!("{text}. Allow this user to subscribe to _INBOX.>")
    } else if text.contains(PUBLISH_DENIED) {
        format!("{text}. Allow it in this user's publish permissions")
    } else {
        text
    }
}
