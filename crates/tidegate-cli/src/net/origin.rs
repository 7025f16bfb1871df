//! Opening HTTP connections to one server.

use std::{
    error::Error,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::{
    Uri,
    uri::{Authority, Scheme},
};
use http_body_util::{BodyExt, Limited};
use hyper::{body::Body, client::conn::http1};
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, proxy::Tunnel},
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioIo,
};
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tokio_rustls::TlsConnector;
use tower::ServiceExt;

use super::{HttpError, SEND_BUFFER_BYTES, STREAM_WINDOW, as_tcp, early_answer::EarlyAnswers};

/// The least that the HTTP/2 standard asks a server to allow.
pub(crate) const STREAMS_PER_CONNECTION: usize = 100;
const MAX_RESPONSE_HEAD_BYTES: usize = 64 << 10;
const MAX_RESPONSE_HEADERS: usize = 512;
/// After this long in silence, TCP checks that the server is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// A server that we call: the proxy's backend, a publisher of keys, or an admin port.
pub(crate) struct Origin {
    pub(crate) authority: Authority,
    host: String,
    port: u16,
    /// If it is set, this is connected to in place of the host and port.
    unix_socket: Option<PathBuf>,
    transport: Transport,
    connect_timeout: Duration,
    forward_proxy: Option<Intercept>,
}

enum Transport {
    Plain { http2: bool },
    Tls { name: ServerName<'static>, any: TlsConnector, http1_only: TlsConnector },
}

/// Which versions of HTTP a request can travel over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocols {
    Any,
    /// An upgrade.
    Http1,
    /// gRPC.
    Http2,
}

