//! `/v1/auth` and `/v1/start`: a gateway asks whether to pass a client's request on.

use std::collections::BTreeSet;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header, request::Parts};
use tidegate::{
    Engine,
    http::{HttpRequest, error_response},
};

use crate::{
    frontends::gateway::{self, Admitted, NO_TICKET, Reporter, TICKET},
    server::{Caller, RequestBody},
};

/// How a gateway asks. The route says so, since a client could add a header.
#[derive(Clone, Copy)]
pub(super) struct Gateway {
    /// nginx turns any refusal but 401 and 403 into a 500, and drops the connection if there is a body.
    pub(super) is_nginx: bool,
    /// It takes a ticket, and reports how the request ends.
    pub(super) reports: bool,
}

pub(super) async fn answer(
    engine: &Engine,
    request: Request<RequestBody>,
    caller: Caller,
    gateway: Gateway,
) -> Response<Bytes> {
    let (mut head, _) = request.into_parts();
    let request = HttpRequest::from_gateway(&head, caller.ip);
    let for_backend = engine.backend_headers(&request);
    // Only the gateway could remove such a header, and its file may not have a line for it.
    let admitted = if let Some(name) = for_backend.forged_in(&head.headers).next() {
        Err(error_response(StatusCode::BAD_REQUEST, &format!("A client may not send {name}.")))
    } else {
        admit(engine, request, &head.headers, gateway).await
    };
    let Admitted { decision, ticket } = match admitted {
        Ok(admitted) => admitted,
        Err(refusal) if gateway.is_nginx => return refusal_for_nginx(refusal, &head),
        Err(refusal) => return refusal,
    };

    // Reusing the request's map saves an allocation, and hyper takes it back for the next request.
    head.headers.clear();
    let mut response = Response::default();
    let headers = response.headers_mut();
    *headers = head.headers;
    for_backend.write(headers);
    if let Some(decision) = decision {
        decision.write_headers(headers);
    }
    if let Some(Ok(ticket)) = ticket.map(HeaderValue::try_from) {
        headers.insert(TICKET, ticket);
        if !gateway.is_nginx {
            write_cost_headers(engine, headers);
        }
    } else if gateway.reports {
        headers.insert(TICKET, HeaderValue::from_static(NO_TICKET));
    }
    response
}

async fn admit(
    engine: &Engine,
    request: HttpRequest<'_>,
    headers: &HeaderMap,
    gateway: Gateway,
) -> Result<Admitted, Response<Bytes>> {
    if !gateway.reports {
        let decision = gateway::admit(engine, &request, None).await?;
        return Ok(Admitted { decision: Some(decision), ticket: None });
    }
    let text = |name| headers.get(name)?.to_str().ok();
    let reporter =
        Reporter { request_id: text("x-tidegate-request"), timeout: text("x-tidegate-timeout") };
    // Boxing keeps the future small for the other routes.
    Box::pin(gateway::admit_with_ticket(engine, request, reporter)).await
}

/// Names the response headers that the gateway has to report.
fn write_cost_headers(engine: &Engine, headers: &mut HeaderMap) {
    let policy = engine.policy();
    let names: Vec<_> = policy.cost_headers().collect::<BTreeSet<_>>().into_iter().collect();
    if !names.is_empty()
        && let Ok(names) = names.join(" ").try_into()
    {
        headers.insert("x-tidegate-settle", names);
    }
}

fn refusal_for_nginx(mut refusal: Response<Bytes>, head: &Parts) -> Response<Bytes> {
    // nginx would take a 400 for our failure, and may be set to let the request through.
    // That suits a broken configuration, but not something a client can bring about.
    if head.headers.get("x-forwarded-uri").is_some_and(|uri| !uri.is_empty()) {
        let meant = refusal.status().as_u16().into();
        refusal.headers_mut().insert("x-tidegate-status", meant);
        *refusal.status_mut() = StatusCode::FORBIDDEN;
        *refusal.body_mut() = Bytes::new();
        refusal.headers_mut().remove(header::CONTENT_TYPE);
    }
    refusal
}
