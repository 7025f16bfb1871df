//! TLS settings from PEM files, for Redis and for the `tidegate` command's ports.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{
        CertificateDer, PrivateKeyDer,
        pem::{self, PemObject},
    },
    server::WebPkiClientVerifier,
};

/// A certificate or key that cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TlsError {
    /// A file is missing, or holds no PEM of the kind wanted.
    #[error("cannot read PEM from {0}: {1}")]
    Unreadable(PathBuf, pem::Error),
    /// The certificates were read, but do not work, or not with the key.
    #[error("cannot use the certificate: {0}")]
    Unusable(#[from] rustls::Error),
    /// There is nobody to trust.
    #[error("no certificate authorities were found; install the system's, or set SSL_CERT_FILE")]
    NoAuthorities,
}

/// Trusts the authorities in a file, or else the system's. `identity` is a certificate and its key.
pub fn client_config(
    trusted: Option<&Path>,
    identity: Option<(&Path, &Path)>,
) -> Result<ClientConfig, TlsError> {
    client_config_with(server_verifier(trusted)?, identity)
}

/// The standard checks of a server's certificate, against the authorities in a file or the system's.
pub(crate) fn server_verifier(
    trusted: Option<&Path>,
) -> Result<Arc<WebPkiServerVerifier>, TlsError> {
    WebPkiServerVerifier::builder_with_provider(authorities(trusted)?.into(), provider())
        .build()
        .map_err(|_| TlsError::NoAuthorities)
}

pub(crate) fn client_config_with(
    verifier: Arc<dyn ServerCertVerifier>,
    identity: Option<(&Path, &Path)>,
) -> Result<ClientConfig, TlsError> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
    Ok(match identity {
        Some((certificate, key)) => {
            builder.with_client_auth_cert(certificates(certificate)?, private_key(key)?)?
        }
        None => builder.with_no_client_auth(),
    })
}

/// With `client_authorities`, a client's certificate is verified if it shows one. One that shows
/// none still connects, as health probes must, so check for it before serving anything else.
pub fn server_config(
    certificate: &Path,
    key: &Path,
    client_authorities: Option<&Path>,
) -> Result<ServerConfig, TlsError> {
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = match client_authorities {
        Some(_) => {
            let verifier = WebPkiClientVerifier::builder_with_provider(
                authorities(client_authorities)?.into(),
                provider(),
            );
            builder.with_client_cert_verifier(
                verifier.allow_unauthenticated().build().map_err(|_| TlsError::NoAuthorities)?,
            )
        }
        None => builder.with_no_client_auth(),
    };
    let key = private_key(key)?;
    Ok(builder.with_single_cert(certificates(certificate)?, key)?)
}

fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

fn authorities(file: Option<&Path>) -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(
        file.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), certificates)?,
    );
    if roots.is_empty() { Err(TlsError::NoAuthorities) } else { Ok(roots) }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let chain =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain
        .and_then(|chain| if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) });
    chain.map_err(|error| TlsError::Unreadable(path.to_owned(), error))
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, TlsError> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| TlsError::Unreadable(path.to_owned(), error))
}
