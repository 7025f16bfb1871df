//! One worker's connections to the backend.
//!
//! A general client pools by the URL's host. Ours is whatever the client put in `Host`, so such a
//! pool would let clients open as many connections as they can invent names.

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Duration};

use http::{Request, Response, StatusCode, request::Parts};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{
    ProxySettings,
    bodies::{Download, LastProgress, Upload},
    headers,
};
use crate::net::{ConnectError, Protocols, STREAMS_PER_CONNECTION, Sender};

const MAX_IDLE: usize = 1_024;
/// After this a firewall may have forgotten the connection without telling either end.
const MAX_IDLE_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Pool {
    /// Oldest first.
    idle: Mutex<VecDeque<(http1::SendRequest<Upload>, Instant)>>,
    /// Every stream holds a clone, so the count of clones is the load.
    shared: Mutex<Vec<Arc<http2::SendRequest<Upload>>>>,
}

enum Connection {
    Http1(http1::SendRequest<Upload>),
    Http2(Arc<http2::SendRequest<Upload>>),
}

/// A connection that is carrying a response. Dropping it gives the connection back.
pub(super) struct Lease {
    connection: Option<Connection>,
    pool: Arc<Pool>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum SendError {
    #[error("cannot connect: {0}")]
    Connect(#[from] ConnectError),
    #[error("no answer within {0:?}")]
    TimedOut(Duration),
    #[error("{0:?}")]
    Exchange(hyper::Error),
    #[error("it switched protocols unasked")]
    UnaskedUpgrade,
}

impl SendError {
    pub(super) fn for_client(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Connect(ConnectError::TimedOut(_)) | Self::TimedOut(_) => {
                (StatusCode::GATEWAY_TIMEOUT, "The backend did not answer in time.")
            }
            Self::Connect(_) => (StatusCode::BAD_GATEWAY, "The backend cannot be reached."),
            Self::Exchange(error) if error.is_user() => {
                (StatusCode::BAD_REQUEST, "The request's body was cut short.")
            }
            Self::Exchange(_) | Self::UnaskedUpgrade => {
                (StatusCode::BAD_GATEWAY, "The backend gave no valid answer.")
            }
        }
    }
}

impl Pool {
    pub(super) async fn send(
        self: &Arc<Self>,
        settings: &ProxySettings,
        head: &Parts,
        mut upload: Upload,
        protocols: Protocols,
    ) -> Result<Response<Download>, SendError> {
        let progress = upload.last_progress();
        let is_repeatable = upload.is_empty() && head.method.is_idempotent();
        let mut pooled = self.take(settings.upstream.narrow(protocols));
        loop {
            let is_fresh = pooled.is_none();
            let mut connection = match pooled.take() {
                Some(connection) => connection,
                // Boxed, so that every request does not carry the room for a TLS handshake.
                None => self.adopt(Box::pin(settings.upstream.connect(protocols)).await?),
            };
            let request = headers::outgoing(
                head,
                upload,
                &settings.upstream,
                matches!(connection, Connection::Http2(_)),
            );
            let mut error =
                match within(settings.answer_timeout, progress.as_ref(), connection.send(request))
                    .await?
                {
                    Ok(response) => {
                        let lease = Lease { connection: Some(connection), pool: self.clone() };
                        return Ok(response.map(|body| Download::new(body, lease)));
                    }
                    Err(error) => error,
                };
            // The backend may close a pooled connection just as we use it. Try once more, on a new
            // one, if the request was never sent or does no harm twice.
            upload = match error.take_message() {
                Some(unsent) if !is_fresh => unsent.into_body(),
                None if !is_fresh && is_repeatable => Upload::default(),
                _ => return Err(SendError::Exchange(error.into_error())),
            };
        }
    }

    fn take(&self, protocols: Protocols) -> Option<Connection> {
        if protocols != Protocols::Http1 {
            let mut shared = self.shared.lock();
            shared.retain(|connection| !connection.is_closed());
            let has_room =
                |connection: &&Arc<_>| Arc::strong_count(connection) <= STREAMS_PER_CONNECTION;
            if let Some(connection) = shared.iter().find(has_room) {
                return Some(Connection::Http2(connection.clone()));
            }
        }
        if protocols == Protocols::Http2 {
            return None;
        }
        let (mut idle, now) = (self.idle.lock(), Instant::now());
        while idle.pop_front_if(|(_, since)| now - *since > MAX_IDLE_TIME).is_some() {}
        let (sender, _) =
            std::iter::from_fn(|| idle.pop_back()).find(|(sender, _)| sender.is_ready())?;
        Some(Connection::Http1(sender))
    }

    fn adopt(&self, sender: Sender<Upload>) -> Connection {
        match sender {
            Sender::Http1(sender) => Connection::Http1(sender),
            Sender::Http2(sender) => {
                let (connection, mut shared) = (Arc::new(sender), self.shared.lock());
                shared.retain(|other| Arc::strong_count(other) > 1);
                shared.push(connection.clone());
                Connection::Http2(connection)
            }
        }
    }

    fn put_back(&self, sender: http1::SendRequest<Upload>) {
        let mut idle = self.idle.lock();
        if idle.len() == MAX_IDLE {
            idle.pop_front();
        }
        idle.push_back((sender, Instant::now()));
    }
}

impl Connection {
    async fn send(
        &mut self,
        request: Request<Upload>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Upload>>> {
        match self {
            Self::Http1(sender) => sender.try_send_request(request).await,

            Self::Http2(shared) => {
                http2::SendRequest::clone(shared).try_send_request(request).await
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(Connection::Http1(mut sender)) = self.connection.take() else { return };
        if sender.is_ready() {
            self.pool.put_back(sender);
        } else if !sender.is_closed() {
            // It is either about to finish its exchange or about to close.
            let pool = self.pool.clone();
            tokio::spawn(async move { sender.ready().await.map(|()| pool.put_back(sender)) });
        }
    }
}

/// Waits for `answer` until the upload has stood still for `patience`.
async fn within<T>(
    patience: Duration,
    progress: Option<&LastProgress>,
    answer: impl Future<Output = T>,
) -> Result<T, SendError> {
    let mut answer = pin!(answer);
    let mut since = Instant::now();
    loop {
        if let Ok(answer) = timeout_at(since + patience, &mut answer).await {
            return Ok(answer);
        }
        let moved = progress.map(|progress| *progress.lock()).filter(|&moved| moved > since);
        since = moved.ok_or(SendError::TimedOut(patience))?;
    }
}
