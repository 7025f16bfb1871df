//! HTTP/1.1 and HTTP/2, for the frontends that answer requests.

mod body;
mod http1;
mod http2;
mod interim;

use std::{
    error::Error,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Body;

use super::{Caller, Connection, Protocol, Stream};
pub(crate) use body::RequestBody;
pub(crate) use interim::Interim;

/// Closing a connection between requests would cut one that is on its way. So a drain lets each client send another, and
/// tells it with the answer that it was the last. The rest are closed when none has done so for this long.
pub(super) const LAST_REQUEST_GRACE: Duration = Duration::from_secs(1);

/// What an HTTP port answers.
pub(crate) trait Frontend: Send + Sync + 'static {
    /// For the log.
    const NAME: &'static str;
    /// False for a port that the public reaches, whose floods must leave memory for the others.
    const MAY_USE_RESERVE: bool = true;
    type Body: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>
        + From<Bytes>
        + Send
        + 'static;

    fn answer(
        &self,
        request: Request<RequestBody>,
        caller: Caller,
    ) -> impl Future<Output = Response<Self::Body>> + Send;
}

pub(crate) struct Http<D> {
    frontend: D,
    is_draining: AtomicBool,
    last_requests: AtomicUsize,
}

impl<D> Http<D> {
    pub(crate) fn new(frontend: D) -> Self {
        Self { frontend, is_draining: false.into(), last_requests: 0.into() }
    }
}

impl<D: Frontend> Protocol for Http<D> {
    const NAME: &'static str = D::NAME;
    const MAY_USE_RESERVE: bool = D::MAY_USE_RESERVE;
    const WHEN_FULL: &'static str = concat!(
        "HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\ncontent-length: 22\r\n\r\n",
        "Too many connections.\n"
    );

    async fn speak(
        self: &Arc<Self>,
        connection: Connection<impl Stream>,
        draining: impl Future<Output = ()> + Send,
    ) {
        let drained = async {
            draining.await;
            self.is_draining.store(true, Relaxed);
            let mut seen = None;
            while seen != Some(self.last_requests.load(Relaxed)) {
                seen = Some(self.last_requests.load(Relaxed));
                tokio::time::sleep(LAST_REQUEST_GRACE).await;
            }
        };
        // Each is boxed, so that a connection does not carry the room for the other version.
        if connection.is_http2 {
            Box::pin(http2::serve(self, connection, drained)).await;
        } else {
            Box::pin(http1::serve(self, connection, drained)).await;
        }
    }
}
