//! One client connection, from its first bytes to the drain.

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::HeaderMap;
use tidegate::Engine;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Lifecycle, http::LAST_REQUEST_GRACE};
use crate::{
    log_throttle::LogThrottle,
    net::{
        ClientSocket, SEND_BUFFER_BYTES, STREAM_WINDOW, ServerTls, SocketWatch, Timeouts,
        read_proxy_header,
    },
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Also how long an HTTP/1 connection may wait between requests. It is above the 60 seconds for
/// which nginx and most load balancers keep theirs, so that they close first.
pub(super) const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
pub(super) const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 256;

/// A connection, with or without TLS.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

/// What is spoken on a port.
pub(crate) trait Protocol: Send + Sync + 'static {
    /// For the log.
    const NAME: &'static str;
    const SCHEME: &'static str = "http";
    /// False for a port that the public reaches, whose floods must leave memory for the others.
    const MAY_USE_RESERVE: bool = true;
    /// What a connection over the limit is sent before it is closed.
    const WHEN_FULL: &'static str = "";

    /// Serves one connection. Once `draining` is ready, it takes no new requests.
    fn speak(
        self: &Arc<Self>,
        connection: Connection<impl Stream>,
        draining: impl Future<Output = ()> + Send,
    ) -> impl Future<Output = ()> + Send;
}

/// A connection that is ready for its first request.
pub(crate) struct Connection<S> {
    pub(crate) stream: S,
    pub(crate) caller: Caller,
    pub(super) is_http2: bool,
    pub(super) socket: SocketWatch,
    pub(super) send_timeout: Duration,
}

/// The other end of a connection.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) ip: IpAddr,
    pub(crate) uses_tls: bool,
    /// It showed a certificate, and the handshake verified it.
    pub(crate) has_certificate: bool,
}

/// What comes before the first request on a port's connections.
#[derive(Clone, Default)]
pub(crate) struct Transport {
    /// If set, a PROXY header comes first, from one of this engine's `trusted_proxies`.
    pub(crate) proxy_protocol: Option<Arc<Engine>>,
    pub(crate) tls: Option<Arc<ServerTls>>,
}

impl From<Option<Arc<ServerTls>>> for Transport {
    fn from(tls: Option<Arc<ServerTls>>) -> Self {
        Self { proxy_protocol: None, tls }
    }
}

/// One worker's share of a port.
pub(super) struct Port<P> {
    protocol: Arc<P>,
    pub(super) transport: Transport,
    idle_timeout: Duration,
    send_timeout: Duration,
    draining: CancellationToken,
    complaints: LogThrottle,
}

impl<P: Protocol> Port<P> {
    pub(super) fn new(
        protocol: P,
        transport: Transport,
        (idle_timeout, send_timeout): (Duration, Duration),
        lifecycle: &Lifecycle,
    ) -> Self {
        Self {
            protocol: Arc::new(protocol),
            transport,
            idle_timeout,
            send_timeout,
            // Every connection polls this, so each worker gets a token, and a lock, of its own.
            draining: lifecycle.draining.child_token(),
            complaints: LogThrottle::default(),
        }
    }

    /// A connection that fails is the client's affair, and a log line each would feed a flood.
    pub(super) async fn serve(&self, mut client: ClientSocket, peer: IpAddr) -> io::Result<()> {
        let drained = async {
            self.draining.cancelled().await;
            sleep(LAST_REQUEST_GRACE).await;
        };
        let first_bytes = self.read_first_bytes(&mut client, peer.to_canonical());
        let (ip, is_http2) = tokio::select! {
            read = timeout(HEAD_TIMEOUT.min(self.idle_timeout), first_bytes) => read??,
            () = drained => return Ok(()),
        };
        let (socket, send_timeout) = (client.watch()?, self.send_timeout);
        let stream = Timeouts::new(client, self.idle_timeout, send_timeout);
        let mut caller =
            Caller { ip, uses_tls: self.transport.tls.is_some(), has_certificate: false };
        let Some(tls) = &self.transport.tls else {
            self.speak(Connection { stream, caller, is_http2, socket, send_timeout }).await;
            return Ok(());
        };
        // Boxed, so that plain connections do not carry the room for TLS.
        let secured = Box::pin(async {
            let stream = timeout(HANDSHAKE_TIMEOUT, tls.acceptor().accept(stream)).await??;
            caller.has_certificate = stream.get_ref().1.peer_certificates().is_some();
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            self.speak(Connection { stream, caller, is_http2, socket, send_timeout }).await;
            Ok(())
        });
        secured.await
    }

    /// Returns the client's address, and whether it speaks HTTP/2 without TLS.
    async fn read_first_bytes(
        &self,
        client: &mut ClientSocket,
        peer: IpAddr,
    ) -> io::Result<(IpAddr, bool)> {
        const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
        let mut ip = peer;
        if let Some(engine) = &self.transport.proxy_protocol {
            if !engine.trusts_proxy(peer) {
                self.complain(peer, "is not in `trusted_proxies`");
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            let header = read_proxy_header(client).await;
            if header.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidData) {
                self.complain(peer, "sent no valid PROXY header");
            }
            ip = header?.unwrap_or(peer);
        }
        if self.transport.tls.is_some() {
            return Ok((ip, false));
        }
        let is_http2 = |start: &[u8]| {
            let is_undecided =
                start.len() < HTTP2_PREFACE.len() && HTTP2_PREFACE.starts_with(start);
            (!is_undecided).then(|| start.starts_with(HTTP2_PREFACE))
        };
        Ok((ip, client.peek(is_http2).await?))
    }

    fn complain(&self, peer: IpAddr, why: &str) {
        if self.complaints.is_due(Duration::from_secs(60)) {
            tracing::warn!("with --proxy-protocol, a connection was closed because {peer} {why}");
        }
    }

    async fn speak(&self, connection: Connection<impl Stream>) {
        self.protocol.speak(connection, self.draining.cancelled()).await;
    }
}

pub(crate) async fn accept_http2<S: Stream>(stream: S) -> Option<h2::server::Connection<S, Bytes>> {
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_send_buffer_size(SEND_BUFFER_BYTES)
        // With a whole window for every stream, uploads that wait in a queue cannot starve those that run.
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * (MAX_STREAMS + 1))
        .handshake(stream);
    timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?.ok()
}

/// What an HTTP/2 stream with these headers takes, with the request that it waits for or runs.
#[inline]
pub(crate) fn stream_bytes(headers: &HeaderMap) -> usize {
    const BESIDES_HEADERS: usize = 24 << 10;
    const FOR_EACH_HEADER: usize = 256;
    BESIDES_HEADERS + headers.values().map(|value| FOR_EACH_HEADER + value.len()).sum::<usize>()
}
