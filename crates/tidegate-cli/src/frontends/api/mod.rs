//! The decision port: the JSON API, forward-auth and the health checks.

mod access;
mod check;
mod forward_auth;
pub(super) mod json;
mod reports;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use tidegate::{Engine, http::error_response};

use super::{envoy::RateLimitService, readiness_error};
use crate::server::{Caller, Frontend, Lifecycle, RequestBody};
pub(crate) use access::Access;
pub(super) use check::{Asked, Attributes};
use forward_auth::Gateway;
pub(crate) use reports::{Outcome, ending};

pub(crate) struct Api {
    engine: Arc<Engine>,
    envoy: RateLimitService,
    access: Access,
    lifecycle: Lifecycle,
}

enum Route {
    Json(Call),
    ForwardAuth(Gateway),
}

enum Call {
    Check,
    Finish,
    Renew,
    Signals,
    Envoy,
}

impl Api {
    pub(crate) fn new(engine: Arc<Engine>, access: Access, lifecycle: Lifecycle) -> Self {
        Self { envoy: RateLimitService::new(engine.clone(), false), engine, access, lifecycle }
    }

    fn readiness(&self, body: &'static str) -> Response<Bytes> {
        match readiness_error(&self.engine, &self.lifecycle) {
            Some(why) => error_response(StatusCode::SERVICE_UNAVAILABLE, why),
            None => Response::new(body.into()),
        }
    }

    async fn route(&self, request: Request<RequestBody>, caller: Caller) -> Response<Bytes> {
        // Some gateways add the client's path to ours.
        let is_under = |route| {
            let rest = request.uri().path().strip_prefix(route);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let route = match request.uri().path() {
            "/v1/check" => Route::Json(Call::Check),
            "/v1/finish" => Route::Json(Call::Finish),
            "/v1/renew" => Route::Json(Call::Renew),
            "/v1/signals" => Route::Json(Call::Signals),
            "/healthz" => return Response::new("ok\n".into()),
            "/readyz" => return self.readiness("ok\n"),
            "/openapi.json" => return super::openapi(),
            // These two are envoyproxy/ratelimit's.
            "/json" => Route::Json(Call::Envoy),
            "/healthcheck" => return self.readiness("OK"),
            _ if is_under("/v1/auth") => {
                Route::ForwardAuth(Gateway { is_nginx: false, reports: false })
            }
            _ if is_under("/v1/auth-nginx") => {
                Route::ForwardAuth(Gateway { is_nginx: true, reports: false })
            }
            "/v1/start" => Route::ForwardAuth(Gateway { is_nginx: false, reports: true }),
            "/v1/start-nginx" => Route::ForwardAuth(Gateway { is_nginx: true, reports: true }),
            _ => {
                let routes = "This port serves /v1/check, /v1/finish, /v1/renew, /v1/signals, \
                    /v1/auth, /v1/auth-nginx, /v1/start, /v1/start-nginx, /healthz, /readyz, /openapi.json, /json and /healthcheck.";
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
            Route::Json(_) if request.method() != Method::POST => {
                let mut response = error_response(StatusCode::METHOD_NOT_ALLOWED, "Use POST.");
                response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("POST"));
                response
            }
            Route::Json(call) => match json::read_body(request).await {
                Ok(body) => {
                    let answered = match call {
                        Call::Check => check::answer(&self.engine, &body).await,
                        Call::Finish => reports::finish(&self.engine, &body).await,
                        Call::Renew => reports::renew(&self.engine, &body).await,
                        Call::Envoy => Box::pin(self.envoy.answer_json(&body)).await,
                        Call::Signals => reports::signals(&self.engine, &body),
                    };
                    answered.unwrap_or_else(|cause| error_response(StatusCode::BAD_REQUEST, &cause))
                }
                Err(response) => response,
            },
        }
    }
}

impl Frontend for Api {
    const NAME: &'static str = "the decision API";
    type Body = Full<Bytes>;

    async fn answer(&self, request: Request<RequestBody>, caller: Caller) -> Response<Full<Bytes>> {
        self.route(request, caller).await.map(Full::new)
    }
}
