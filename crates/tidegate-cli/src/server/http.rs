//! HTTP/1.1 and HTTP/2, for the doors that answer requests.

use std::{
    convert::Infallible,
    error::Error,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, Version, header};
use hyper::{
    body::{Body, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};

use super::{Caller, MAX_HEAD_BYTES, MAX_STREAMS, Protocol, Stream};

/// Also how long an HTTP/1 connection may wait between requests. It is above the 60 seconds for
/// which nginx and most load balancers keep theirs, so that they close first.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);

/// Closing a connection between requests would cut one that is on its way. So a drain lets each client send another, and
/// tells it with the answer that it was the last. The rest are closed when none has done so for this long.
const LAST_REQUEST_GRACE: Duration = Duration::from_secs(1);

/// What an HTTP port answers.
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

pub(crate) struct Http<D> {
    door: D,
    settings: auto::Builder<TokioExecutor>,
    is_draining: AtomicBool,
    last_requests: AtomicUsize,
}

impl<D> Http<D> {
    pub(crate) fn new(door: D) -> Self {
        let mut settings = auto::Builder::new(TokioExecutor::new());
        settings
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES)
            // Copying a body after its head is cheaper than the kernel's way through `writev`.
            .writev(false);
        settings
            .http2()
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES as u32);
        Self { door, settings, is_draining: false.into(), last_requests: 0.into() }
    }
}

impl<D: Door> Protocol for Http<D> {
    const NAME: &'static str = D::NAME;
    const WHEN_FULL: &'static str = concat!(
        "HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\ncontent-length: 22\r\n\r\n",
        "Too many connections.\n"
    );

    async fn speak(
        self: &Arc<Self>,
        stream: impl Stream,
        caller: Caller,
        draining: impl Future<Output = ()> + Send,
    ) {
        let service = service_fn(|request: Request<Incoming>| {
            let http = self.clone();
            async move {
                let is_http1 = request.version() < Version::HTTP_2;
                let mut response = http.door.answer(request, caller).await;
                if http.is_draining.load(Relaxed) && is_http1 {
                    http.last_requests.fetch_add(1, Relaxed);
                    response
                        .headers_mut()
                        .entry(header::CONNECTION)
                        .or_insert(HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response)
            }
        });
        let mut connection =
            pin!(self.settings.serve_connection_with_upgrades(TokioIo::new(stream), service));
        let drained = async {
            draining.await;
            self.is_draining.store(true, Relaxed);
            let mut seen = None;
            while seen != Some(self.last_requests.load(Relaxed)) {
                seen = Some(self.last_requests.load(Relaxed));
                tokio::time::sleep(LAST_REQUEST_GRACE).await;
            }
        };
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            () = drained => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    }
}
