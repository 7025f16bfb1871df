//! An axum server with a limit for each address, and a higher one for each signed-in user.
//!
//! ```sh
//! cargo run -p tidegate --features axum --example axum
//! curl -i http://127.0.0.1:3000/
//! curl -i -H 'Authorization: Bearer ann-secret' http://127.0.0.1:3000/
//! ```

use std::net::SocketAddr;

use axum::{Router, extract::Request, middleware, routing::get};
use tidegate::{Policy, http::RateLimitLayer, policy::Limit};

#[derive(Clone)]
struct User {
    name: &'static str,
}

/// Stands in for your authentication.
async fn sign_in(mut request: Request) -> Request {
    if request.headers().get("authorization").is_some_and(|token| token == "Bearer ann-secret") {
        request.extensions_mut().insert(User { name: "ann" });
    }
    request
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Or `RateLimitLayer::from_file("policy.yaml")?`, which reloads.
    let policy = Policy::builder()
        .limit(Limit::rate("anonymous", "2/min").key("ip").except("user", "*"))
        .limit(Limit::rate("per-user", "100/min").key("user"))
        .build()?;
    let limits = RateLimitLayer::from_policy(policy)?.attribute("user", |user: &User| user.name);

    // The layer that is added last runs first.
    let app = Router::new()
        .route("/", get(async || "Hello\n"))
        .layer(limits)
        .layer(middleware::map_request(sign_in));

    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
