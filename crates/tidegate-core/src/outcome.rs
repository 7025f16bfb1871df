//! What one counter says about one request.

use crate::{Micros, bucket::BucketOutcome, window::WindowOutcome};

/// When a request that did not fit would fit. Ordered from the shortest wait to the longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Retry {
    /// After this long and not a microsecond before, if nothing else is charged meanwhile.
    After(Micros),
    /// The cost is more than the rule ever admits at once.
    Never,
}

/// A counter's answer. Waits are counted from the time of the decision, and round up.
#[derive(Clone, Copy, Debug)]
pub struct Outcome(pub(crate) Figures);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Figures {
    Bucket(BucketOutcome),
    Window(WindowOutcome),
}

impl Outcome {
    /// Whether the request fitted.
    #[inline]
    pub fn fits(&self) -> bool {
        match &self.0 {
            Figures::Bucket(bucket) => bucket.refused.is_none(),
            Figures::Window(window) => window.retry.is_none(),
        }
    }

    /// `None` if the request fitted.
    #[inline]
    pub fn retry(&self) -> Option<Retry> {
        match &self.0 {
            Figures::Bucket(bucket) => bucket.retry(),
            Figures::Window(window) => window.retry,
        }
    }

    /// The most that is available at once.
    #[inline]
    pub fn capacity(&self) -> u64 {
        match &self.0 {
            Figures::Bucket(bucket) => bucket.bucket.burst,
            Figures::Window(window) => window.limit,
        }
    }

    /// How much more could pass now without waiting.
    #[inline]
    pub fn remaining(&self) -> u64 {
        match &self.0 {
            Figures::Bucket(bucket) => bucket.remaining(),
            Figures::Window(window) => window.remaining,
        }
    }

    /// How long until a bucket's debt is paid: what an admitted request has to wait.
    #[inline]
    pub fn delay(&self) -> Micros {
        match &self.0 {
            Figures::Bucket(bucket) => bucket.until_it_holds(0),
            Figures::Window(_) => 0,
        }
    }

    /// How long until [`remaining`](Self::remaining) grows; zero if the counter is whole.
    pub fn more_after(&self) -> Micros {
        match &self.0 {
            Figures::Bucket(bucket) => bucket.until_it_holds(bucket.remaining() + 1),
            Figures::Window(window) => window.more_after,
        }
    }

    /// How long until the counter is whole again.
    pub fn reset_after(&self) -> Micros {
        match &self.0 {
            Figures::Bucket(bucket) => bucket.until_it_holds(u64::MAX),
            Figures::Window(window) => window.reset_after,
        }
    }
}
