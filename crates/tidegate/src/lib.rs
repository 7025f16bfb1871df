//! Exact rate limiting, in one line or from a policy file.
//!
//! ```
//! let limiter = tidegate::Limiter::new("100/s".parse()?);
//! if limiter.check("alice").is_allowed() {
//!     // serve the request
//! }
//! # Ok::<(), tidegate::RateError>(())
//! ```
//!
//! # Which piece?
//!
//! | To limit | Use | Feature |
//! |---|---|---|
//! | Anything, at one rate for each key | [`Limiter::check`] | |
//! | Your own calls to something else | [`Limiter::wait`], or [`Limiter::reserve`] to learn the delay first | |
//! | The items of a stream | `Pace` | `stream` |
//! | A function or method | `#[rate_limit("100/s", key = user_id)]` | `macros` |
//! | An axum, tonic or hyper server | `http::RateLimitLayer` | `axum`, `tonic` or `tower` |
//! | Anything, by several limits, tiers and concurrency | An `Engine` with a `Policy` | `policy` (default) |
//! | The same, across many processes | `EngineBuilder::redis` | `redis` |
//! | By asking a `tidegate serve` | `client::Client` | `client` |
//! | Your calls to somebody's API, by what its headers say | `client::Polite`, a reqwest middleware | `polite` |
//!
//! The layer, the attribute and the server all run the same `Engine`, so one policy file gives the same
//! decisions in each. `jwt` adds attributes from verified bearer tokens, and `http` works with the `http`
//! crate's types without tower.
//!
//! The default features bring no async runtime, and whatever waits here works on any. Only the layer and
//! the two clients need tokio.
//!
//! # Testing
//!
//! Give a builder a [`ManualClock`]. Limits then refill, and waits end, only when you move it.

#[cfg(feature = "macros")]
#[doc(hidden)]
pub mod attribute;
#[cfg(any(feature = "client", feature = "polite"))]
pub mod client;
mod clock;
mod key;
mod limiter;
mod queues;
mod random;
mod refused;
#[cfg(all(test, feature = "policy"))]
mod simulation;
mod store;
mod verdict;

pub use clock::{Clock, ManualClock};
pub use jiff::tz::TimeZone;
pub use key::Key;
#[cfg(feature = "stream")]
pub use limiter::Pace;
pub use limiter::{Limiter, LimiterBuilder, Reservation, Wait};
pub use refused::Refused;
pub use store::memory::MemoryUsage;
pub use tidegate_core::{Algorithm, QuotaError, Rate, RateError};
pub use verdict::Verdict;
#[cfg(feature = "macros")]
pub use {attribute::set_engine, tidegate_macros::rate_limit};

#[cfg(feature = "policy")]
mod admin;
#[cfg(feature = "policy")]
mod admission;
#[cfg(feature = "policy")]
mod controller;
#[cfg(feature = "policy")]
mod decision;
#[cfg(feature = "policy")]
#[doc(hidden)]
pub mod document;
#[cfg(feature = "policy")]
mod engine;
#[cfg(feature = "policy")]
mod envoy;
#[cfg(feature = "policy")]
mod ledger;
#[cfg(feature = "policy")]
mod meter;
#[cfg(feature = "policy")]
mod metrics;
#[cfg(feature = "policy")]
mod node;
#[cfg(feature = "policy")]
mod plan;
#[cfg(feature = "policy")]
pub mod policy;
#[cfg(feature = "policy")]
mod request;
#[cfg(feature = "policy")]
mod secrecy;
#[cfg(feature = "policy")]
mod snapshot;
#[cfg(feature = "policy")]
mod tally;
#[cfg(feature = "policy")]
mod ticket;

#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "tls")]
#[doc(hidden)]
pub mod tls;

#[cfg(feature = "redis")]
pub use store::redis::{RedisError, RedisSettings};
#[cfg(feature = "policy")]
pub use {
    admin::{Explanation, LimitExplanation},
    controller::Signals,
    decision::Decision,
    document::LoadError,
    engine::{Engine, EngineBuilder, EngineError, Pending},
    ledger::Ending,
    policy::Policy,
    request::{Request, RequestError},
    ticket::Ticket,
};

// These are public for the sake of `tidegate serve`, and may change in any release.
#[cfg(feature = "policy")]
#[doc(hidden)]
pub use {
    envoy::{Call, CallDecision, Descriptor, DescriptorStatus},
    policy::attributes::{address::parse_address, fields::decode_text},
    request::parse_cost,
    ticket::{Report, TicketError, TicketRegistry},
};

/// For whoever runs an [`Engine`]: its [figures](Engine::stats), and [bans, overrides and resets](Engine::admin).
#[cfg(feature = "policy")]
pub mod operate {
    pub use crate::{
        admin::{Admin, ControlError, KeyUsage},
        meter::Distribution,
        metrics::{LimitStats, RedisStats, Stats},
        plan::CounterKey,
        snapshot::{Control, Effect},
    };
    #[doc(hidden)]
    pub use crate::{
        decision::LimitPart,
        engine::{Decided, Description, Journal, Observer, SavedState, StateError},
        meter::{Counts, Timings},
        secrecy::{is_secret_name, shown},
    };
}
