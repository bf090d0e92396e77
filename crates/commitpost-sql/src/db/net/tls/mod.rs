//! TLS to PostgreSQL and MySQL, in the modes that libpq's `sslmode` describes.

mod demands;
mod verifier;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use commitpost::sql::{Error, ErrorKind};
pub(crate) use demands::Demands;
use rustls::{
    CertificateError, ClientConfig,
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use sha2::{Digest, Sha256, Sha384, Sha512};
use tokio_rustls::TlsConnector;
use verifier::Verifier;
use x509_cert::{
    Certificate,
    der::{Decode, oid::db::rfc5912},
};

use crate::db::net::{Transport, Wire};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl Mode {
    /// By the name that any driver has for it.
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name.to_lowercase().replace('_', "-").as_str() {
            "disable" | "disabled" => Self::Disable,
            "allow" => Self::Allow,
            "prefer" | "preferred" => Self::Prefer,
            "require" | "required" | "no-verify" | "skip-verify" | "trust" => Self::Require,
            "verify-ca" => Self::VerifyCa,
            "verify-full" | "verify-identity" => Self::VerifyFull,
            _ => return None,
        })
    }
}

/// The files are read at each connection, so a renewed certificate needs no restart.
pub(crate) struct Tls {
    pub(crate) mode: Mode,
    /// The file of authorities. Without one, a mode that verifies takes the system's.
    pub(crate) authorities: Option<PathBuf>,
    /// The client's certificate and key.
    pub(crate) identity: Option<(PathBuf, PathBuf)>,
    pub(crate) demands: Demands,
}

impl Tls {
    pub(crate) async fn handshake(
        &self,
        host: &str,
        socket: impl Transport + 'static,
    ) -> Result<Wire, Error> {
        let name = ServerName::try_from(host.to_owned()).map_err(refused)?;
        let connector = TlsConnector::from(Arc::new(self.config()?));
        let stream = connector.connect(name, socket).await.map_err(|error| {
            match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(
                    CertificateError::Expired | CertificateError::ExpiredContext { .. },
                )) => refused(format!("{error}. Renew the server's certificate")),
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
        let trusted = match &self.authorities {
            Some(path) => Some(certificates("sslrootcert", path)?),
            None if self.mode < Mode::VerifyCa => None,
            None => Some(rustls_native_certs::load_native_certs().certs),
        };
        let verifier = Verifier {
            trusted,
            listed: self.authorities.is_some(),
            check_name: self.mode == Mode::VerifyFull,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&self.demands.versions)
            .map_err(refused)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => {
                builder.with_client_cert_resolver(Arc::new(identity(&provider, certificate, key)?))
            }
        };
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        config.enable_sni = self.demands.sni;
        Ok(config)
    }
}

/// rustls's own way to pair the two refuses a certificate of version 1.
fn identity(
    provider: &CryptoProvider,
    certificate: &Path,
    path: &Path,
) -> Result<SingleCertAndKey, Error> {
    let key = PrivateKeyDer::from_pem_slice(&read("sslkey", path)?)
        .map_err(|_| bad_file("sslkey", path, "it has no unencrypted PEM key"))?;
    let key = provider.key_provider.load_private_key(key);
    let key = key.map_err(|error| bad_file("sslkey", path, error))?;
    let chain = certificates("sslcert", certificate)?;
    let certified = chain.first().and_then(verifier::public_key);
    if certified
        .zip(key.public_key())
        .is_some_and(|(a, b)| *a != *b)
    {
        return Err(bad_file("sslkey", path, "it is not the key of sslcert"));
    }
    Ok(CertifiedKey::new(chain, key).into())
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
