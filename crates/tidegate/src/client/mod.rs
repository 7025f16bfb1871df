//! The caller's side: asking a Tidegate server, and keeping to anybody's limits.

#[cfg(feature = "client")]
mod api;
#[cfg(feature = "polite")]
mod polite;

#[cfg(feature = "client")]
pub use api::{Answer, Client, ClientError, RemoteTicket, WhenDown};
#[cfg(feature = "polite")]
pub use polite::Polite;
