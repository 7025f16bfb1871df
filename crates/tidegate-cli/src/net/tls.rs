//! The certificates of our own ports.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use arc_swap::ArcSwap;
use rustls::ServerConfig;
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
    let mut config = tidegate::tls::server_config(certificate, key, client_authorities)?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}
