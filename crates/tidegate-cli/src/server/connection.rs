//! One client connection, from the TLS handshake to the drain.

use std::{net::IpAddr, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::Lifecycle;
use crate::net::{IdleTimeout, ServerTls};

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const MAX_HEAD_BYTES: usize = 64 << 10;
pub(crate) const MAX_STREAMS: u32 = 256;
/// A client that has only just connected has a request on its way, which a drain should not cut.
const FIRST_REQUEST_GRACE: Duration = Duration::from_millis(500);

/// A connection, with or without TLS.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

/// What is spoken on a port.
pub(crate) trait Protocol: Send + Sync + 'static {
    /// For the log.
    const NAME: &'static str;

    /// Serves one connection. Once `draining` is ready, it takes no new requests.
    fn speak(
        self: &Arc<Self>,
        stream: impl Stream,
        caller: Caller,
        draining: impl Future<Output = ()> + Send,
    ) -> impl Future<Output = ()> + Send;
}

/// The other end of a connection.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) ip: IpAddr,
    pub(crate) uses_tls: bool,
    /// It showed a certificate, and the handshake verified it.
    pub(crate) has_certificate: bool,
}

/// One worker's share of a port.
pub(super) struct Port<P> {
    protocol: Arc<P>,
    tls: Option<Arc<ServerTls>>,

    idle_timeout: Duration,
    draining: CancellationToken,
}

impl<P: Protocol> Port<P> {
    pub(super) fn new(
        protocol: P,
        tls: Option<Arc<ServerTls>>,
        idle_timeout: Duration,
        lifecycle: &Lifecycle,
    ) -> Self {
        // Every connection polls this, so each worker gets a token, and a lock, of its own.
        Self {
            protocol: Arc::new(protocol),
            tls,
            idle_timeout,
            draining: lifecycle.draining.child_token(),
        }
    }

    /// A connection that fails is the client's affair, and a log line each would feed a flood.
    pub(super) async fn serve(self: Arc<Self>, stream: std::net::TcpStream, ip: IpAddr) {
        let Ok(stream) = stream.set_nodelay(true).and_then(|()| TcpStream::from_std(stream)) else {
            return;
        };
        let stream = IdleTimeout::new(stream, self.idle_timeout);
        let mut caller =
            Caller { ip: ip.to_canonical(), uses_tls: self.tls.is_some(), has_certificate: false };
        let Some(tls) = &self.tls else {
            return self.speak(stream, caller).await;
        };
        // Boxed, so that plain connections do not carry the room for TLS.
        let secured = Box::pin(async {
            if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.acceptor().accept(stream)).await
            {
                caller.has_certificate = stream.get_ref().1.peer_certificates().is_some();
                self.speak(stream, caller).await;
            }
        });
        secured.await;
    }

    async fn speak(&self, stream: impl Stream, caller: Caller) {
        let grace_ends = Instant::now() + FIRST_REQUEST_GRACE;
        let draining = async {
            self.draining.cancelled().await;
            sleep_until(grace_ends).await;
        };
        self.protocol.speak(stream, caller, draining).await;
    }
}
