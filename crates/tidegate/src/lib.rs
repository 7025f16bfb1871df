//! Exact rate limiting.
mod clock;
mod key;
mod limiter;
mod store;
mod verdict;

pub use clock::{Clock, ManualClock};
pub use jiff::tz::TimeZone;
pub use key::Key;
pub use limiter::{Limiter, LimiterBuilder};
pub use store::memory::{MemoryUsage, TooManyRates};
pub use tidegate_core::{Algorithm, QuotaError, Rate, RateError};
pub use verdict::Verdict;
