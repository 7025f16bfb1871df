//! One client connection, from the TLS handshake to the drain.

use std::{
    io::{Read, Write},
    net::{IpAddr, Shutdown},
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::Lifecycle;
use crate::net::{IdleTimeout, ServerTls};

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const MAX_HEAD_BYTES: usize = 64 << 10;
pub(crate) const MAX_STREAMS: u32 = 256;

/// A connection, with or without TLS.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

/// What is spoken on a port.
pub(crate) trait Protocol: Send + Sync + 'static {
    /// For the log.
    const NAME: &'static str;
    /// What a connection over the limit is sent before it is closed.
    const WHEN_FULL: &'static str = "";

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
    pub(super) async fn serve(
        self: Arc<Self>,
        stream: std::net::TcpStream,
        ip: IpAddr,
        place: OwnedSemaphorePermit,
    ) {
        let Ok(stream) = stream.set_nodelay(true).and_then(|()| TcpStream::from_std(stream)) else {
            return;
        };
        let stream = IdleTimeout::new(stream, self.idle_timeout).holding(place);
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
        self.protocol.speak(stream, caller, self.draining.cancelled()).await;
    }

    /// Without TLS, the client can be told why.
    pub(super) fn turn_away(&self, mut stream: std::net::TcpStream) {
        if self.tls.is_none() {
            let _ = stream.write_all(P::WHEN_FULL.as_bytes());
            // Closing with a request unread would reset the connection, and the answer with it.
            let _ = stream.shutdown(Shutdown::Write).and_then(|()| stream.read(&mut [0; 4_096]));
        }
    }
}
