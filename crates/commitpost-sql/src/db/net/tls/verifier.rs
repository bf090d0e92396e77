//! Checks a server's certificate.
//!
//! rustls does that for certificates as the web has them. The manuals of PostgreSQL and MySQL make
//! plainer ones, which their own clients accept: the host is named only in the subject, and up to
//! OpenSSL 3.1 they are of version 1, which rustls does not parse. Those are checked here, and only
//! against authorities that the user has listed.

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime},
    server::ParsedCertificate,
};
use x509_cert::{
    Certificate, Version,
    der::{
        Decode, Encode, EncodeValue,
        oid::{AssociatedOid, db::rfc4519},
    },
    ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName},
    spki::AlgorithmIdentifierOwned,
};

/// The most authorities above a certificate of version 1.
const LONGEST_CHAIN: u8 = 6;

#[derive(Debug)]
pub(super) struct Verifier {
    /// With none, the connection is encrypted but the server is not identified.
    pub trusted: Option<Vec<CertificateDer<'static>>>,
    /// Whether those come from the user's file, and not from the system.
    pub listed: bool,
    pub check_name: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let is_plain = |own: &Certificate| self.listed && !has::<SubjectAltName>(own);
        let plain = Certificate::from_der(own).ok().filter(is_plain);
        // rustls holds only alternative names against an authority's name constraints.
        let by_subject = self.check_name && plain.is_some();
        let may_vouch = |der: &CertificateDer<'_>| {
            !by_subject || Certificate::from_der(der).is_ok_and(|it| !has::<NameConstraints>(&it))
        };
        // A self-signed certificate is trusted by listing it.
        if let Some(trusted) = self.trusted.as_ref().filter(|all| !all.contains(own)) {
            match version_1(own) {
                Some(own) if self.listed => self.follow_chain(&own, chain, trusted, now)?,
                Some(_) => return Err(CertificateError::UnknownIssuer.into()),
                None => {
                    let mut roots = RootCertStore::empty();
                    roots.add_parsable_certificates(
                        trusted.iter().filter(|it| may_vouch(it)).cloned(),
                    );
                    let chain = Vec::from_iter(chain.iter().filter(|it| may_vouch(it)).cloned());
                    let (own, all) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
                    verify_server_cert_signed_by_trust_anchor(&own, &roots, &chain, now, all)?;
                }
            }
        }
        if self.check_name {
            match plain {
                Some(own) if is_subject(&own, &name.to_str()) => {}
                Some(_) => return Err(CertificateError::NotValidForName.into()),
                None => verify_server_name(&ParsedCertificate::try_from(own)?, name)?,
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(own) = version_1(own) else {
            return crypto::verify_tls12_signature(message, own, signed, &self.algorithms);
        };
        let schemes = self.algorithms.mapping.iter();
        let mut algorithms = schemes
            .filter(|(scheme, _)| *scheme == signed.scheme)
            .flat_map(|(_, algorithms)| algorithms.iter());
        match algorithms.any(|&algorithm| has_signed(&own, algorithm, message, signed.signature()))
        {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(own).ok_or(CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl Verifier {
    /// Goes from signature to signature, through authorities that the server sent, to a trusted one.
    fn follow_chain(
        &self,
        own: &Certificate,
        sent: &[CertificateDer<'_>],
        trusted: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        let parse = |all: &[CertificateDer<'_>]| {
            Vec::from_iter(all.iter().filter_map(|der| Certificate::from_der(der).ok()))
        };
        let (sent, trusted, mut child) = (parse(sent), parse(trusted), own);
        for below in 0..LONGEST_CHAIN {
            check_dates(child, now)?;
            let is_issuer =
                |parent: &&Certificate| may_issue(parent, below) && self.has_issued(parent, child);
            if trusted.iter().any(|root| is_issuer(&root)) {
                return Ok(());
            }
            // A certificate that does not say that it is an authority is one only by being listed.
            let mut authorities = sent.iter().filter(|it| has::<BasicConstraints>(it));
            child = authorities
                .find(is_issuer)
                .ok_or(CertificateError::UnknownIssuer)?;
        }
        Err(CertificateError::UnknownIssuer)
    }

    fn has_issued(&self, parent: &Certificate, child: &Certificate) -> bool {
        let body = &child.tbs_certificate;
        let (Ok(message), Some(signature)) = (body.to_der(), child.signature.as_bytes()) else {
            return false;
        };
        body.issuer == parent.tbs_certificate.subject
            && self.algorithms.all.iter().any(|&algorithm| {
                is_algorithm(&body.signature, &algorithm.signature_alg_id())
                    && has_signed(parent, algorithm, &message, signature)
            })
    }
}

/// The `SubjectPublicKeyInfo` of a certificate of any version.
pub(super) fn public_key(der: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let body = Certificate::from_der(der).ok()?.tbs_certificate;
    body.subject_public_key_info.to_der().ok()
}

fn version_1(der: &CertificateDer<'_>) -> Option<Certificate> {
    let parsed = Certificate::from_der(der).ok()?;
    let body = &parsed.tbs_certificate;
    (body.version == Version::V1 && body.extensions.is_none()).then_some(parsed)
}

fn has<T: AssociatedOid>(certificate: &Certificate) -> bool {
    let mut extensions = certificate.tbs_certificate.extensions.iter().flatten();
    extensions.any(|extension| extension.extn_id == T::OID)
}

/// Whether it may sign a chain that has this many authorities below it. One with limits that are
/// not checked here may not.
fn may_issue(authority: &Certificate, below: u8) -> bool {
    let body = &authority.tbs_certificate;
    let (Ok(role), Ok(usage)) = (body.get::<BasicConstraints>(), body.get::<KeyUsage>()) else {
        return false;
    };
    let checked = [BasicConstraints::OID, KeyUsage::OID];
    let mut extensions = body.extensions.iter().flatten();
    role.is_none_or(|(_, role)| role.ca && role.path_len_constraint.is_none_or(|n| below <= n))
        && usage.is_none_or(|(_, usage)| usage.key_cert_sign())
        && !has::<NameConstraints>(authority)
        && !has::<ExtendedKeyUsage>(authority)
        && extensions.all(|extension| !extension.critical || checked.contains(&extension.extn_id))
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let dates = &certificate.tbs_certificate.validity;
    if now.as_secs() < dates.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > dates.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

fn has_signed(
    signer: &Certificate,
    algorithm: &dyn SignatureVerificationAlgorithm,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = &signer.tbs_certificate.subject_public_key_info;
    let verifies = |key| algorithm.verify_signature(key, message, signature).is_ok();
    is_algorithm(&key.algorithm, &algorithm.public_key_alg_id())
        && key.subject_public_key.as_bytes().is_some_and(verifies)
}

fn is_algorithm(named: &AlgorithmIdentifierOwned, contents: &[u8]) -> bool {
    let mut encoded = Vec::new();
    named.encode_value(&mut encoded).is_ok() && encoded == contents
}

/// Whether the subject's first common name is the host. A leading `*` stands for one label.
fn is_subject(certificate: &Certificate, host: &str) -> bool {
    let parts = certificate.tbs_certificate.subject.0.iter();
    let mut attributes = parts.flat_map(|part| part.0.iter());
    let Some(name) = attributes.find(|attribute| attribute.oid == rfc4519::CN) else {
        return false;
    };
    match (name.value.value(), host.split_once('.')) {
        ([b'*', b'.', domain @ ..], Some((_, rest))) => {
            domain.eq_ignore_ascii_case(rest.as_bytes())
        }
        (name, _) => name.eq_ignore_ascii_case(host.as_bytes()),
    }
}
