//! The token bucket, and the leaky bucket, which is one with a burst of 1 and a queue.
//!
//! Tokens and time share one integer unit, the *drop*: at `n` tokens per `p` microseconds, a token
//! is `p` drops and `n` drops arrive each microsecond. The state is the instant at which the
//! bucket is full again, in drops since the epoch. So nothing is ever rounded, and admitting takes
//! two multiplications and no division.

use std::num::NonZeroU64;

use crate::{Micros, Rate, Retry, div_ceil, div_floor, gcd, wide_mul};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    drops_per_micro: NonZeroU64,
    drops_per_token: NonZeroU64,
    pub(crate) burst: u64,
    /// The most that may be missing after an admission, in drops: the burst and the allowed debt.
    ceiling: u128,
}

impl Bucket {
    pub(crate) fn new(
        rate: Rate,
        burst: u64,
        queue: Option<u64>,
        max_wait: Option<Micros>,
    ) -> Self {
        let (count, period) = rate.whole();
        let common = gcd(count.into(), period.get().into()) as u64;
        let drops_per_token = NonZeroU64::new(period.get() / common).unwrap_or(NonZeroU64::MIN);
        let Some(drops_per_micro) = NonZeroU64::new(count / common) else {
            // A rate of zero refuses everything, whatever its burst or queue.
            return Self {
                drops_per_micro: NonZeroU64::MIN,
                drops_per_token,
                burst: 0,
                ceiling: 0,
            };
        };
        let by_queue = queue.map(|queue| wide_mul(queue, drops_per_token.get()));
        let by_wait = max_wait.map(|wait| wide_mul(wait, drops_per_micro.get()));
        let debt = by_queue.into_iter().chain(by_wait).min().unwrap_or(0);
        let ceiling = wide_mul(burst, drops_per_token.get()) + debt;
        Self { drops_per_micro, drops_per_token, burst, ceiling }
    }

    #[inline]
    fn drops(&self, tokens: u64) -> u128 {
        wide_mul(tokens, self.drops_per_token.get())
    }

    #[inline]
    fn clock(&self, now: Micros) -> u128 {
        wide_mul(now, self.drops_per_micro.get())
    }

    /// How far from full the bucket is, in drops.
    #[inline]
    pub(crate) fn missing(&self, full_at: u128, now: Micros) -> u128 {
        full_at.saturating_sub(self.clock(now))
    }

    pub(crate) fn used(&self, full_at: u128, now: Micros) -> u64 {
        div_ceil(self.missing(full_at, now), self.drops_per_token)
    }

    #[inline]
    pub(crate) fn fits(&self, full_at: u128, now: Micros, cost: u64) -> bool {
        self.missing(full_at, now) + self.drops(cost) <= self.ceiling
    }

    #[inline]
    pub(crate) fn charge(&self, full_at: u128, now: Micros, cost: u64) -> u128 {
        full_at.max(self.clock(now)) + self.drops(cost)
    }

    #[inline]
    pub(crate) fn outcome(
        &self,
        full_at: u128,
        now: Micros,
        refused: Option<u64>,
    ) -> BucketOutcome {
        BucketOutcome { bucket: *self, missing: self.missing(full_at, now), refused }
    }

    /// Restates what was used under `old` in this bucket's drops, rounding against the caller.
    ///
    /// Use is capped at the new burst. Debt stands for requests that are still waiting, so it is
    /// kept as far as the new queue allows.
    pub(crate) fn adopt(&self, old: &Self, full_at: u128, now: Micros) -> u128 {
        let convert = |drops: u128| {
            let tokens = div_floor(drops, old.drops_per_token);
            let part = (drops % u128::from(old.drops_per_token.get())) as u64;
            self.drops(tokens) + u128::from(div_ceil(self.drops(part), old.drops_per_token))
        };
        let missing = old.missing(full_at, now);
        let debt = missing.saturating_sub(old.drops(old.burst));
        let used = convert(missing - debt).min(self.drops(self.burst));
        self.clock(now) + (used + convert(debt)).min(self.ceiling)
    }
}

/// Each figure costs a division, so it is worked out when asked for, and outside any lock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BucketOutcome {
    pub(crate) bucket: Bucket,
    missing: u128,
    pub(crate) refused: Option<u64>,
}

impl BucketOutcome {
    #[inline]
    fn until_missing(&self, at_most: u128) -> Micros {
        match self.missing.saturating_sub(at_most) {
            0 => 0,
            drops => div_ceil(drops, self.bucket.drops_per_micro),
        }
    }

    /// How long until the bucket holds `tokens`, or is full.
    #[inline]
    pub(crate) fn until_it_holds(&self, tokens: u64) -> Micros {
        self.until_missing(self.bucket.drops(self.bucket.burst.saturating_sub(tokens)))
    }

    #[inline]
    pub(crate) fn remaining(&self) -> u64 {
        let held = self.bucket.drops(self.bucket.burst).saturating_sub(self.missing);
        div_floor(held, self.bucket.drops_per_token)
    }

    #[inline]
    pub(crate) fn retry(&self) -> Option<Retry> {
        Some(match self.bucket.ceiling.checked_sub(self.bucket.drops(self.refused?)) {
            Some(at_most) => Retry::After(self.until_missing(at_most)),
            None => Retry::Never,
        })
    }
}
