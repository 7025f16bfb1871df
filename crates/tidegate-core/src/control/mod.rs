//! Controllers that learn from how requests end. Like the rules, they take the time as an argument.

mod adapt;
mod auto;
mod breaker;

pub use adapt::{Adapter, Pressure, Thresholds};
pub use auto::{AutoLimit, Call};
pub use breaker::{Breaker, BreakerSettings, Pass};

use crate::Micros;

/// A whole, in millionths.
pub const WHOLE: u64 = 1_000_000;

/// How one request went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    /// How long it ran.
    pub latency: Micros,
    /// `None` if its end says nothing of the backend, as when the client hung up. It still shows
    /// that the backend took at least that long.
    pub failed: Option<bool>,
}
