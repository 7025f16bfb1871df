//! `/v1/auth`: a gateway asks whether to pass a client's request on.

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use tidegate::{Decision, Engine, http::HttpRequest};

use crate::server::{Caller, RequestBody};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gateway {
    /// It sends our refusal to the client as it is.
    Relaying,
    /// It turns any refusal but 401 and 403 into a 500, and drops the connection if there is a body.
    Nginx,
}

/// Decides a request and waits for its turn, or gives the response that turns it away.
async fn admit(engine: &Engine, request: HttpRequest<'_>) -> Result<Decision, Response<Bytes>> {
    match engine.admit_http(&request).await {
        Ok(decision) if decision.is_allowed() => Ok(decision),
        Ok(decision) => Err(request.refusal(&decision)),
        Err(error) => Err(request.rejection(&engine.policy(), &error)),
    }
}

pub(super) async fn answer(
    engine: &Engine,
    request: Request<RequestBody>,
    caller: Caller,
    gateway: Gateway,
) -> Response<Bytes> {
    let (mut head, _) = request.into_parts();
    match admit(engine, HttpRequest::from_gateway(&head, caller.ip)).await {
        Ok(decision) => {
            // The request's map has the room, and hyper reuses it for the next request.
            let mut response = Response::default();
            head.headers.clear();
            *response.headers_mut() = head.headers;
            decision.write_headers(response.headers_mut());
            response
        }
        Err(mut refusal) => {
            // nginx would take a 400 for our failure, and may be set to let the request through.
            // That suits a broken configuration, but not something a client can bring about.
            let names_a_request =
                head.headers.get("x-forwarded-uri").is_some_and(|uri| !uri.is_empty());
            if gateway == Gateway::Nginx && names_a_request {
                let meant = refusal.status().as_u16().into();
                refusal.headers_mut().insert("x-tidegate-status", meant);
                *refusal.status_mut() = StatusCode::FORBIDDEN;
                *refusal.body_mut() = Bytes::new();
                refusal.headers_mut().remove(header::CONTENT_TYPE);
            }
            refusal
        }
    }
}
