//! What changes in a message's head as it crosses the proxy.

use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, Uri, Version,
    header::{self, Entry},
    request::Parts,
    uri::{Authority, PathAndQuery},
};

use crate::{net::Origin, server::Caller};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// With no host, or two, the limits and the backend could disagree on which site was asked for.
pub(super) fn check_host(head: &Parts) -> Result<(), &'static str> {
    let mut hosts = head.headers.get_all(header::HOST).iter();
    match (hosts.next(), hosts.next()) {
        (_, Some(_)) => Err("The request has more than one Host header."),
        (Some(host), _) if host.as_bytes().iter().any(|byte| b"@/\\?#, ".contains(byte)) => {
            Err("The Host header is not a host.")
        }
        (None, _) if head.version != Version::HTTP_10 && head.uri.host().is_none() => {
            Err("The request has no Host header.")
        }
        _ => Ok(()),
    }
}

fn tokens(value: &HeaderValue) -> impl Iterator<Item = &str> {
    value.to_str().unwrap_or_default().split(',').map(str::trim)
}

fn lists(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    headers.get_all(name).iter().flat_map(tokens).any(|listed| listed.eq_ignore_ascii_case(token))
}

/// No other upgrade is carried. Through `h2c`, a client could send requests that we never see.
pub(super) fn asks_for_websocket(head: &Parts) -> bool {
    lists(&head.headers, header::UPGRADE, "websocket")
        && lists(&head.headers, header::CONNECTION, "upgrade")
}

fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) {
    let names: Vec<HeaderName> =
        headers.keys().filter(|name| unwanted(name.as_str())).cloned().collect();
    names.into_iter().for_each(|name| drop(headers.remove(name)));
}

/// Done before a request is decided, or a client could show the limits a header that the backend
/// never gets.
pub(super) fn remove_named_by_connection(headers: &mut HeaderMap) {
    // The first two say where a message goes and where it ends, which is never up to one hop. The
    // others are dealt with by name.
    let stays = |name: &str| {
        ["host", "content-length", "transfer-encoding", "keep-alive", "te", "upgrade"]
            .iter()
            .any(|kept| name.eq_ignore_ascii_case(kept))
    };
    let named =
        headers.get_all(header::CONNECTION).iter().flat_map(tokens).filter(|name| !stays(name));
    let named: Vec<HeaderName> = named.filter_map(|name| name.parse().ok()).collect();
    named.into_iter().for_each(|name| drop(headers.remove(name)));
}

fn remove_hop_by_hop(headers: &mut HeaderMap, keeps_websocket: bool) {
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
    remove_named_by_connection(headers);
    headers.remove(header::CONNECTION);
    remove_where(headers, |name| {
        matches!(
            name,
            "keep-alive"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "proxy-connection"
                | "te"
                | "upgrade"
        )
    });
    if keeps_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

fn joined<'a>(lines: impl Iterator<Item = &'a [u8]>, between: &[u8]) -> Option<HeaderValue> {
    HeaderValue::try_from(lines.collect::<Vec<_>>().join(between)).ok()
}

fn spelt(ip: std::net::IpAddr) -> Option<HeaderValue> {
    // With room from the start, it is not moved as it grows.
    let mut text = String::with_capacity(40);
    std::fmt::Write::write_fmt(&mut text, format_args!("{ip}")).ok()?;
    HeaderValue::from_str(&text).ok()
}

pub(super) fn prepare_request(
    head: &mut Parts,
    caller: Caller,
    is_trusted: bool,
    host: Option<&HeaderValue>,
    is_websocket: bool,
) {
    let headers = &mut head.headers;
    let takes_trailers = lists(headers, header::TE, "trailers");
    remove_hop_by_hop(headers, is_websocket);
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    // We answer `Expect` ourselves. And only a trusted proxy may speak for someone else.
    remove_where(headers, |name| {
        // CGI and its heirs read `_` as `-`.
        let name = if name.contains('_') { &name.replace('_', "-") } else { name };
        name == "expect"
            || !is_trusted
                && (name.starts_with("x-forwarded-") || matches!(name, "forwarded" | "x-real-ip"))
    });

    // The host that the limits saw is the one that the backend gets.
    let in_target = head
        .uri
        .authority()
        .and_then(|authority| authority.as_str().rsplit('@').next()?.parse().ok());
    if let Some(asked_for) = in_target.or_else(|| headers.get(header::HOST).cloned()) {
        headers.entry(FORWARDED_HOST).or_insert_with(|| asked_for.clone());
        headers.insert(header::HOST, asked_for);
    }
    if let Some(host) = host {
        headers.insert(header::HOST, host.clone());
    }
    headers.entry(FORWARDED_PROTO).or_insert(HeaderValue::from_static(if caller.uses_tls {
        "https"
    } else {
        "http"
    }));
    let peer = spelt(caller.ip);
    let hops = match is_trusted && headers.contains_key(FORWARDED_FOR) {
        true => joined(
            headers.get_all(FORWARDED_FOR).iter().chain(&peer).map(HeaderValue::as_bytes),
            b", ",
        ),
        false => peer,
    };
    if let Some(hops) = hops {
        headers.insert(FORWARDED_FOR, hops);
    }

    // HTTP/2 may send each cookie on a line of its own, which HTTP/1 servers do not expect.
    let cookies = headers.get_all(header::COOKIE);
    if cookies.iter().nth(1).is_some()
        && let Some(cookies) = joined(cookies.iter().map(HeaderValue::as_bytes), b"; ")
    {
        headers.insert(header::COOKIE, cookies);
    }
}

/// A prepared request, in the form that a connection's version of HTTP wants.
pub(super) fn outgoing(
    head: &Parts,
    has_body: bool,
    upstream: &Origin,
    http2: bool,
) -> Request<()> {
    let target = head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
    let mut headers = head.headers.clone();
    let mut uri = http::uri::Parts::default();
    uri.path_and_query = Some(target);
    if http2 {
        let host =
            headers.remove(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        uri.authority = Some(host.unwrap_or_else(|| upstream.authority.clone()));
        uri.scheme = Some(upstream.scheme());
    } else {
        if let Entry::Vacant(host) = headers.entry(header::HOST)
            && let Ok(own) = upstream.authority.as_str().parse()
        {
            host.insert(own);
        }
        // Left to itself, hyper would drop a GET's body of unknown length.
        if has_body && !headers.contains_key(header::CONTENT_LENGTH) {
            headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
    }
    let mut request = Request::new(());
    *request.method_mut() = head.method.clone();
    *request.uri_mut() = Uri::from_parts(uri).unwrap_or_default();
    *request.headers_mut() = headers;
    request
}

pub(super) fn prepare_response<B>(response: &mut Response<B>, switches_to_websocket: bool) {
    remove_hop_by_hop(response.headers_mut(), switches_to_websocket);
    // An HTTP/1.0 backend should not cost the client its keep-alive.
    *response.version_mut() = Version::HTTP_11;
}
