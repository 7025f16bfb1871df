//! TLS settings from PEM files.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio_rustls::TlsAcceptor;

/// A port's certificate, which can be renewed while the port is open.
pub(crate) struct ServerTls {
    certificate: PathBuf,
    key: PathBuf,
    client_authorities: Option<PathBuf>,
    config: ArcSwap<ServerConfig>,
}

impl ServerTls {
    pub(crate) fn from_flags(
        certificate: Option<PathBuf>,
        key: Option<PathBuf>,
        client_authorities: Option<PathBuf>,
    ) -> anyhow::Result<Option<Arc<Self>>> {
        let Some((certificate, key)) = certificate.zip(key) else { return Ok(None) };
        let config = ArcSwap::from_pointee(server_config(
            &certificate,
            &key,
            client_authorities.as_deref(),
        )?);
        Ok(Some(Arc::new(Self { certificate, key, client_authorities, config })))
    }

    pub(crate) fn files(&self) -> Vec<PathBuf> {
        [&self.certificate, &self.key]
            .into_iter()
            .chain(&self.client_authorities)
            .cloned()
            .collect()
    }

    pub(crate) fn reload(&self) -> anyhow::Result<()> {
        let config =
            server_config(&self.certificate, &self.key, self.client_authorities.as_deref())?;
        self.config.store(Arc::new(config));
        Ok(())
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.config.load_full().into()
    }
}

fn server_config(
    certificate: &Path,
    key: &Path,
    client_authorities: Option<&Path>,
) -> anyhow::Result<ServerConfig> {
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = match client_authorities {
        // A caller with no certificate gets as far as the health checks, since probes have none.
        Some(path) => builder.with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(authorities(path)?.into(), provider())
                .allow_unauthenticated()
                .build()?,
        ),
        None => builder.with_no_client_auth(),
    };
    let private = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read a PEM key from {}", key.display()))?;
    let mut config = builder
        .with_single_cert(certificates(certificate)?, private)
        .with_context(|| format!("cannot use {} with {}", certificate.display(), key.display()))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

/// Trusts the authorities in a file, or else the system's.
pub(super) fn client_config(trusted: Option<&Path>) -> anyhow::Result<ClientConfig> {
    let roots = match trusted {
        Some(path) => authorities(path)?,
        None => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            ensure!(
                !roots.is_empty(),
                "this system has no certificate authorities; install some, or set SSL_CERT_FILE"
            );
            roots
        }
    };
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

fn authorities(path: &Path) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots
            .add(certificate)
            .with_context(|| format!("cannot trust a certificate in {}", path.display()))?;
    }
    Ok(roots)
}

fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read PEM certificates from {}", path.display()))?;
    ensure!(!chain.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(chain)
}
