//! TLS as libpq's `sslmode` describes it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use commitpost::sql::{Error, ErrorKind};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use sha2::{Digest, Sha256, Sha384, Sha512};
use tokio_rustls::TlsConnector;
use x509_cert::{
    Certificate,
    der::{Decode, Encode, oid::db::rfc5912},
};

use super::{
    options::Options,
    wire::{Transport, Wire},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

enum Trust {
    Anyone,
    System,
    File(PathBuf),
}

/// The files are read at each connection, so a renewed certificate needs no restart.
pub(crate) struct Tls {
    pub(crate) mode: Mode,
    /// Whether the handshake starts at once, without asking the server first.
    pub(super) direct: bool,
    trust: Trust,
    identity: Option<(PathBuf, PathBuf)>,
}

impl Tls {
    pub(super) fn new(options: &Options) -> Result<Self, String> {
        let modes = [
            ("disable", Mode::Disable),
            ("allow", Mode::Allow),
            ("prefer", Mode::Prefer),
            ("require", Mode::Require),
            ("verify-ca", Mode::VerifyCa),
            ("verify-full", Mode::VerifyFull),
        ];
        let system = options.get("sslrootcert") == Some("system");
        let usual = if system {
            Mode::VerifyFull
        } else {
            Mode::Prefer
        };
        let mode = options.choice("sslmode", &modes)?.unwrap_or(usual);
        let root = options.file("sslrootcert", ".postgresql/root.crt");
        let trust = match (mode, root.filter(|_| !system)) {
            (_, Some(file)) => Trust::File(file),
            (Mode::VerifyFull, None) => Trust::System,
            // Anyone can get a certificate from a public authority, for some other name.
            _ if system => return Err("sslrootcert=system needs sslmode=verify-full".into()),
            (Mode::VerifyCa, None) => {
                return Err("sslmode=verify-ca needs an authority. Add sslrootcert=FILE".into());
            }
            (_, None) => Trust::Anyone,
        };
        let certificate = options.file("sslcert", ".postgresql/postgresql.crt");
        let key = options.file("sslkey", ".postgresql/postgresql.key");
        let identity = match (certificate, key) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (Some(_), None) => return Err("a client certificate needs sslkey=FILE".into()),
            (None, _) => None,
        };
        let ways = [("postgres", false), ("direct", true)];
        let direct = options.choice("sslnegotiation", &ways)? == Some(true);
        if direct && mode < Mode::Require {
            return Err("sslnegotiation=direct needs sslmode=require or stronger".into());
        }
        Ok(Self {
            mode,
            direct,
            trust,
            identity,
        })
    }

    /// For MySQL, whose modes mean the same.
    pub(crate) fn with_files(
        mode: Mode,
        root: Option<PathBuf>,
        identity: Option<(PathBuf, PathBuf)>,
    ) -> Self {
        let trust = match (mode, root) {
            (_, Some(file)) => Trust::File(file),
            (Mode::VerifyCa | Mode::VerifyFull, None) => Trust::System,
            (_, None) => Trust::Anyone,
        };
        Self {
            mode,
            direct: false,
            trust,
            identity,
        }
    }

    pub(crate) async fn handshake(
        &self,
        host: &str,
        socket: impl Transport + 'static,
    ) -> Result<Wire, Error> {
        let name = ServerName::try_from(host.to_owned()).map_err(refused)?;
        let connector = TlsConnector::from(Arc::new(self.config()?));
        let stream = connector.connect(name, socket).await.map_err(|error| {
            match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => refused(format!(
                    "{error}. Give the server's authority as sslrootcert=FILE, and use the host \
                     name that is in its certificate"
                )),
                Some(_) => refused(error),
                None => Error::new(ErrorKind::Unavailable, format!("TLS: {error}")),
            }
        })?;
        let chain = stream.get_ref().1.peer_certificates();
        let binding = chain.and_then(|chain| binding(chain.first()?));
        Ok(Wire::new(stream, binding))
    }

    fn config(&self) -> Result<ClientConfig, Error> {
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let provider = Arc::new(crypto::ring::default_provider());
        let trusted = match &self.trust {
            Trust::Anyone => None,
            Trust::System => Some(rustls_native_certs::load_native_certs().certs),
            Trust::File(path) => Some(certificates("sslrootcert", path)?),
        };
        let verifier = Verifier {
            trusted,
            check_name: self.mode == Mode::VerifyFull,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(refused)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((certificate, path)) => {
                let key = PrivateKeyDer::from_pem_slice(&read("sslkey", path)?)
                    .map_err(|_| bad_file("sslkey", path, "it has no unencrypted PEM key"))?;
                let chain = certificates("sslcert", certificate)?;
                builder.with_client_auth_cert(chain, key).map_err(refused)?
            }
        };
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(config)
    }
}

fn refused(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Login, format!("TLS: {cause}"))
}

fn bad_file(option: &str, path: &Path, cause: impl std::fmt::Display) -> Error {
    refused(format!("{option} {}: {cause}", path.display()))
}

fn read(option: &str, path: &Path) -> Result<Vec<u8>, Error> {
    let text = std::fs::read_to_string(path).map_err(|error| bad_file(option, path, error))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn certificates(option: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(option, path)?).collect();
    let all = all.ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| bad_file(option, path, "it has no PEM certificate"))
}

/// `tls-server-end-point` of RFC 5929: the certificate's hash, by the hash of its own signature.
fn binding(der: &CertificateDer<'_>) -> Option<Vec<u8>> {
    match Certificate::from_der(der).ok()?.signature_algorithm.oid {
        rfc5912::SHA_1_WITH_RSA_ENCRYPTION
        | rfc5912::SHA_256_WITH_RSA_ENCRYPTION
        | rfc5912::ECDSA_WITH_SHA_256 => Some(Sha256::digest(der).to_vec()),
        rfc5912::SHA_384_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_384 => {
            Some(Sha384::digest(der).to_vec())
        }
        rfc5912::SHA_512_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_512 => {
            Some(Sha512::digest(der).to_vec())
        }
        _ => None,
    }
}

#[derive(Debug)]
struct Verifier {
    /// With none, the connection is encrypted but the server is not identified.
    trusted: Option<Vec<CertificateDer<'static>>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // A self-signed certificate is trusted by listing it.
        if let Some(trusted) = self.trusted.as_ref().filter(|all| !all.contains(own)) {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(trusted.iter().cloned());
            let (own, algorithms) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&own, &roots, chain, now, algorithms)?;
        }
        if self.check_name {
            verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, own, signature, &self.algorithms)
    }

    /// By the bare key, since OpenSSL's plainest commands make version 1 certificates, which
    /// rustls does not parse.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = Certificate::from_der(own)
            .and_then(|own| own.tbs_certificate.subject_public_key_info.to_der())
            .map_err(|_| rustls::CertificateError::BadEncoding)?
            .into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
