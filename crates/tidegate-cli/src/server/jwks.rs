//! Fetches the keys of a policy whose `jwks` is a URL.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};

use http::{Request, Uri, header};

use tidegate::{Engine, policy::RemoteKeys};
use tokio::time::{Instant, sleep};

use crate::net::Origin;

const REFRESH_EVERY: Duration = Duration::from_secs(300);
/// Anyone can send a token that names an unknown key, so this bounds what they make us fetch.
const MIN_GAP: Duration = Duration::from_secs(5);
/// While there are no keys at all.
const RETRY_GAP: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BYTES: usize = 1 << 20;

pub(super) async fn keep_fresh(engine: Arc<Engine>) {
    let (mut last_try, mut failed) = (None::<Instant>, false);
    loop {
        if let Some(keys) = engine.policy().remote_keys() {
            let waited = |gap| last_try.is_none_or(|last| last.elapsed() >= gap);
            if waited(REFRESH_EVERY)
                || waited(RETRY_GAP) && !keys.are_loaded()
                || waited(MIN_GAP) && (failed || keys.take_unknown_key())
            {
                failed = !refresh(keys).await;
                last_try = Some(Instant::now());
            }
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// Whether it worked. If not, the last good keys stay in force.
pub(super) async fn refresh(keys: RemoteKeys<'_>) -> bool {
    let result = update(keys).await;
    let meanwhile = if keys.are_loaded() {
        "the last good keys stay in force"
    } else {
        "every token is rejected for now"
    };
    result
        .inspect_err(|error| tracing::error!("cannot fetch the JWKS, and {meanwhile}: {error:#}"))
        .is_ok()
}

/// For a command that has no server running.
pub(crate) fn fetch_keys_once(keys: RemoteKeys<'_>) -> anyhow::Result<()> {
    super::workers::runtime()?.block_on(update(keys)).context("cannot fetch the JWKS")
}

async fn update(keys: RemoteKeys<'_>) -> anyhow::Result<()> {
    let jwks = fetch(keys.url()).await?;
    Ok(keys.set(&jwks)?)
}

async fn fetch(url: &str) -> anyhow::Result<String> {
    let url: Uri = url.parse()?;
    let origin = Origin::new(&url, None, FETCH_TIMEOUT)?.through_system_proxy()?;
    let request = Request::get(url.path_and_query().map_or("/", |target| target.as_str()))
        .header(header::ACCEPT, "application/json");
    let (status, body) = origin.exchange(request, String::new(), MAX_BYTES, FETCH_TIMEOUT).await?;
    ensure!(status.is_success(), "{} answered {status}", origin.authority);
    Ok(String::from_utf8(body.into())?)
}
