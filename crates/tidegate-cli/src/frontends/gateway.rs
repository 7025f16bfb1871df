//! What the gateways' frontends share: reading a request's head, deciding it, and handing out its ticket.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Uri, request::Parts};
use tidegate::{
    Decision, Engine, TicketRegistry,
    http::{HttpRequest, error_response},
};

pub(super) const TICKET: HeaderName = HeaderName::from_static("x-tidegate-ticket");
/// Tells the gateway that there is nothing to report.
pub(super) const NO_TICKET: &str = "none";
/// A quarter of a gateway's timeout is left for the answer to travel, up to this.
const MAX_TRAVEL: Duration = Duration::from_millis(250);

/// A gateway that will report how the request ends.
pub(super) struct Reporter<'a> {
    /// The gateway's own id for the request.
    pub(super) request_id: Option<&'a str>,
    /// How long the gateway waits for the answer, after which it may let the request through.
    pub(super) timeout: Option<&'a str>,
}

pub(super) struct Admitted {
    /// `None` if an earlier check admitted the same request.
    pub(super) decision: Option<Decision>,
    /// `None` if there is nothing to report.
    pub(super) ticket: Option<String>,
}

/// `None` if a name or a value is not valid in HTTP, or there are too many.
pub(super) fn header_map<'a>(
    lines: impl Iterator<Item = (&'a [u8], &'a [u8])>,
) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in lines {
        headers
            .try_append(HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(value).ok()?)
            .ok()?;
    }
    Some(headers)
}

/// `None` for a request that the proxy would not read either.
pub(super) fn request_head(method: &[u8], target: &[u8], headers: HeaderMap) -> Option<Parts> {
    let (mut head, ()) = http::Request::new(()).into_parts();
    // CONNECT has no path.
    let target = if target.is_empty() { b"/" } else { target };
    (head.method, head.uri) = (Method::from_bytes(method).ok()?, Uri::try_from(target).ok()?);
    head.headers = headers;
    Some(head)
}

/// A client can bring this about, so it must not be an error, on which a gateway may fail open.
pub(super) fn unreadable_request() -> Response<Bytes> {
    error_response(StatusCode::BAD_REQUEST, "The request's target or headers are not valid.")
}

/// Decides a request and waits for its turn, or gives the response that turns it away.
pub(super) async fn admit(
    engine: &Engine,
    request: &HttpRequest<'_>,
    timeout: Option<Duration>,
) -> Result<Decision, Response<Bytes>> {
    match engine.admit_for_gateway(request, timeout).await {
        Ok(decision) if decision.is_allowed() => Ok(decision),
        Ok(decision) => Err(request.refusal(&decision)),
        Err(error) => Err(request.rejection(&engine.policy(), &error)),
    }
}

/// As [`admit`], for a gateway that reports how the request ends.
pub(super) async fn admit_with_ticket(
    engine: &Engine,
    request: HttpRequest<'_>,
    Reporter { request_id, timeout }: Reporter<'_>,
) -> Result<Admitted, Response<Bytes>> {
    let tickets = engine.tickets();
    // nginx asks again after an internal redirect.
    if let Some(ticket) = request_id.and_then(|id| tickets.issued_for(id)) {
        return Ok(Admitted { decision: None, ticket: Some(ticket) });
    }
    let timeout = timeout.and_then(|text| humantime::parse_duration(text).ok());
    let timeout = timeout.map_or(Duration::MAX, |time| time - (time / 4).min(MAX_TRAVEL));
    let timeout = Some(timeout.min(TicketRegistry::MAX_WAIT));
    let mut decision = admit(engine, &request.reported_by_ticket(), timeout).await?;
    let ticket = match (decision.take_ticket(), request_id) {
        (None, _) => None,
        (Some(ticket), Some(id)) => Some(tickets.issue_for(ticket, id).await),
        (Some(ticket), None) => Some(tickets.issue(ticket).await),
    };
    Ok(Admitted { decision: Some(decision), ticket })
}
