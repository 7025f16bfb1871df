//! The decision port: the JSON API, forward-auth and the health checks.

mod access;
mod check;
mod forward_auth;
mod json;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use tidegate::{Engine, http::error_response};

use crate::server::{Caller, Door, Lifecycle};
pub(crate) use access::Access;
use forward_auth::Gateway;

pub(crate) struct Api {
    engine: Arc<Engine>,
    access: Access,
    lifecycle: Lifecycle,
}

enum Route {
    Check,
    ForwardAuth(Gateway),
}

impl Api {
    pub(crate) fn new(engine: Arc<Engine>, access: Access, lifecycle: Lifecycle) -> Self {
        Self { engine, access, lifecycle }
    }

    fn readiness(&self) -> Response<Bytes> {
        let not_ready = |why| error_response(StatusCode::SERVICE_UNAVAILABLE, why);
        if self.lifecycle.draining.is_cancelled() {
            not_ready("The server is draining.")
        } else if self.engine.policy().remote_keys().is_some_and(|keys| !keys.are_loaded()) {
            not_ready("The JWKS has not been fetched yet.")
        } else {
            Response::new("ok\n".into())
        }
    }

    async fn route(&self, request: Request<Incoming>, caller: Caller) -> Response<Bytes> {
        // Some gateways add the client's path to ours.
        let is_under = |route| {
            let rest = request.uri().path().strip_prefix(route);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let route = match request.uri().path() {
            "/v1/check" => Route::Check,
            "/healthz" => return Response::new("ok\n".into()),
            "/readyz" => return self.readiness(),
            _ if is_under("/v1/auth") => Route::ForwardAuth(Gateway::Relaying),
            _ if is_under("/v1/auth-nginx") => Route::ForwardAuth(Gateway::Nginx),
            _ => {
                let routes =
                    "This port serves /v1/check, /v1/auth, /v1/auth-nginx, /healthz and /readyz.";
                return error_response(StatusCode::NOT_FOUND, routes);
            }
        };
        if let Some(refusal) = self.access.refusal(request.headers(), caller) {
            return refusal;
        }
        match route {
            Route::ForwardAuth(gateway) => {
                forward_auth::answer(&self.engine, request, caller, gateway).await
            }
            Route::Check if request.method() != Method::POST => {
                let mut response = error_response(StatusCode::METHOD_NOT_ALLOWED, "Use POST.");
                response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("POST"));
                response
            }
            Route::Check => match json::read_body(request).await {
                Ok(body) => check::answer(&self.engine, &body).await,
                Err(response) => response,
            },
        }
    }
}

impl Door for Api {
    const NAME: &'static str = "the decision API";
    type Body = Full<Bytes>;

    async fn answer(&self, request: Request<Incoming>, caller: Caller) -> Response<Full<Bytes>> {
        self.route(request, caller).await.map(Full::new)
    }
}
