//! `#[rate_limit]` in its three manners: refuse, fall back and wait.
//!
//! ```sh
//! cargo run -p tidegate --features macros,axum --example attribute
//! curl -i http://127.0.0.1:3000/export/7
//! curl -i http://127.0.0.1:3000/search/tides
//! curl -i http://127.0.0.1:3000/notify
//! ```

use axum::{Router, extract::Path, routing::get};
use tidegate::{Engine, Refused, rate_limit};

/// With the `axum` feature, a `Refused` is a 429 with `Retry-After`.
#[rate_limit("1/min", key = user_id)]
async fn export(Path(user_id): Path<u64>) -> Result<String, Refused> {
    Ok(format!("the data of user {user_id}\n"))
}

/// Its number is in the policy.
#[rate_limit(limit = "search", fallback = popular)]
async fn search(words: Path<String>) -> String {
    format!("fresh results for {}\n", *words)
}

async fn popular(_words: Path<String>) -> String {
    "popular results\n".into()
}

/// As for a provider that takes five messages a second, evenly spaced.
#[rate_limit("5/s", burst = 1, wait)]
async fn notify() -> &'static str {
    "sent\n"
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Or `Engine::from_file("policy.yaml")?`, which reloads.
    tidegate::set_engine(Engine::new("limits: [{name: search, rate: 2/min}]".parse()?)?);

    let app = Router::new()
        .route("/export/{user_id}", get(export))
        .route("/search/{words}", get(search))
        .route("/notify", get(notify));
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    Ok(axum::serve(tokio::net::TcpListener::bind(address).await?, app).await?)
}
