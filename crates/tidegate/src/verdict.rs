//! One limit's answer to one request.

use std::time::Duration;

use tidegate_core::{Outcome, Retry};

/// One limit's answer. Waits round up, so a retry at the stated time passes.
#[derive(Clone, Copy, Debug)]
#[must_use = "a request that is not allowed should not go ahead"]
pub struct Verdict(pub(crate) Outcome);

impl Verdict {
    /// Whether the request fitted. If the limit has a queue, also wait out [`delay`](Self::delay).
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.0.fits()
    }

    /// The most that is available at once: a bucket's burst, or a window's count.
    pub fn capacity(&self) -> u64 {
        self.0.capacity()
    }

    /// How much more could pass now without waiting.
    pub fn remaining(&self) -> u64 {
        self.0.remaining()
    }

    /// When the same request would be allowed. `None` if it was allowed, or can never fit.
    pub fn retry_after(&self) -> Option<Duration> {
        match self.0.retry()? {
            Retry::After(wait) => Some(Duration::from_micros(wait)),
            Retry::Never => None,
        }
    }

    /// How long an allowed request must wait for its turn. Zero unless the limit has a queue.
    pub fn delay(&self) -> Duration {
        Duration::from_micros(if self.is_allowed() { self.0.delay() } else { 0 })
    }

    /// How long until the limit is whole again.
    pub fn reset_after(&self) -> Duration {
        Duration::from_micros(self.0.reset_after())
    }
}
