//! HTTP/1.1 and HTTP/2, for the doors that answer requests.

use std::{convert::Infallible, error::Error, pin::pin, sync::Arc, time::Duration};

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

use super::{Caller, MAX_HEAD_BYTES, MAX_STREAMS, Protocol, Stream};

/// Also how long an HTTP/1 connection may wait between requests. It is above the 60 seconds for
/// which nginx and most load balancers keep theirs, so that they close first.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);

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
}

impl<D> Http<D> {
    pub(crate) fn new(door: D) -> Self {
        let mut settings = auto::Builder::new(TokioExecutor::new());
        settings
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES);
        settings
            .http2()
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES as u32);
        Self { door, settings }
    }
}

impl<D: Door> Protocol for Http<D> {
    const NAME: &'static str = D::NAME;

    async fn speak(
        self: &Arc<Self>,
        stream: impl Stream,
        caller: Caller,
        draining: impl Future<Output = ()> + Send,
    ) {
        let service = service_fn(|request| {
            let http = self.clone();
            async move { Ok::<_, Infallible>(http.door.answer(request, caller).await) }
        });
        let mut connection =
            pin!(self.settings.serve_connection_with_upgrades(TokioIo::new(stream), service));
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            () = draining => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    }
}