pub(crate) enum Sender<B> {
    Http1(http1::SendRequest<B>),
    Http2(h2::client::SendRequest<Bytes>),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error("no connection within {0:?}")]
    TimedOut(Duration),
    #[error(transparent)]
    Socket(#[from] io::Error),
    #[error(transparent)]
    Handshake(#[from] HttpError),
}

impl Origin {
    /// From `--upstream`. Errors do not repeat the URL, which may hold a password.
    pub(crate) fn of_upstream(
        url: &str,
        trusted: Option<&Path>,
        connect_timeout: Duration,
    ) -> anyhow::Result<Self> {
        let (url, unix_socket) = match url.strip_prefix("unix:") {
            Some(path) => ("http://localhost", Some(path.into())),
            None => (url, None),
        };
        let url: Uri =
            url.parse().context("write unix:PATH, or a URL like http://127.0.0.1:3000")?;
        let origin = Self::new(&url, trusted, connect_timeout)?;
        ensure!(
            url.path() == "/" && url.query().is_none(),
            "requests keep their own path, so leave the path out of the URL"
        );
        ensure!(
            trusted.is_none() || origin.scheme() == Scheme::HTTPS,
            "--upstream-ca needs an https:// URL"
        );
        Ok(Self { unix_socket, ..origin })
    }

    pub(crate) fn new(
        url: &Uri,
        trusted: Option<&Path>,
        connect_timeout: Duration,
    ) -> anyhow::Result<Self> {
        let (Some(scheme), Some(authority)) = (url.scheme_str(), url.authority()) else {
            bail!("the URL must start with http://, https:// or h2c://");
        };
        ensure!(
            !authority.as_str().contains('@'),
            "a user and password in the URL are not supported"
        );
        ensure!(
            authority.port().is_some() || authority.as_str() == authority.host(),
            "the URL's port is not a number from 0 to 65535"
        );
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let (transport, default_port) = match scheme {
            "http" => (Transport::Plain { http2: false }, 80),
            "h2c" => (Transport::Plain { http2: true }, 80),
            "https" => {
                let mut config = tidegate::tls::client_config(trusted, None)?;
                config.alpn_protocols = vec![b"http/1.1".to_vec()];
                let http1_only = Arc::new(config.clone()).into();
                config.alpn_protocols.insert(0, b"h2".to_vec());
                let name = ServerName::try_from(host.clone())?;
                (Transport::Tls { name, any: Arc::new(config).into(), http1_only }, 443)
            }
            _ => bail!("the URL must start with http://, https:// or h2c://"),
        };
        let port = authority.port_u16().unwrap_or(default_port);
        Ok(Self {
            authority: authority.clone(),
            host,
            port,
            unix_socket: None,
            transport,
            connect_timeout,
            forward_proxy: None,
        })
    }

    pub(crate) fn on_unix_socket(self, path: PathBuf) -> Self {
        Self { unix_socket: Some(path), ..self }
    }

    /// Has an `https://` server reached through `HTTPS_PROXY`, unless `NO_PROXY` names it.
    pub(crate) fn through_system_proxy(mut self) -> anyhow::Result<Self> {
        if self.scheme() == Scheme::HTTPS {
            self.forward_proxy = Matcher::from_env().intercept(&self.url()?);
        }
        let scheme = self.forward_proxy.as_ref().and_then(|proxy| proxy.uri().scheme_str());
        ensure!(matches!(scheme, None | Some("http")), "HTTPS_PROXY must be an http:// URL");
        Ok(self)
    }

    fn url(&self) -> http::Result<Uri> {
        Uri::builder()
            .scheme(self.scheme())
            .authority(self.authority.clone())
            .path_and_query("/")
            .build()
    }

    async fn open_socket(&self) -> io::Result<TcpStream> {
        if let Some(path) = &self.unix_socket {
            return as_tcp(UnixStream::connect(path).await?);
        }
        let stream = self.open_tcp().await?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
        Ok(stream)
    }

    async fn open_tcp(&self) -> io::Result<TcpStream> {
        let Some(proxy) = &self.forward_proxy else {
            return TcpStream::connect((self.host.as_str(), self.port)).await;
        };
        let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        let stream = tunnel.oneshot(self.url().map_err(io::Error::other)?).await;
        let failed = |error| io::Error::other(format!("through HTTPS_PROXY: {error}"));
        Ok(stream.map_err(failed)?.into_inner())
    }

    /// One request, on a connection of its own. An answer longer than `most` bytes is an error.
    pub(crate) async fn exchange(
        &self,
        request: http::request::Builder,
        body: String,
        most: usize,
        timeout: Duration,
    ) -> anyhow::Result<(http::StatusCode, bytes::Bytes)> {
        let exchange = async {
            let Sender::Http1(mut sender) = self.connect(Protocols::Http1).await? else {
                bail!("the server does not speak HTTP/1.1");
            };
            let request = request
                .header("host", self.authority.as_str())
                .header("user-agent", concat!("tidegate/", env!("CARGO_PKG_VERSION")));
            let (head, body) = sender.send_request(request.body(body)?).await?.into_parts();
            let body =
                Limited::new(body, most).collect().await.map_err(|error| anyhow::anyhow!(error))?;
            Ok((head.status, body.to_bytes()))
        };
        tokio::time::timeout(timeout, exchange).await.context("no answer in time")?
    }

    pub(crate) fn scheme(&self) -> Scheme {
        if matches!(self.transport, Transport::Tls { .. }) { Scheme::HTTPS } else { Scheme::HTTP }
    }

    /// Narrows a request's choice to what this server is known to speak. Without TLS there is no
    /// way to ask it.
    pub(crate) fn narrow(&self, wanted: Protocols) -> Protocols {
        match (&self.transport, wanted) {
            (Transport::Plain { http2: true }, Protocols::Any) => Protocols::Http2,
            (Transport::Plain { http2: false }, Protocols::Any) => Protocols::Http1,
            _ => wanted,
        }
    }

    pub(crate) async fn connect<B>(&self, wanted: Protocols) -> Result<Sender<B>, ConnectError>
    where
        B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + Unpin + 'static,
    {
        let wanted = self.narrow(wanted);
        let connecting = async {
            let stream = EarlyAnswers(self.open_socket().await?);
            let Transport::Tls { name, any, http1_only } = &self.transport else {
                return Ok(handshake(stream, wanted == Protocols::Http2).await?);
            };
            let connector = if wanted == Protocols::Http1 { http1_only } else { any };
            let stream = connector.connect(name.clone(), stream).await?;
            let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            Ok(handshake(stream, http2).await?)
        };
        let timed_out = ConnectError::TimedOut(self.connect_timeout);
        tokio::time::timeout(self.connect_timeout, connecting).await.unwrap_or(Err(timed_out))
    }
}

/// A connection's failure reaches whoever is using it, so its task has nothing to report.
async fn handshake<B>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    http2: bool,
) -> Result<Sender<B>, HttpError>
where
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + Unpin + 'static,
{
    if http2 {
        let (sender, connection) = h2::client::Builder::new()
            .enable_push(false)
            .max_header_list_size(MAX_RESPONSE_HEAD_BYTES as u32)
            .max_send_buffer_size(SEND_BUFFER_BYTES)
            .initial_max_send_streams(STREAMS_PER_CONNECTION)
            // With a window for every stream, a client that stops reading holds up nobody else.
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW * (STREAMS_PER_CONNECTION as u32 + 1))
            .handshake(stream)
            .await?;
        tokio::spawn(connection);
        Ok(Sender::Http2(sender))
    } else {
        let (sender, connection) = http1::Builder::new()
            .writev(false)
            .max_buf_size(MAX_RESPONSE_HEAD_BYTES)
            .max_headers(MAX_RESPONSE_HEADERS)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Sender::Http1(sender))
    }
}
