//! What a URL asks of TLS in other words than `sslmode`.

use rustls::{
    SupportedProtocolVersion,
    version::{TLS12, TLS13},
};

use super::Mode;
use crate::db::parameters::{Parameters, flag};

/// Flags that, when true, ask for at least a mode.
const FLAGS: [(&str, Mode); 6] = [
    ("requireSSL", Mode::Require),
    ("verifyServerCertificate", Mode::VerifyCa),
    ("ssl_verify_cert", Mode::VerifyCa),
    ("ssl_verify_identity", Mode::VerifyFull),
    ("ssl_check_hostname", Mode::VerifyFull),
    ("sslverify", Mode::VerifyFull),
];

pub(crate) struct Demands {
    /// Of parameters that disagree, the strictest counts.
    least: Mode,
    /// The mode that they suggest where there is no `sslmode`.
    usual: Option<Mode>,
    pub(super) versions: Vec<&'static SupportedProtocolVersion>,
    /// Whether the handshake names the host.
    pub(super) sni: bool,
}

impl Demands {
    /// `verifying` is whether the driver that the URL was written for checks the server's
    /// certificate and name once TLS is switched on.
    pub fn take(parameters: &mut Parameters, verifying: bool) -> Result<Self, String> {
        let mut trusting = parameters.flag("trustServerCertificate")? == Some(true);
        match parameters.take(&["sslfactory"]).as_deref() {
            Some("org.postgresql.ssl.NonValidatingFactory") => trusting = true,
            Some(
                "org.postgresql.ssl.DefaultJavaSSLFactory" | "org.postgresql.ssl.LibPQFactory",
            )
            | None => {}
            Some(_) => {
                return Err("`sslfactory` cannot be honoured. Use sslmode and sslrootcert".into());
            }
        }
        let mut demands = Self {
            least: Mode::Disable,
            usual: None,
            versions: versions(parameters)?,
            sni: parameters.flag("sslsni")? != Some(false),
        };
        for name in ["ssl", "useSSL", "tls"] {
            let Some(value) = parameters.take(&[name]) else {
                continue;
            };
            let wrong = || {
                format!(
                    "`{name}` must be true, false or a mode. Use sslmode, and give certificates as \
                     sslrootcert, sslcert and sslkey"
                )
            };
            let mode = match flag(&value) {
                // Go's driver, whose parameter this is, verifies.
                Some(true) if name == "tls" => Mode::VerifyFull,
                Some(true) => Mode::Require,
                Some(false) => Mode::Disable,
                None => Mode::named(&value)
                    .or_else(|| node_mode(&value))
                    .ok_or_else(wrong)?,
            };
            let verifies = mode == Mode::Require && verifying && !trusting;
            demands.usual = Some(if verifies { Mode::VerifyFull } else { mode }).max(demands.usual);
            demands.least = demands.least.max(mode);
        }
        if parameters.flag("ssl_disabled")? == Some(true) {
            demands.usual.get_or_insert(Mode::Disable);
        }
        for (name, mode) in FLAGS {
            if parameters.flag(name)? == Some(true) {
                demands.least = demands.least.max(mode);
            }
        }
        match parameters.take(&["sslaccept"]).as_deref() {
            Some("strict") => demands.least = Mode::VerifyFull,
            Some("accept_invalid_certs") | None => {}
            Some(_) => return Err("`sslaccept` must be strict or accept_invalid_certs".into()),
        }
        Ok(demands)
    }

    /// The mode to use, from `sslmode` if there is one, and otherwise from the database's default.
    pub fn mode(&self, given: Option<Mode>, default: Mode, has_authority: bool) -> Mode {
        let usual = match self.usual {
            Some(usual) if usual >= Mode::Require => usual.max(default),
            usual => usual.unwrap_or(default),
        };
        let least = match self.least {
            // A public authority vouches for anyone, so the name must be checked too.
            Mode::VerifyCa if !has_authority => Mode::VerifyFull,
            least => least,
        };
        given.unwrap_or(usual).max(least)
    }
}

/// Node's drivers take an object in JSON.
fn node_mode(value: &str) -> Option<Mode> {
    let mut fields: serde_json::Map<_, _> = serde_json::from_str(value).ok()?;
    let trusting = fields.remove("rejectUnauthorized") == Some(false.into());
    let mode = match trusting {
        true => Mode::Require,
        false => Mode::VerifyFull,
    };
    fields.is_empty().then_some(mode)
}

fn versions(parameters: &mut Parameters) -> Result<Vec<&'static SupportedProtocolVersion>, String> {
    const NAMES: [&str; 4] = ["tlsv1", "tlsv1.1", "tlsv1.2", "tlsv1.3"];
    let mut bound = |name: &'static str| {
        let Some(value) = parameters.take(&[name]) else {
            return Ok(None);
        };
        let known = NAMES.into_iter().find(|n| n.eq_ignore_ascii_case(&value));
        let wrong = || format!("`{name}` must be like TLSv1.2");
        known.map(Some).ok_or_else(wrong)
    };
    let lowest = bound("ssl_min_protocol_version")?;
    let highest = bound("ssl_max_protocol_version")?;
    let listed = parameters.take(&[
        "tls-version",
        "tlsVersions",
        "enabledTLSProtocols",
        "enabledSslProtocolSuites",
    ]);
    let is_allowed = |name: &str| {
        let is_it = |item: &str| item.trim().eq_ignore_ascii_case(name);
        lowest.is_none_or(|lowest| lowest <= name)
            && highest.is_none_or(|highest| name <= highest)
            && listed
                .as_ref()
                .is_none_or(|list| list.split(',').any(is_it))
    };
    let ours = [("tlsv1.3", &TLS13), ("tlsv1.2", &TLS12)].into_iter();
    let allowed = Vec::from_iter(ours.filter_map(|(name, it)| is_allowed(name).then_some(it)));
    match allowed.is_empty() {
        true => Err("it rules out TLSv1.2 and TLSv1.3. Allow one of them".into()),
        false => Ok(allowed),
    }
}
