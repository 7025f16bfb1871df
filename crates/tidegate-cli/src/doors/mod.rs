//! The ways in. A door translates to and from the engine, and holds no limiting logic.

pub(crate) mod api;
pub(crate) mod envoy;
pub(crate) mod proxy;

use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};
use tidegate::{
    Decision, Engine,
    http::{HttpRequest, error_response},
};

use crate::server::Lifecycle;

/// For a JSON body or a gRPC message.
const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

fn why_not_ready(engine: &Engine, lifecycle: &Lifecycle) -> Option<&'static str> {
    if lifecycle.draining.is_cancelled() {
        Some("The server is draining.")
    } else if engine.policy().remote_keys().is_some_and(|keys| !keys.are_loaded()) {
        Some("The JWKS has not been fetched yet.")
    } else {
        None
    }
}

/// Rounded up, so that waiting this long is enough.
pub(crate) fn whole_millis(wait: Duration) -> u64 {
    wait.as_micros().div_ceil(1_000).try_into().unwrap_or(u64::MAX)
}

/// Decides a request and waits for its turn, or gives the response that turns it away.
async fn admit(engine: &Engine, request: HttpRequest<'_>) -> Result<Decision, Response<Bytes>> {
    let pending = engine.submit_http(&request).map_err(|error| {
        let mut response = error_response(StatusCode::BAD_REQUEST, &error.to_string());
        request.let_the_page_read(&mut response);
        response
    })?;
    let decision = pending.await;
    if !decision.is_allowed() {
        return Err(request.refusal(&decision));
    }
    if !decision.delay().is_zero() {
        tokio::time::sleep(decision.delay()).await;
    }
    Ok(decision)
}
