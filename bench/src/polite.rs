//! Fifty clients share a job and one limit. How many of their requests are refused, and how long do they take?

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::{Router, middleware::map_response, response::Response, routing::get};
use futures_util::future::join_all;
use reqwest_middleware::ClientBuilder;
use tidegate::{client::Polite, http::RateLimitLayer};

const CLIENTS: u64 = 50;
const JOB: u64 = 4_000;
const RATE: u64 = 200;
/// What naive clients sleep after a refusal.
const NAIVE_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum Manner {
    /// Each client has its own middleware, and knows nothing of the others.
    Apart,
    Together,
    Naive,
}

/// The share of requests that were refused, and the seconds that the job took.
async fn finish_the_job(limit: &str, manner: Manner) -> (f64, f64) {
    let refused = Arc::new(AtomicU64::new(0));
    let count = {
        let refused = refused.clone();
        move |response: Response| {
            refused.fetch_add((response.status() == 429).into(), Relaxed);
            std::future::ready(response)
        }
    };
    let policy =
        format!("limits: [{{name: api, rate: {RATE}/s, {limit}}}]").parse().expect("a policy");
    let app = Router::new()
        .route("/", get(async || tokio::time::sleep(Duration::from_millis(5)).await))
        .layer(RateLimitLayer::from_policy(policy).expect("a layer"))
        .layer(map_response(count));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a port");
    let url = format!("http://{}/", listener.local_addr().expect("an address"));
    let server = tokio::spawn(axum::serve(listener, app).into_future());

    let (shared, http) =
        (Polite::new(), reqwest::Client::builder().no_proxy().build().expect("a client"));
    let client = async |_| {
        let builder = ClientBuilder::new(http.clone());
        let client = match manner {
            Manner::Apart => builder.with(Polite::new()).build(),
            Manner::Together => builder.with(shared.clone()).build(),
            Manner::Naive => builder.build(),
        };
        for _ in 0..JOB / CLIENTS {
            while client.get(&url).send().await.expect("an answer").status() != 200 {
                tokio::time::sleep(NAIVE_PAUSE).await;
            }
        }
    };
    let start = Instant::now();
    join_all((0..CLIENTS).map(client)).await;
    server.abort();
    let refused = refused.load(Relaxed) as f64;
    (refused / (refused + JOB as f64), start.elapsed().as_secs_f64())
}

pub(crate) fn run() {
    println!(
        "{CLIENTS} clients, {JOB} requests, {RATE}/s between them: the share refused, and the time over the least possible"
    );
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");

    for (limit, at_once) in [
        ("burst: 200", RATE),
        ("burst: 1000", 1_000),
        ("burst: 20", 20),
        ("algorithm: fixed_window", RATE),
    ] {
        // The first fixed window is short by however much of it has gone.
        let gone = std::time::UNIX_EPOCH.elapsed().expect("the time").as_secs_f64().fract();
        let least = (JOB - at_once) as f64 / RATE as f64
            - if limit.contains("window") { gone } else { 0.0 };
        let runs = [Manner::Apart, Manner::Together, Manner::Naive]
            .map(|manner| finish_the_job(limit, manner));
        let results = runtime.block_on(join_all(runs));
        let cell =
            |nth: usize| format!("{:4.1}%, {:.2}x", 100.0 * results[nth].0, results[nth].1 / least);
        println!(
            "{limit:24} a middleware each {}   one shared {}   naive retry {}",
            cell(0),
            cell(1),
            cell(2)
        );
    }
}
