//! Reads and checks the certificates of mutual TLS.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, RootCertStore, SignatureScheme};

const REMEDY: &str = "make it with `-addext basicConstraints=CA:FALSE`, as the manual's page on security shows";

/// The certificates in the file at `path`, of which there is at least one.
pub fn read_certificates(role: &str, path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(certificates) if certificates.is_empty() => Err(unusable(role, path, "it holds no PEM certificate")),
        read => read.map_err(|error| unusable(role, path, error)),
    }
}

/// The error for a file that cannot serve in its `role`.
pub fn unusable(role: &str, path: &Path, why: impl Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, format!("cannot use {} as the TLS {role}: {why}", path.display()))
}

/// Looks for faults in this end's own certificates for which any peer would refuse them, whatever its authorities.
pub fn check_own_chain(chain: &[CertificateDer<'_>]) -> Result<(), String> {
    // rustls passes these errors on from its verifier, with no variant of its own to match.
    let is = |error: &rustls::Error, name: &str| format!("{error:?}").contains(name);
    for (index, certificate) in chain.iter().enumerate() {
        let parsed =
            ParsedCertificate::try_from(certificate).map_err(|error| match is(&error, "UnsupportedCertVersion") {
                true => format!("it holds an X.509 version 1 certificate, and version 3 is needed; {REMEDY}"),
                false => error.to_string(),
            })?;
        // With no authority this always fails, but it first checks what does not depend on the issuer.
        let verify =
            || verify_server_cert_signed_by_trust_anchor(&parsed, &RootCertStore::empty(), &[], UnixTime::now(), &[]);
        if index == 0 && verify().is_err_and(|error| is(&error, "CaUsedAsEndEntity")) {
            return Err(format!(
                "it is marked as an authority's, as OpenSSL marks a self-signed one by default; {REMEDY}"
            ));
        }
    }
    Ok(())
}

/// Makes every check on a server's certificate but that of its name.
#[derive(Debug)]
pub struct AnyName {
    pub roots: Arc<RootCertStore>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let certificate = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&certificate, &self.roots, intermediates, now, self.algorithms.all)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
