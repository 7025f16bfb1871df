//! The ways in. A frontend translates to and from the engine, and holds no limiting logic.

pub(crate) mod admin;
pub(crate) mod api;
mod body;
pub(crate) mod completions;
pub(crate) mod envoy;
mod gateway;
pub(crate) mod haproxy;
pub(crate) mod proxy;

use tidegate::Engine;

use crate::server::Lifecycle;

/// Describes the JSON API and the admin API.
fn openapi() -> http::Response<bytes::Bytes> {
    static DOCUMENT: std::sync::LazyLock<serde_json::Value> = std::sync::LazyLock::new(|| {
        serde_saphyr::from_str(include_str!("openapi.yaml")).unwrap_or_default()
    });
    api::json::respond(200, &*DOCUMENT)
}

fn readiness_error(engine: &Engine, lifecycle: &Lifecycle) -> Option<&'static str> {
    if lifecycle.draining.is_cancelled() {
        Some("The server is draining.")
    } else if lifecycle.awaits_resources.load(std::sync::atomic::Ordering::Relaxed) {
        Some("The policies have not come from Kubernetes yet.")
    } else if engine.policy().remote_keys().is_some_and(|keys| !keys.are_loaded()) {
        Some("The JWKS has not been fetched yet.")
    } else {
        None
    }
}
