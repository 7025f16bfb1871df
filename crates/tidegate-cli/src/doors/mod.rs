//! The ways in. A door translates to and from the engine, and holds no limiting logic.

pub(crate) mod admin;
pub(crate) mod api;
mod body;
pub(crate) mod envoy;
pub(crate) mod proxy;

use std::time::{Duration, Instant};

use tidegate::Engine;

use crate::server::Lifecycle;

/// Describes the JSON API and the admin API.
fn openapi() -> http::Response<bytes::Bytes> {
    static DOCUMENT: std::sync::LazyLock<serde_json::Value> = std::sync::LazyLock::new(|| {
        serde_saphyr::from_str(include_str!("openapi.yaml")).unwrap_or_default()
    });
    api::json::respond(200, &*DOCUMENT)
}

fn why_not_ready(engine: &Engine, lifecycle: &Lifecycle) -> Option<&'static str> {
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

/// Rounded up, so that waiting this long is enough.
pub(crate) fn whole_millis(wait: Duration) -> u64 {
    wait.as_micros().div_ceil(1_000).try_into().unwrap_or(u64::MAX)
}

/// Keeps a complaint that a flood would repeat from filling the log.
#[derive(Default)]
pub(crate) struct Seldom(parking_lot::Mutex<Option<Instant>>);

impl Seldom {
    pub(crate) fn is_due(&self, every: Duration) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|last| last.elapsed() >= every);
        *last = if is_due { Some(Instant::now()) } else { *last };
        is_due
    }
}
