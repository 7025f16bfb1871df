//! Exact rate limiting, in one line or from a policy file.
//!
//! For one rate, use a [`Limiter`]. It needs no runtime and no clean-up:
//!
//! ```
//! let limiter = tidegate::Limiter::new("100/s".parse()?);
//! if limiter.check("alice").is_allowed() {
//!     // serve the request
//! }
//! # Ok::<(), tidegate::RateError>(())
//! ```
//!
//! For several limits at once, tiers, matching and reloading, give a [`Policy`] to an [`Engine`].
//! It is the engine behind `tidegate serve`, so one file gives the same decisions in both.
//!
//! To test either without waiting, give it a [`ManualClock`].
//!
//! | Feature | Adds |
//! |---|---|
//! | `policy` (default) | [`Policy`] and [`Engine`] |
//! | `jwt` | Attributes from verified bearer tokens |
//! | `http` | Attributes from, and answers as, the types of the `http` crate |
//! | `redis` | One limit across many processes, through Redis |

mod clock;
mod key;
mod limiter;
mod store;
mod verdict;

pub use clock::{Clock, ManualClock};
pub use jiff::tz::TimeZone;
pub use key::Key;
pub use limiter::{Limiter, LimiterBuilder};
pub use store::memory::MemoryUsage;
pub use tidegate_core::{Algorithm, QuotaError, Rate, RateError};
pub use verdict::Verdict;

#[cfg(feature = "policy")]
pub mod document;
#[cfg(feature = "policy")]
mod engine;
#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "policy")]
pub mod policy;
#[cfg(feature = "policy")]
mod request;
#[cfg(feature = "tls")]
pub mod tls;

#[cfg(feature = "redis")]
pub use store::redis::{RedisError, RedisSettings};
#[cfg(feature = "policy")]
pub use {
    document::LoadError,
    engine::{
        Call, CallDecision, Decision, Descriptor, DescriptorStatus, Ending, Engine, EngineBuilder,
        EngineError, Explanation, LimitExplanation, Pending, Signals, Ticket, TicketError,
    },
    policy::Policy,
    request::{Request, RequestError, parse_cost},
};
