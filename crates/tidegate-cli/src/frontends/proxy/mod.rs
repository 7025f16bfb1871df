//! The reverse proxy: the library's layer, around a service that streams a request to the backend and its
//! answer back.

mod bodies;
mod exchange;
mod headers;
mod pool;

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, request::Parts};
use http_body_util::{Either, Full};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use tidegate::{
    Ending, Engine,
    http::{HttpRequest, InFlight, RateLimitLayer, ResponseBody, error_response},
};
use tower::{Layer, Service, service_fn};

use crate::log_throttle::LogThrottle;
use crate::{
    monitor::Monitor,
    net::{Origin, Protocols},
    server::{Caller, Frontend, Lifecycle, RequestBody},
};
use bodies::{Download, Upload};
use exchange::{Exchange, SendError};
use pool::Pool;

pub(crate) struct ProxySettings {
    pub(crate) upstream: Origin,
    /// Replaces the client's `Host`.
    pub(crate) host: Option<HeaderValue>,
    pub(crate) answer_timeout: Duration,
    pub(crate) monitor: Arc<Monitor>,
}

pub(crate) struct Proxy {
    layer: RateLimitLayer,
    settings: Arc<ProxySettings>,
    pool: Arc<Pool>,
    lifecycle: Lifecycle,
    complaints: LogThrottle,
}

impl Frontend for Proxy {
    const NAME: &'static str = "the proxy";
    const MAY_USE_RESERVE: bool = false;
    type Body = ResponseBody<Either<Download, Full<Bytes>>>;

    async fn answer(&self, request: Request<RequestBody>, caller: Caller) -> Response<Self::Body> {
        let (mut head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            return error_response(StatusCode::METHOD_NOT_ALLOWED, "This is not a forward proxy.")
                .map(Into::into);
        }
        if let Err(cause) = headers::check_host(&head) {
            return error_response(StatusCode::BAD_REQUEST, cause).map(Into::into);
        }
        headers::remove_named_by_connection(&mut head.headers);
        let forward = service_fn(|request| async move {
            Ok::<_, Infallible>(match self.relay(request, caller).await {
                Ok(response) => response.map(Either::Left),
                Err(own) => own.map(|body| Either::Right(Full::new(body))),
            })
        });
        // Neither service has any readiness to wait for.
        let mut limited = self.layer.for_peer(caller.ip).layer(forward);
        let Ok(response) = limited.call(Request::from_parts(head, body)).await;
        response
    }
}

impl Proxy {
    pub(crate) fn new(
        engine: Arc<Engine>,
        settings: Arc<ProxySettings>,
        lifecycle: Lifecycle,
    ) -> Self {
        Self {
            layer: RateLimitLayer::new(engine),
            settings,
            pool: Arc::default(),
            lifecycle,
            complaints: LogThrottle::default(),
        }
    }

    /// The backend's response, or our own.
    async fn relay(
        &self,
        request: Request<RequestBody>,
        caller: Caller,
    ) -> Result<Response<Download>, Response<Bytes>> {
        let (mut head, body) = request.into_parts();
        let request = HttpRequest::from_client(&head, caller.ip);
        let protocols = if headers::asks_for_websocket(&head) {
            Protocols::Http1
        } else if request.is_grpc() {
            Protocols::Http2
        } else {
            Protocols::Any
        };
        let running = head.extensions.remove::<InFlight>();
        let ticket = running.as_ref().map(|running| running.ticket().clone());

        let client_side =
            head.extensions.remove::<OnUpgrade>().filter(|_| protocols == Protocols::Http1);
        let is_trusted = self.layer.engine().trusts_proxy(caller.ip);
        headers::prepare_request(
            &mut head,
            caller,
            is_trusted,
            self.settings.host.as_ref(),
            client_side.is_some(),
        );
        let began = std::time::Instant::now();
        let interim = body.interim().clone();
        let exchange =
            Exchange { head: &head, upload: Upload::new(body, ticket), interim, protocols };
        let sent = exchange.send(&self.pool, &self.settings).await;
        let is_switch =
            |response: &Response<_>| response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let sent = sent.and_then(|response| {
            if is_switch(&response) && client_side.is_none() {
                Err(SendError::UnaskedUpgrade)
            } else {
                Ok(response)
            }
        });
        let outcome = sent.as_ref().map(Response::status).map_err(|error| error.for_client().0);
        self.settings.monitor.heard_backend(outcome, began.elapsed());
        let mut response = match sent {
            Ok(response) => response,
            Err(error) => {
                let failure = self.failure(&error, &head, caller);
                // A client that cuts its own upload short says nothing of the backend.
                match (running, failure.status()) {
                    (Some(running), status) if status.is_server_error() => {
                        running.ticket().finish(Ending::status(status.as_u16()))
                    }
                    (Some(running), _) => running.ticket().release(),
                    (None, _) => {}
                }
                return Err(failure);
            }
        };

        let switches = is_switch(&response);
        if let Some(client_side) = client_side.filter(|_| switches) {
            self.lifecycle.work.spawn(tunnel(
                client_side,
                hyper::upgrade::on(&mut response),
                running,
            ));
        }
        headers::prepare_response(&mut response, switches);

        Ok(response)
    }

    /// The client learns what kind of failure it was. The cause names our network, so it goes to
    /// the log, at most once a second.
    fn failure(&self, error: &SendError, head: &Parts, caller: Caller) -> Response<Bytes> {
        let (status, message) = error.for_client();
        if status.is_server_error() && self.complaints.is_due(Duration::from_secs(1)) {
            tracing::error!("backend {}: {error}", self.settings.upstream.authority);
        }
        let mut response = error_response(status, message);
        let policy = self.layer.engine().policy();
        HttpRequest::from_client(head, caller.ip).add_cors_headers(&policy, &mut response);
        response
    }
}

/// Carries a WebSocket until either side closes it.
async fn tunnel(client: OnUpgrade, backend: OnUpgrade, _running: Option<InFlight>) {
    if let Ok((client, backend)) = tokio::try_join!(client, backend) {
        let _ =
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(backend))
                .await;
    }
}
