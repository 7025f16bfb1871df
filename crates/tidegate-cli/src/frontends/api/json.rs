//! JSON bodies, in and out.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Body;
use serde::{Deserialize, Serialize};
use tidegate::http::error_response;

use crate::{
    frontends::body::{BODY_TIMEOUT, Gathered, MAX_BODY_BYTES, Overflow},
    net::content_length,
    server::RequestBody,
};

pub(in crate::frontends) async fn read_body(
    request: Request<RequestBody>,
) -> Result<Bytes, Response<Bytes>> {
    let (head, mut body) = request.into_parts();
    // A browser lets any page post a form or plain text to loopback, but asks us first about JSON.
    let is_json = |media_type: &HeaderValue| media_type.as_bytes().starts_with(b"application/json");
    if head.headers.contains_key(header::ORIGIN)
        && !head.headers.get(header::CONTENT_TYPE).is_some_and(is_json)
    {
        return Err(error_response(StatusCode::FORBIDDEN, "A web page may not use this API."));
    }

    if content_length(&head.headers).is_some_and(|length| length > MAX_BODY_BYTES as u64) {
        return Err(refusal(Overflow::TooLarge));
    }
    let reading = async {
        let mut gathered = Gathered::default();
        while !body.is_end_stream()
            && let Some(frame) = body.frame().await
        {
            let frame = frame
                .map_err(|_| error_response(StatusCode::BAD_REQUEST, "The body was cut short."))?;
            frame.into_data().map_or(Ok(()), |data| gathered.add(data, 0)).map_err(refusal)?;
        }
        Ok(gathered.finish())
    };
    let too_slow =
        |_| Err(error_response(StatusCode::REQUEST_TIMEOUT, "The body took more than 10 seconds."));
    tokio::time::timeout(BODY_TIMEOUT, reading).await.unwrap_or_else(too_slow)
}

fn refusal(overflow: Overflow) -> Response<Bytes> {
    match overflow {
        Overflow::TooLarge => {
            error_response(StatusCode::PAYLOAD_TOO_LARGE, "The body is larger than 1 MiB.")
        }
        Overflow::NoRoom => error_response(
            StatusCode::SERVICE_UNAVAILABLE,
            "Too many large bodies are being sent at once.",
        ),
    }
}

/// The error is for the caller, and names the cause.
pub(in crate::frontends) fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, String> {
    let text = str::from_utf8(body).map_err(|_| "The body is not UTF-8.")?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        match error.is_data() {
            true => error.to_string(),
            false => format!("The body is not JSON: {error}"),
        }
    })
}

pub(in crate::frontends) fn respond(status: u16, body: &impl Serialize) -> Response<Bytes> {
    respond_within(512, status, body)
}

/// `room` is a guess at its length.
pub(super) fn respond_within(room: usize, status: u16, body: &impl Serialize) -> Response<Bytes> {
    let mut json = Vec::with_capacity(room);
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
