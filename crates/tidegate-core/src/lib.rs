//! The arithmetic of Tidegate's rate limits.
//!
//! Nothing here reads a clock, takes a lock or does I/O. A [`Rule`] says what is allowed, a
//! [`State`] is what one key has used, and time is an argument. Every answer equals that of exact
//! rational arithmetic on whole microseconds.
//!
//! ```
//! use tidegate_core::{Quota, SECOND, State};
//!
//! let rule = Quota::new("3/s".parse()?).rule()?;
//! let mut state = State::default();
//! let now = 100 * SECOND;
//!
//! assert!(rule.fits(&state, now, 3));
//! rule.charge(&mut state, now, 3, |_bytes| true);
//! assert!(!rule.fits(&state, now + 333_333, 1));
//! assert!(rule.fits(&state, now + 333_334, 1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The caller keeps two conditions: `now` is at most [`MAX_TIME`], and never decreases for one
//! state.

mod adjustment;
mod bucket;
pub mod control;
mod outcome;
mod quota;
mod rate;
mod rule;
mod state;
mod terms;
mod window;

pub use adjustment::Adjustment;
pub use outcome::{Outcome, Retry};
pub use quota::{Algorithm, Quota, QuotaError};
pub use rate::{Rate, RateError, parse_count};
pub use rule::{Adoption, Ask, Rule};
pub use state::State;
pub use terms::Terms;
pub use window::History;

/// A length of time, or an instant counted from the Unix epoch, in microseconds.
pub type Micros = u64;

/// One second.
pub const SECOND: Micros = 1_000_000;
const DAY: Micros = 86_400 * SECOND;

// These three bounds keep every state within `State::WORD_BITS`, and every count and instant below
// 2^53, where a double still holds them exactly.

/// The largest count, burst or queue.
pub const MAX_COUNT: u64 = 100_000_000_000_000;
/// The longest period or wait: ten years.
pub const MAX_PERIOD: Micros = 3_650 * DAY;
/// The last instant: the start of the year 2200.
pub const MAX_TIME: Micros = 7_258_118_400 * SECOND;

/// `dividend / divisor`, saturating. Nearly every dividend fits 64 bits, where division is one
/// instruction and not a library call.
#[inline]
fn div_floor(dividend: u128, divisor: std::num::NonZeroU64) -> u64 {
    match u64::try_from(dividend) {
        Ok(narrow) => narrow / divisor,
        Err(_) => u64::try_from(dividend / u128::from(divisor.get())).unwrap_or(u64::MAX),
    }
}

/// Like [`div_floor`], rounding up.
#[inline]
fn div_ceil(dividend: u128, divisor: std::num::NonZeroU64) -> u64 {
    div_floor(dividend + u128::from(divisor.get() - 1), divisor)
}

#[inline]
fn wide_mul(left: u64, right: u64) -> u128 {
    u128::from(left) * u128::from(right)
}

fn gcd(left: u128, right: u128) -> u128 {
    if right == 0 { left } else { gcd(right, left % right) }
}
