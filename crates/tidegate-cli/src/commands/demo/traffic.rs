//! Made-up clients, so that the dashboard has something to show.

use std::{net::SocketAddr, time::Duration};

use http::Request;

use crate::{net::Origin, server::runtime};

/// An API key, a path, and requests a second.
const CLIENTS: [(Option<&str>, &str, f64); 6] = [
    (Some("k-alice"), "/hello", 30.0),
    // These two are far over their limits.
    (Some("k-bob"), "/hello", 45.0),
    (None, "/hello", 4.0),
    // Carol asks for three times the reports that the backend can make, and the others do not feel it.
    (Some("k-carol"), "/reports", 300.0),
    (Some("k-alice"), "/reports", 5.0),
    (Some("k-bob"), "/reports", 3.0),
];

/// It ends with the process.
pub(super) fn start(proxy: SocketAddr) -> anyhow::Result<()> {
    let timeout = Duration::from_secs(30);
    let (origin, runtime) = (
        std::sync::Arc::new(Origin::of_upstream(&format!("http://{proxy}"), None, timeout)?),
        runtime()?,
    );
    for (nth, (key, path, rate)) in CLIENTS.into_iter().enumerate() {
        let origin = origin.clone();
        runtime.spawn(async move {
            let start = tokio::time::Instant::now();
            loop {
                let tide =
                    1.0 + 0.5 * (start.elapsed().as_secs_f64() / 6.0 + 2.0 * nth as f64).sin();
                tokio::time::sleep(Duration::from_secs_f64((0.5 + fastrand::f64()) / rate / tide))
                    .await;
                let request = key
                    .iter()
                    .fold(Request::get(path), |request, key| request.header("x-api-key", *key));
                let origin = origin.clone();
                tokio::spawn(async move {
                    origin.exchange(request, String::new(), 1 << 10, timeout).await.is_ok()
                });
            }
        });
    }
    std::thread::Builder::new()
        .name("traffic".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(())
}
