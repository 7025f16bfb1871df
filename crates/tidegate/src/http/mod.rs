//! The engine's side of HTTP: a request's attributes, and a decision's headers and body.
//!
//! ```
//! use tidegate::{Engine, http::HttpRequest};
//!
//! let engine = Engine::new("limits: [{name: per-ip, key: ip, rate: 1/min}]".parse()?)?;
//! let (head, ()) = http::Request::get("/hello").body(())?.into_parts();
//! let request = HttpRequest::from_client(&head, "192.0.2.1".parse()?);
//!
//! assert!(engine.check_http(&request)?.is_allowed());
//!
//! let refusal = request.refusal(&engine.check_http(&request)?);
//! assert_eq!(refusal.status(), 429);
//! assert_eq!(refusal.headers()["retry-after"], "60");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backend_headers;
mod headers;
#[cfg(feature = "tower")]
mod layer;
mod refusal;
#[cfg(any(feature = "axum", feature = "tonic"))]
mod refused;
mod request;

#[doc(hidden)]
pub use backend_headers::BackendHeaders;
#[cfg(feature = "tower")]
pub use layer::{InFlight, RateLimit, RateLimitLayer, ResponseBody, ResponseFuture};
pub use refusal::error_response;
#[cfg(feature = "tonic")]
pub(crate) use refusal::into_grpc;
pub use request::HttpRequest;
