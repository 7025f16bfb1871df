//! Decides which names a Redis server's certificate may have.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, Error, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::settings::RedisSettings;

/// Some managed Clusters announce their nodes by IP address, and certify only the service's name.
/// So a node that is reached by its address may instead be certified for a host name in the URL.
/// Every check is still made by the standard verifier.
#[derive(Debug)]
pub(super) struct NodeVerifier {
    standard: Arc<WebPkiServerVerifier>,
    cluster_names: Vec<ServerName<'static>>,
}

impl NodeVerifier {
    pub(super) fn new(standard: Arc<WebPkiServerVerifier>, settings: &RedisSettings) -> Self {
        // A Sentinel's name says nothing about the primary, which is another service.
        let seeds = if settings.sentinel.is_none() { &settings.seeds[..] } else { &[] };
        let cluster_names = seeds
            .iter()
            .filter_map(|seed| ServerName::try_from(seed.0.clone()).ok())
            .filter(|name| matches!(name, ServerName::DnsName(_)))
            .collect();
        Self { standard, cluster_names }
    }
}

impl ServerCertVerifier for NodeVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verify = |name: &ServerName<'_>| {
            self.standard.verify_server_cert(certificate, intermediates, name, ocsp, now)
        };
        let verdict = verify(host);
        if verdict.is_ok() || !matches!(host, ServerName::IpAddress(_)) {
            return verdict;
        }
        self.cluster_names.iter().map(verify).find(Result::is_ok).unwrap_or(verdict)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}
