//! The reverse proxy: decide, then stream the request to the backend and its answer back.

mod bodies;
mod headers;
mod pool;
mod running;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, request::Parts};
use http_body_util::{Either, Full};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tidegate::{
    Decision, Ending, Engine,
    http::{HttpRequest, error_response},
};

use super::admit;
use crate::{
    net::{Origin, Protocols},
    server::{Caller, Door, Lifecycle},
};
use bodies::{Download, Upload};
use pool::{Pool, SendError};
use running::Running;

pub(crate) struct ProxySettings {
    pub(crate) upstream: Origin,
    /// Replaces the client's `Host`.
    pub(crate) host: Option<HeaderValue>,
    pub(crate) answer_timeout: Duration,
}

pub(crate) struct Proxy {
    engine: Arc<Engine>,
    settings: Arc<ProxySettings>,
    pool: Arc<Pool>,
    lifecycle: Lifecycle,
    last_complaint: Mutex<Option<Instant>>,
}

impl Door for Proxy {
    const NAME: &'static str = "the proxy";
    type Body = Either<Download, Full<Bytes>>;

    async fn answer(&self, request: Request<Incoming>, caller: Caller) -> Response<Self::Body> {
        match self.relay(request, caller).await {
            Ok(response) => response.map(Either::Left),
            Err(own) => own.map(|body| Either::Right(Full::new(body))),
        }
    }
}

impl Proxy {
    pub(crate) fn new(
        engine: Arc<Engine>,
        settings: Arc<ProxySettings>,
        lifecycle: Lifecycle,
    ) -> Self {
        Self { engine, settings, pool: Arc::default(), lifecycle, last_complaint: Mutex::default() }
    }

    /// The backend's response, or our own.
    async fn relay(
        &self,
        request: Request<Incoming>,
        caller: Caller,
    ) -> Result<Response<Download>, Response<Bytes>> {
        let (mut head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            return Err(error_response(
                StatusCode::METHOD_NOT_ALLOWED,
                "This is not a forward proxy.",
            ));
        }
        headers::check_host(&head)
            .map_err(|cause| error_response(StatusCode::BAD_REQUEST, cause))?;
        headers::remove_named_by_connection(&mut head.headers);
        let request = HttpRequest::from_client(&head, caller.ip);
        let protocols = if headers::asks_for_websocket(&head) {
            Protocols::Http1
        } else if request.is_grpc() {
            Protocols::Http2
        } else {
            Protocols::Any
        };
        let mut decision = admit(&self.engine, request).await?;
        let running = decision.take_ticket().map(Running::new);

        let client_side =
            head.extensions.remove::<OnUpgrade>().filter(|_| protocols == Protocols::Http1);
        let is_trusted = decision.policy().trusts_proxy(caller.ip);
        headers::prepare_request(
            &mut head,
            caller,
            is_trusted,
            self.settings.host.as_ref(),
            client_side.is_some(),
        );
        let sent = self
            .pool
            .send(&self.settings, &head, Upload::new(body, running.as_ref()), protocols)
            .await;
        let is_switch =
            |response: &Response<_>| response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let sent = sent.and_then(|response| {
            if is_switch(&response) && client_side.is_none() {
                Err(SendError::UnaskedUpgrade)
            } else {
                Ok(response)
            }
        });
        let mut response = match sent {
            Ok(response) => response,
            Err(error) => {
                let failure = self.failure(&error, &head, caller, &decision);
                // A client that cuts its own upload short says nothing of the backend.
                running
                    .filter(|_| failure.status().is_server_error())
                    .into_iter()
                    .for_each(|running| running.finish(Ending::status(failure.status().as_u16())));
                return Err(failure);
            }
        };

        running.iter().for_each(|running| running.answered(&response));
        let switches = is_switch(&response);
        match client_side.filter(|_| switches) {
            Some(client_side) => drop(self.lifecycle.work.spawn(tunnel(
                client_side,
                hyper::upgrade::on(&mut response),
                running,
            ))),
            None => response.body_mut().hold(running),
        }
        headers::prepare_response(&mut response, switches);
        decision.write_headers(response.headers_mut());
        Ok(response)
    }

    /// The client learns what kind of failure it was. The cause names our network, so it goes to
    /// the log, at most once a second.
    fn failure(
        &self,
        error: &SendError,
        head: &Parts,
        caller: Caller,
        decision: &Decision,
    ) -> Response<Bytes> {
        let (status, message) = error.for_client();
        let mut last = self.last_complaint.lock();
        if status.is_server_error() && last.is_none_or(|last| last.elapsed().as_secs() > 0) {
            *last = Some(Instant::now());
            tracing::error!("backend {}: {error}", self.settings.upstream.authority);
        }
        let mut response = error_response(status, message);
        decision.write_headers(response.headers_mut());
        HttpRequest::from_client(head, caller.ip).let_the_page_read(&mut response);
        response
    }
}

/// Carries a WebSocket until either side closes it.
async fn tunnel(client: OnUpgrade, backend: OnUpgrade, _running: Option<Running>) {
    if let Ok((client, backend)) = tokio::try_join!(client, backend) {
        let _ =
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(backend))
                .await;
    }
}
