//! A tonic server with a limit on one method. A refused caller gets `RESOURCE_EXHAUSTED`, and the wait in
//! `grpc-retry-pushback-ms`.
//!
//! ```sh
//! cargo run -p tidegate --features tonic --example tonic
//! ```

use tidegate::http::RateLimitLayer;

/// A method is a path.
const POLICY: &str = "
limits:
  - {name: checks, match: {path: /grpc.health.v1.Health/Check}, key: ip, rate: 2/min}
  - {name: in-flight, concurrency: 100}
";

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The health service stands in for yours.
    let (_reporter, service) = tonic_health::server::health_reporter();
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:50051".into());
    tonic::transport::Server::builder()
        .layer(RateLimitLayer::from_policy(POLICY.parse()?)?)
        .add_service(service)
        .serve(address.parse()?)
        .await?;
    Ok(())
}
