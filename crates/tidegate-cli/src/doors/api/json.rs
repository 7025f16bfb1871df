//! JSON bodies, in and out.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use serde::{Deserialize, Serialize};
use tidegate::http::error_response;

use crate::doors::{BODY_TIMEOUT, MAX_BODY_BYTES};

pub(in crate::doors) async fn read_body(
    request: Request<Incoming>,
) -> Result<Bytes, Response<Bytes>> {
    let (head, body) = request.into_parts();
    // A browser lets any page post a form or plain text to loopback, but asks us first about JSON.
    let is_json = |media_type: &HeaderValue| media_type.as_bytes().starts_with(b"application/json");
    if head.headers.contains_key(header::ORIGIN)
        && !head.headers.get(header::CONTENT_TYPE).is_some_and(is_json)
    {
        return Err(error_response(StatusCode::FORBIDDEN, "A web page may not use this API."));
    }

    let too_large =
        || error_response(StatusCode::PAYLOAD_TOO_LARGE, "The body is larger than 1 MiB.");
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(_)) => Err(error_response(StatusCode::BAD_REQUEST, "The body was cut short.")),
        Err(_) => {
            Err(error_response(StatusCode::REQUEST_TIMEOUT, "The body took more than 10 seconds."))
        }
    }
}

/// The error is for the caller, and names the cause.
pub(in crate::doors) fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, String> {
    let text = str::from_utf8(body).map_err(|_| "The body is not UTF-8.")?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        match error.is_data() {
            true => error.to_string(),
            false => format!("The body is not JSON: {error}"),
        }
    })
}

pub(in crate::doors) fn respond(status: u16, body: &impl Serialize) -> Response<Bytes> {
    let mut json = Vec::with_capacity(512);
    if let Err(error) = serde_json::to_writer(&mut json, body) {
        return error_response(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string());
    }
    let mut response = Response::new(Bytes::from(json));
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or_default();
    *response.headers_mut() = HeaderMap::with_capacity(10);
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
