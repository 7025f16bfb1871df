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

/// How much of `capacity` a reserve of `share` millionths keeps. It is rounded up, but short of a whole reserve it
/// leaves at least 1 for the others.
pub fn reserved_part(capacity: u64, share: u64) -> u64 {
    let reserved = (u128::from(capacity) * u128::from(share)).div_ceil(WHOLE.into());
    let left_for_others = u64::from(share < WHOLE);
    (reserved as u64).min(capacity.saturating_sub(left_for_others))
}
