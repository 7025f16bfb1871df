//! The admin port: metrics for anyone who can reach it, and behind a token, the admin API for the dashboard
//! and `tidegate admin`.

mod actions;
mod audit;
mod explain;
mod metrics;
mod metrics_page;
mod status;
mod token;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use tidegate::{Engine, http::error_response, operate::ControlError};

use super::{
    api::{Access, json},
    openapi,
};
use crate::{
    monitor::Monitor,
    server::{Caller, Frontend, JournalFile, RequestBody},
};
pub(crate) use audit::Audit;
pub(crate) use token::{AdminToken, token_file};

/// The page holds no data. It asks for that with the token, which no other site can read or make a browser send.
const PAGES: [(&str, &str, &str); 6] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/style.css", "text/css", include_str!("dashboard/style.css")),
    ("/main.js", "text/javascript", include_str!("dashboard/main.js")),
    ("/views.js", "text/javascript", include_str!("dashboard/views.js")),
    ("/charts.js", "text/javascript", include_str!("dashboard/charts.js")),
    ("/dom.js", "text/javascript", include_str!("dashboard/dom.js")),
];

const GUARDS: [(&str, &str); 4] = [
    (
        "content-security-policy",
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

#[derive(Clone)]
pub(crate) struct Admin {
    pub(crate) engine: Arc<Engine>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) access: Access,
    pub(crate) audit: Arc<Audit>,
    pub(crate) has_backend: bool,
    /// It is `None` without a state file.
    pub(crate) journal: Option<Arc<JournalFile>>,
}

/// Why a call failed.
struct Failure(StatusCode, String);

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self(StatusCode::BAD_REQUEST, cause)
    }
}

impl From<ControlError> for Failure {
    fn from(error: ControlError) -> Self {
        let status = match error {
            ControlError::UnknownLimit(_) => StatusCode::NOT_FOUND,
            ControlError::StoreFailed => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self(status, error.to_string())
    }
}

fn text(media_type: &'static str, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

impl Admin {
    async fn route(&self, request: Request<RequestBody>, caller: Caller) -> Response<Bytes> {
        let (path, headers) = (request.uri().path().to_owned(), request.headers());
        let Some(call) = path.strip_prefix("/api/") else {
            return match PAGES.iter().find(|(known, ..)| *known == path) {
                Some((_, media_type, page)) => text(media_type, *page),
                None if path == "/metrics" => {
                    text("text/plain; version=0.0.4; charset=utf-8", self.metrics())
                }
                None if path == "/openapi.json" => openapi(),
                None => error_response(
                    StatusCode::NOT_FOUND,
                    "This port serves /, /metrics, /openapi.json and /api/*.",
                ),
            };
        };
        let host = headers
            .get(header::HOST)
            .map(HeaderValue::as_bytes)
            .or(request.uri().authority().map(|host| host.as_str().as_bytes()));
        let is_foreign = match headers.get("sec-fetch-site") {
            Some(site) => site != "same-origin" && site != "none",
            None => headers.get(header::ORIGIN).is_some_and(|origin| {
                origin.as_bytes().rsplit(|byte| *byte == b'/').next() != host
            }),
        };
        if is_foreign {
            return error_response(
                StatusCode::FORBIDDEN,
                "Another site's page may not use this API.",
            );
        }
        if let Some(refusal) = self.access.refusal(headers, caller) {
            return refusal;
        }
        let answer = match (request.method().clone(), call) {
            (Method::GET, "status") => {
                let after = request
                    .uri()
                    .query()
                    .and_then(|query| query.strip_prefix("after=")?.parse().ok());
                Ok(self.status(after.unwrap_or(0)).await)
            }
            (Method::POST, _) => match json::read_body(request).await {
                Ok(body) if call == "explain" => self.explain(&body).await,
                // In a task of its own, so that a caller who hangs up cannot leave it done and not audited.
                Ok(body) => {
                    let (admin, call) = (self.clone(), call.to_owned());
                    let acting = tokio::spawn(async move { admin.act(&call, &body, caller).await });
                    acting.await.unwrap_or_else(|error| {
                        Err(Failure(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
                    })
                }
                Err(response) => return response,
            },
            _ => Err(Failure(
                StatusCode::METHOD_NOT_ALLOWED,
                "Use GET for /api/status, and POST for the rest.".into(),
            )),
        };
        answer.map_or_else(
            |Failure(status, cause)| error_response(status, &cause),
            |body| json::respond(200, &body),
        )
    }
}

impl Frontend for Admin {
    const NAME: &'static str = "the admin port";
    type Body = Full<Bytes>;

    async fn answer(&self, request: Request<RequestBody>, caller: Caller) -> Response<Full<Bytes>> {
        let mut response = self.route(request, caller).await;
        for (name, value) in GUARDS {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response.map(Full::new)
    }
}
