//! One request to the backend, tried again only where that can do no harm.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use http::{Request, Response, StatusCode, request::Parts};
use hyper::body::Body;
use hyper::client::conn::http1;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{
    ProxySettings,
    bodies::{Download, Upload},
    headers,
    pool::{Connection, Lease, Pool},
};
use crate::{
    net::{
        ConnectError, HttpError, IncomingBody, Protocols, TRAFFIC, has_unknown_transfer_coding,
        send_body,
    },
    server::Interim,
};

/// A busy backend may close one connection after another, but one that refuses every stream is down.
const MAX_TRIES: usize = 8;

#[derive(Debug, thiserror::Error)]
pub(super) enum SendError {
    #[error("cannot connect: {0}")]
    Connect(#[from] ConnectError),
    #[error("no answer within {0:?}")]
    TimedOut(Duration),
    #[error(transparent)]
    Exchange(HttpError),
    #[error("the client cut its body short")]
    UploadCut,
    #[error("it switched protocols unasked")]
    UnaskedUpgrade,
    #[error("it used a transfer coding other than chunked")]
    UnknownCoding,
}

impl SendError {
    pub(super) fn for_client(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Connect(ConnectError::TimedOut(_)) | Self::TimedOut(_) => {
                (StatusCode::GATEWAY_TIMEOUT, "The backend did not answer in time.")
            }
            Self::Connect(_) => (StatusCode::BAD_GATEWAY, "The backend cannot be reached."),
            Self::UploadCut => (StatusCode::BAD_REQUEST, "The request's body was cut short."),
            Self::Exchange(_) | Self::UnaskedUpgrade | Self::UnknownCoding => {
                (StatusCode::BAD_GATEWAY, "The backend gave no valid answer.")
            }
        }
    }
}

/// Why one try failed.
struct Failure {
    error: HttpError,
    /// The backend certainly did nothing with the request.
    is_unprocessed: bool,
}

impl From<h2::Error> for Failure {
    /// A GOAWAY fails only the streams that the backend will not process (RFC 9113, section 8.7).
    fn from(error: h2::Error) -> Self {
        let is_refused = error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM);
        Self { is_unprocessed: is_refused && error.is_remote(), error: error.into() }
    }
}

/// A request that is ready for the backend.
pub(super) struct Exchange<'a> {
    pub(super) head: &'a Parts,
    pub(super) upload: Upload,
    pub(super) interim: Interim,
    pub(super) protocols: Protocols,
}

impl Exchange<'_> {
    pub(super) async fn send(
        &self,
        pool: &Arc<Pool>,
        settings: &ProxySettings,
    ) -> Result<Response<Download>, SendError> {
        let upstream = &settings.upstream;
        let mut pooled = pool.take(upstream.narrow(self.protocols));
        let mut tries = 0;
        loop {
            tries += 1;
            let is_reused = pooled.is_some();
            let mut connection = match pooled.take() {
                Some(connection) => connection,
                // Boxed, so that every request does not carry the room for a TLS handshake.
                None => pool.adopt(Box::pin(upstream.connect(self.protocols)).await?),
            };
            let is_http2 = matches!(connection, Connection::Http2(_));
            let request = headers::outgoing(self.head, !self.upload.is_empty(), upstream, is_http2);
            let mut uploading = None;
            let trying = async {
                match &mut connection {
                    Connection::Http1(sender) => self.over_http1(sender, request).await,
                    Connection::Http2(sender) => {
                        Box::pin(self.over_http2((**sender).clone(), request, &mut uploading)).await
                    }
                }
            };
            let failure = match self.within(settings.answer_timeout, trying).await? {
                Ok(response)
                    if !response.body().is_end_stream()
                        && has_unknown_transfer_coding(response.headers()) =>
                {
                    return Err(SendError::UnknownCoding);
                }
                Ok(response) => {
                    let lease = Lease::new(pool.clone(), connection);
                    let uploading = uploading.map(|task| (task, self.upload.clone()));
                    return Ok(response.map(|body| Download::new(body, lease, uploading)));
                }
                Err(failure) => failure,
            };
            // The old try must stop reading the body before it is rewound.
            drop(uploading);
            if self.upload.has_failed() {
                return Err(SendError::UploadCut);
            }
            // The backend may close a pooled connection just as we use it.
            let is_repeatable =
                is_reused && self.upload.is_empty() && self.head.method.is_idempotent();
            let is_safe = failure.is_unprocessed || is_repeatable;
            if !is_safe || tries == MAX_TRIES || !self.upload.rewind() {
                return Err(SendError::Exchange(failure.error));
            }
            if is_http2 && failure.is_unprocessed {
                pool.retire(&connection);
                pooled = pool.take(Protocols::Http2);
            }
        }
    }

    async fn over_http1(
        &self,
        sender: &mut http1::SendRequest<Upload>,
        request: Request<()>,
    ) -> Result<Response<IncomingBody>, Failure> {
        let (mut request, interim) = (request.map(|()| self.upload.clone()), self.interim.clone());
        hyper::ext::on_informational(&mut request, move |sent| {
            let mut response = Response::new(());
            (*response.status_mut(), *response.headers_mut()) =
                (sent.status(), sent.headers().clone());
            pass_on(&interim, response);
        });
        match sender.try_send_request(request).await {
            Ok(response) => Ok(response.map(IncomingBody::Http1)),
            Err(error) => Err(Failure {
                is_unprocessed: error.message().is_some(),
                error: error.into_error().into(),
            }),
        }
    }

    /// The body is sent by a task of its own, since it may go on after the response has begun.
    async fn over_http2(
        &self,
        mut sender: h2::client::SendRequest<bytes::Bytes>,
        request: Request<()>,
        uploading: &mut Option<AbortOnDropHandle<()>>,
    ) -> Result<Response<IncomingBody>, Failure> {
        let (mut response, stream) = sender.send_request(request, self.upload.is_empty())?;
        if !self.upload.is_empty() {
            self.upload.keep_for_retry();
            let sending = send_body(stream, self.upload.clone(), Duration::MAX, TRAFFIC.empty());
            *uploading = Some(AbortOnDropHandle::new(tokio::spawn(sending)));
        }
        let response = poll_fn(|context| {
            while let Some(interim) = ready!(response.poll_informational(context)) {
                pass_on(&self.interim, interim?);
            }
            Poll::Ready(ready!(Pin::new(&mut response).poll(context)))
        })
        .await?;
        self.upload.stop_keeping();
        Ok(response.map(IncomingBody::Http2))
    }

    /// Waits for `answer` until the upload has stood still for `timeout`.
    async fn within<T>(
        &self,
        timeout: Duration,
        answer: impl Future<Output = T>,
    ) -> Result<T, SendError> {
        let (mut answer, mut since) = (pin!(answer), Instant::now());
        loop {
            if let Ok(answer) = timeout_at(since + timeout, &mut answer).await {
                return Ok(answer);
            }
            match self.upload.last_moved() {
                Some(moved) if moved > since => since = moved,
                _ => return Err(SendError::TimedOut(timeout)),
            }
        }
    }
}

/// We answer `Expect` ourselves, so a backend's `100 Continue` is not for the client.
fn pass_on(interim: &Interim, mut response: Response<()>) {
    if response.status() != StatusCode::CONTINUE {
        headers::prepare_response(&mut response, false);
        interim.send(response);
    }
}
