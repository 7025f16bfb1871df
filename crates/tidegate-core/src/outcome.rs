//! What one counter says about one request.

use crate::{Micros, bucket::BucketOutcome};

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
pub struct Outcome(pub(crate) Answer);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Answer {
    Bucket(BucketOutcome),
    Worked(Figures),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Figures {
    pub(crate) capacity: u64,
    pub(crate) retry: Option<Retry>,
    pub(crate) remaining: u64,
    pub(crate) used: u64,
    pub(crate) delay: Micros,
    pub(crate) more_after: Micros,
    pub(crate) reset_after: Micros,
    /// `None` for a bucket.
    pub(crate) receipt: Option<Micros>,
}

impl Outcome {
    /// A refusal by something that has no capacity to report.
    pub fn closed_for(wait: Micros) -> Self {
        let retry = Some(Retry::After(wait));
        Self(Answer::Worked(Figures {
            capacity: 0,
            retry,
            remaining: 0,
            used: 0,
            delay: 0,
            more_after: wait,
            reset_after: wait,
            receipt: None,
        }))
    }

    /// The same amounts, in a refusal that ends after `wait` whatever this one said.
    pub fn refused_for(&self, wait: Micros) -> Self {
        Self::closed_for(wait).with_amounts(self.capacity(), self.remaining())
    }

    fn figures(&self) -> Figures {
        Figures {
            capacity: self.capacity(),
            retry: self.retry(),
            remaining: self.remaining(),
            used: self.used(),
            delay: self.delay(),
            more_after: self.more_after(),
            reset_after: self.reset_after(),
            receipt: if let Answer::Worked(figures) = &self.0 { figures.receipt } else { None },
        }
    }

    /// The same waits, for a limit that has other amounts than this one counter.
    #[must_use]
    pub fn with_amounts(&self, capacity: u64, remaining: u64) -> Self {
        Self(Answer::Worked(Figures { capacity, remaining, ..self.figures() }))
    }

    /// The same amounts, for something that is expected to come free in `wait` and not by its rule.
    #[must_use]
    pub fn with_wait(&self, wait: Micros, is_refused: bool) -> Self {
        let retry = self
            .retry()
            .filter(|retry| *retry == Retry::Never)
            .or(is_refused.then_some(Retry::After(wait)));
        let remaining = if is_refused { 0 } else { self.remaining() };
        Self(Answer::Worked(Figures {
            retry,
            remaining,
            more_after: wait,
            reset_after: wait,
            ..self.figures()
        }))
    }

    /// Names the charge that was made at `now`, for a later [`Adjustment`](crate::Adjustment). For a window it is
    /// the charge's stamp. For a bucket it is when that charge will have been refilled, after which there is
    /// nothing left to give back.
    pub fn receipt(&self, now: Micros) -> Micros {
        match &self.0 {
            Answer::Worked(Figures { receipt: Some(stamp), .. }) => *stamp,
            _ => now.saturating_add(self.reset_after()).min(crate::MAX_TIME),
        }
    }

    /// Whether the request fitted.
    #[inline]
    pub fn fits(&self) -> bool {
        match &self.0 {
            Answer::Bucket(bucket) => bucket.refused.is_none(),
            Answer::Worked(figures) => figures.retry.is_none(),
        }
    }

    /// `None` if the request fitted.
    #[inline]
    pub fn retry(&self) -> Option<Retry> {
        match &self.0 {
            Answer::Bucket(bucket) => bucket.retry(),
            Answer::Worked(figures) => figures.retry,
        }
    }

    /// The most that is available at once.
    #[inline]
    pub fn capacity(&self) -> u64 {
        match &self.0 {
            Answer::Bucket(bucket) => bucket.bucket.burst,
            Answer::Worked(figures) => figures.capacity,
        }
    }

    /// How much more could pass now without waiting.
    #[inline]
    pub fn remaining(&self) -> u64 {
        match &self.0 {
            Answer::Bucket(bucket) => bucket.remaining(),
            Answer::Worked(figures) => figures.remaining,
        }
    }

    /// How much is in use, rounded up. Debt counts, so it can be more than the capacity.
    pub fn used(&self) -> u64 {
        match &self.0 {
            Answer::Bucket(bucket) => bucket.used(),
            Answer::Worked(figures) => figures.used,
        }
    }

    /// How long until a bucket's debt is paid: what an admitted request has to wait.
    #[inline]
    pub fn delay(&self) -> Micros {
        match &self.0 {
            Answer::Bucket(bucket) => bucket.until_it_holds(0),
            Answer::Worked(figures) => figures.delay,
        }
    }

    /// How long until [`remaining`](Self::remaining) grows; zero if the counter is whole.
    pub fn more_after(&self) -> Micros {
        match &self.0 {
            Answer::Bucket(bucket) => bucket.until_it_holds(bucket.remaining() + 1),
            Answer::Worked(figures) => figures.more_after,
        }
    }

    /// How long until the counter is whole again.
    pub fn reset_after(&self) -> Micros {
        match &self.0 {
            Answer::Bucket(bucket) => bucket.until_it_holds(u64::MAX),
            Answer::Worked(figures) => figures.reset_after,
        }
    }
}
