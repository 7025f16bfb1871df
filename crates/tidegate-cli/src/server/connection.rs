//! One client connection, from the TLS handshake to the drain.

use std::{convert::Infallible, error::Error, net::IpAddr, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use hyper::{
    body::{Body, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::Lifecycle;
use crate::net::{IdleTimeout, ServerTls};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Also how long an HTTP/1 connection may wait between requests. It is above the 60 seconds for
/// which nginx and most load balancers keep theirs, so that they close first.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 256;
/// A client that has only just connected has a request on its way, which a drain should not cut.
const FIRST_REQUEST_GRACE: Duration = Duration::from_millis(500);

/// What a port answers.
pub(crate) trait Door: Send + Sync + 'static {
    /// For the log.
    const NAME: &'static str;
    type Body: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static;

    fn answer(
        &self,
        request: Request<Incoming>,
        caller: Caller,
    ) -> impl Future<Output = Response<Self::Body>> + Send;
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
pub(super) struct Port<D> {
    door: D,
    tls: Option<Arc<ServerTls>>,
    http: auto::Builder<TokioExecutor>,
    idle_timeout: Duration,
    draining: CancellationToken,
}

impl<D: Door> Port<D> {
    pub(super) fn new(
        door: D,
        tls: Option<Arc<ServerTls>>,
        idle_timeout: Duration,
        lifecycle: &Lifecycle,
    ) -> Self {
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES);
        http.http2()
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES as u32);
        // Every connection polls this, so each worker gets a token, and a lock, of its own.
        Self { door, tls, http, idle_timeout, draining: lifecycle.draining.child_token() }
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
            return self.speak_http(stream, caller).await;
        };
        // Boxed, so that plain connections do not carry the room for TLS.
        let secured = Box::pin(async {
            if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.acceptor().accept(stream)).await
            {
                caller.has_certificate = stream.get_ref().1.peer_certificates().is_some();
                self.speak_http(stream, caller).await;
            }
        });
        secured.await;
    }

    async fn speak_http(
        self: &Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        caller: Caller,
    ) {
        let grace_ends = Instant::now() + FIRST_REQUEST_GRACE;
        let service = service_fn(|request| {
            let port = self.clone();
            async move { Ok::<_, Infallible>(port.door.answer(request, caller).await) }
        });
        let mut connection =
            pin!(self.http.serve_connection_with_upgrades(TokioIo::new(stream), service));
        let draining = async {
            self.draining.cancelled().await;
            sleep_until(grace_ends).await;
        };
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            () = draining => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    }
}
