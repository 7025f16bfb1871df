//! What a refused client is sent.

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};

use super::{
    HttpRequest,
    headers::{EXPOSED, whole_seconds},
};
use crate::{Decision, Policy, RequestError, clock::micros, policy::limit::Fallback};

/// An error in the JSON shape that every refusal has: `{"error": ..., "message": ...}`.
pub fn error_response(status: StatusCode, message: &str) -> Response<Bytes> {
    let mut body = Vec::with_capacity(64 + message.len());
    for (opening, text) in [
        ("{\"error\":", status.canonical_reason().unwrap_or("Refused")),
        (",\"message\":", message),
    ] {
        body.extend_from_slice(opening.as_bytes());
        // Writing text to memory cannot fail.
        let _ = serde_json::to_writer(&mut body, text);
    }
    body.push(b'}');
    let mut response = Response::new(Bytes::from(body));
    *response.status_mut() = status;
    *response.headers_mut() = http::HeaderMap::with_capacity(10);
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

impl Decision {
    /// The headers and body for Envoy to send a refused client. The status is Envoy's to choose.
    pub fn refusal_for_envoy(&self) -> Response<Bytes> {
        self.refusal(self.status(), self.fallback(true))
    }

    fn fallback(&self, is_for_gateway: bool) -> Option<&Fallback> {
        let fallback = self.deciding_limit().filter(|_| self.status() != 403)?.fallback.as_ref()?;
        let reads_as_allowed = is_for_gateway && fallback.status.is_some_and(|status| status < 300);
        (!reads_as_allowed).then_some(fallback)
    }

    fn refusal(&self, status: u16, fallback: Option<&Fallback>) -> Response<Bytes> {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::TOO_MANY_REQUESTS);
        let mut response = error_response(status, &self.message());
        self.write_headers(response.headers_mut());
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        fallback.into_iter().for_each(|fallback| apply(fallback, &mut response));
        response
    }

    /// Why the request was refused, in a sentence for the client.
    pub fn message(&self) -> String {
        match (self.status(), self.retry_after(), self.missing_attribute()) {
            (200, ..) => "Allowed.".to_owned(),
            (_, _, Some(attribute)) => format!("The request has no valid {attribute}."),
            (503, Some(wait), _) => format!(
                "The service is unavailable. Retry after {} seconds.",
                whole_seconds(micros(wait))
            ),
            (403, ..) => "The request is denied by policy.".to_owned(),
            (_, None, _) if self.verdict().is_some_and(|verdict| verdict.capacity() == 0) => {
                "Rate limit exceeded. The limit admits no requests.".to_owned()
            }
            (_, None, _) => {
                "Rate limit exceeded. This request costs more than the limit ever admits."
                    .to_owned()
            }
            (_, Some(wait), _) => {
                format!("Rate limit exceeded. Retry after {} seconds.", whole_seconds(micros(wait)))
            }
        }
    }
}

impl HttpRequest<'_> {
    /// The whole response for a `decision` that refused this request, or its limit's `fallback`.
    pub fn refusal(&self, decision: &Decision) -> Response<Bytes> {
        let fallback = decision.fallback(self.is_from_gateway()).filter(|_| !self.is_grpc());
        let status = fallback.and_then(|fallback| fallback.status).unwrap_or(decision.status());
        let mut response = decision.refusal(status, fallback);
        if !response.headers().contains_key(header::ACCESS_CONTROL_ALLOW_ORIGIN) {
            self.add_cors_headers(decision.policy(), &mut response);
        }
        if self.is_grpc() && !self.is_from_gateway() {
            into_grpc(
                decision.status(),
                &decision.message(),
                decision.retry_after(),
                &mut response,
            );
        }
        response
    }

    /// The whole response for this request, which could not be decided.
    pub fn rejection(&self, policy: &Policy, error: &RequestError) -> Response<Bytes> {
        let status = match error {
            RequestError::NoPeer => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        let mut response = error_response(status, &error.to_string());
        self.add_cors_headers(policy, &mut response);
        if self.is_grpc() && !self.is_from_gateway() {
            into_grpc(status.as_u16(), &error.to_string(), None, &mut response);
        }
        response
    }

    /// Lets a page on another origin read an answer that the backend never saw, and so could not
    /// add its own CORS headers to. If the page sent its visitor's cookies, it can read the answer
    /// only if it is among the policy's `cors_origins`.
    pub fn add_cors_headers<B>(&self, policy: &Policy, response: &mut Response<B>) {
        let Some(origin) = self.head.headers.get(header::ORIGIN) else { return };
        let is_listed = |origin| policy.cors_origins.iter().any(|listed| listed.matches(origin));
        let headers = response.headers_mut();
        if origin.to_str().is_ok_and(is_listed) {
            headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
            headers
                .insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        } else {
            headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        }
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED);
        headers.append(header::VARY, HeaderValue::from_static("Origin"));
    }
}

fn apply(fallback: &Fallback, response: &mut Response<Bytes>) {
    if let Some((body, media_type)) = &fallback.body {
        *response.body_mut() = Bytes::from_owner(body.clone());
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    } else if response.status().as_u16() < 400 {
        *response.body_mut() = Bytes::new();
        response.headers_mut().remove(header::CONTENT_TYPE);
    }
    for (name, value) in &fallback.headers {
        // Both were checked when the policy was loaded.
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            response.headers_mut().insert(name, value);
        }
    }
}

/// A gRPC client would take a bare 429 for an outage.
pub(crate) fn into_grpc(
    status: u16,
    message: &str,
    wait: Option<std::time::Duration>,
    response: &mut Response<Bytes>,
) {
    const INVALID_ARGUMENT: u16 = 3;
    const PERMISSION_DENIED: u16 = 7;
    const RESOURCE_EXHAUSTED: u16 = 8;
    const INTERNAL: u16 = 13;
    const UNAVAILABLE: u16 = 14;
    let code = match status {
        400 => INVALID_ARGUMENT,
        500 => INTERNAL,
        403 => PERMISSION_DENIED,
        503 => UNAVAILABLE,
        _ => RESOURCE_EXHAUSTED,
    };
    *response.status_mut() = StatusCode::OK;
    *response.body_mut() = Bytes::new();
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", code.into());

    let message = percent_encoding::utf8_percent_encode(message, percent_encoding::CONTROLS);
    headers.extend(
        HeaderValue::try_from(message.to_string())
            .map(|text| (HeaderName::from_static("grpc-message"), text)),
    );
    if let Some(wait) = wait {
        headers.insert("grpc-retry-pushback-ms", micros(wait).div_ceil(1_000).into());
    }
}
