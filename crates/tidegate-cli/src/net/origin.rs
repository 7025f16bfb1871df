//! Opening HTTP connections to one server.

use std::{error::Error, io, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::{
    Uri,
    uri::{Authority, Scheme},
};
use http_body_util::{BodyExt, Limited};
use hyper::{
    body::Body,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

/// The least that the HTTP/2 standard asks a server to allow.
pub(crate) const STREAMS_PER_CONNECTION: usize = 100;
const STREAM_WINDOW: u32 = 512 << 10;

/// A server that we call: the proxy's backend, a publisher of keys, or an admin port.
pub(crate) struct Origin {
    pub(crate) authority: Authority,
    host: String,
    port: u16,
    transport: Transport,
    connect_timeout: Duration,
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
    Http2(http2::SendRequest<B>),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error("no connection within {0:?}")]
    TimedOut(Duration),
    #[error(transparent)]
    Socket(#[from] io::Error),
    #[error(transparent)]
    Handshake(#[from] hyper::Error),
}

impl Origin {
    /// From `--upstream`. Errors do not repeat the URL, which may hold a password.
    pub(crate) fn of_upstream(
        url: &str,
        trusted: Option<&Path>,
        connect_timeout: Duration,
    ) -> anyhow::Result<Self> {
        let url: Uri = url.parse().context("write a URL like http://127.0.0.1:3000")?;
        let origin = Self::new(&url, trusted, connect_timeout)?;
        ensure!(
            url.path() == "/" && url.query().is_none(),
            "requests keep their own path, so leave the path out of the URL"
        );
        ensure!(
            trusted.is_none() || origin.scheme() == Scheme::HTTPS,
            "--upstream-ca needs an https:// URL"
        );
        Ok(origin)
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
        Ok(Self { authority: authority.clone(), host, port, transport, connect_timeout })
    }

    /// One request, on a connection of its own. An answer longer than `most` bytes is an error.
    pub(crate) async fn exchange(
        &self,
        request: http::request::Builder,
        body: String,
        most: usize,
        patience: Duration,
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
        tokio::time::timeout(patience, exchange).await.context("no answer in time")?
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
            let stream = TcpStream::connect((self.host.as_str(), self.port)).await?;
            stream.set_nodelay(true)?;
            let Transport::Tls { name, any, http1_only } = &self.transport else {
                return handshake(stream, wanted == Protocols::Http2).await;
            };
            let connector = if wanted == Protocols::Http1 { http1_only } else { any };
            let stream = connector.connect(name.clone(), stream).await?;
            let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            handshake(stream, http2).await
        };
        let timed_out = ConnectError::TimedOut(self.connect_timeout);
        tokio::time::timeout(self.connect_timeout, connecting).await.unwrap_or(Err(timed_out))
    }
}

/// A connection's failure reaches whoever is using it, so its task has nothing to report.
async fn handshake<B>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    http2: bool,
) -> Result<Sender<B>, ConnectError>
where
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + Unpin + 'static,
{
    let stream = TokioIo::new(stream);
    if http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        // Finds a connection that died in silence. gRPC servers hang up on more frequent pings.
        builder.timer(TokioTimer::new()).keep_alive_interval(Duration::from_secs(300));
        // With a window for every stream, a client that stops reading holds up nobody else.
        builder
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW * (STREAMS_PER_CONNECTION as u32 + 1));
        let (sender, connection) = builder.handshake(stream).await?;
        tokio::spawn(connection);
        Ok(Sender::Http2(sender))
    } else {
        let (sender, connection) = http1::Builder::new().writev(false).handshake(stream).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Sender::Http1(sender))
    }
}
