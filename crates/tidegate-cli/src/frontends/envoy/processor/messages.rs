//! Between Envoy's messages and the types of `http`.

use std::{net::IpAddr, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, Version, request::Parts};
use tidegate::{http::BackendHeaders, parse_address};

use crate::frontends::{
    envoy::proto::{self, ext_proc::*},
    gateway::{header_map, request_head},
};

/// Each name and value, with the pseudo-headers.
fn lines(map: &Option<proto::HeaderMap>) -> impl Iterator<Item = (&[u8], &[u8])> {
    let all = map.iter().flat_map(|map| &map.headers);
    all.map(|line| {
        (
            &line.key[..],
            if line.raw_value.is_empty() { &line.value[..] } else { &line.raw_value[..] },
        )
    })
}

fn pseudo_header<'a>(map: &'a Option<proto::HeaderMap>, name: &str) -> &'a [u8] {
    lines(map).find(|(key, _)| *key == name.as_bytes()).map_or(&[], |(_, value)| value)
}

/// `:authority` becomes `Host`, and the other pseudo-headers are left out.
pub(super) fn headers(map: &Option<proto::HeaderMap>) -> Option<HeaderMap> {
    header_map(lines(map).filter_map(|(name, value)| match name {
        b":authority" => Some((&b"host"[..], value)),
        [b':', ..] => None,
        _ => Some((name, value)),
    }))
}

pub(super) fn request(map: &Option<proto::HeaderMap>) -> Option<Parts> {
    let mut head =
        request_head(pseudo_header(map, ":method"), pseudo_header(map, ":path"), headers(map)?)?;
    // Envoy does not say which version its client speaks. With this one, a gRPC call is known by its content type.
    head.version = Version::HTTP_2;
    Some(head)
}

pub(super) fn response(map: &Option<proto::HeaderMap>) -> Response<()> {
    let mut response = Response::new(());
    *response.status_mut() =
        StatusCode::from_bytes(pseudo_header(map, ":status")).unwrap_or(StatusCode::BAD_GATEWAY);
    *response.headers_mut() = headers(map).unwrap_or_default();
    response
}

/// Envoy measures this from the end of the request to the start of the response.
pub(super) fn backend_latency(response: &Response<()>) -> Option<Duration> {
    let millis = response.headers().get("x-envoy-upstream-service-time")?.to_str().ok()?;
    millis.parse().ok().map(Duration::from_millis)
}

/// Envoy's peer: the attribute `source.address` if it is sent, and otherwise the last entry of `X-Forwarded-For`.
pub(super) fn peer(attributes: &[AttributeGroup], head: &Parts) -> Option<IpAddr> {
    let mut all = attributes.iter().flat_map(|group| &group.value).flat_map(|group| &group.fields);
    let written = match all.find(|attribute| attribute.key == "source.address") {
        Some(source) => &source.value.as_ref()?.string_value[..],
        None => {
            let line = head.headers.get_all("x-forwarded-for").iter().next_back()?;
            line.as_bytes().rsplit(|byte| *byte == b',').next()?
        }
    };
    parse_address(str::from_utf8(written).ok()?)
}

/// The first line of each name replaces what is there, and the others are added to it.
fn set_headers<'a>(
    lines: impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)>,
) -> HeaderMutation {
    let (mut mutation, mut last_name) = (HeaderMutation::default(), None);
    for (name, value) in lines {
        let (key, raw_value) =
            (Bytes::copy_from_slice(name.as_ref()), Bytes::copy_from_slice(value.as_bytes()));
        mutation.set_headers.push(proto::HeaderValueOption {
            header: Some(proto::HeaderValue { key, raw_value, value: Bytes::new() }),
            append: Some(last_name.replace(name) == Some(name)),
        });
    }
    mutation
}

fn changing(mutation: HeaderMutation) -> HeadersResponse {
    HeadersResponse { response: Some(CommonResponse { header_mutation: Some(mutation) }) }
}

pub(super) fn pass_request(ours: &BackendHeaders, sent: &HeaderMap) -> HeadersResponse {
    let forged = ours.forged_in(sent).map(|name| Bytes::copy_from_slice(name.as_ref()));
    changing(HeaderMutation { remove_headers: forged.collect(), ..set_headers(ours.present()) })
}

pub(super) fn pass_response(before: &HeaderMap, after: &HeaderMap) -> HeadersResponse {
    changing(set_headers(
        after.iter().filter(|(name, _)| before.get_all(*name) != after.get_all(*name)),
    ))
}

pub(super) fn refuse(refusal: Response<Bytes>) -> ImmediateResponse {
    let (head, body) = refusal.into_parts();
    let status = Some(HttpStatus { code: head.status.as_u16().into() });
    ImmediateResponse { status, headers: Some(set_headers(head.headers.iter())), body }
}
