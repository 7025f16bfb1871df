//! The token bucket, and the leaky bucket, which is one with a burst of 1 and a queue.
//!
//! Tokens and time share one integer unit, the *drop*: at `n` tokens per `p` microseconds, a token
//! is `p` drops and `n` drops arrive each microsecond. The state is the instant at which the
//! bucket is full again, in drops since the epoch. So nothing is ever rounded, and admitting takes
//! two multiplications and no division.

use std::num::NonZeroU64;

use crate::{
    Adoption, MAX_COUNT, MAX_PERIOD, Micros, Retry, Terms, div_ceil, div_floor, gcd, wide_mul,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    drops_per_micro: NonZeroU64,
    drops_per_token: NonZeroU64,
    pub(crate) burst: u64,
    /// The most that may be missing after an admission, in drops: the burst and the allowed debt.
    ceiling: u128,
    /// How many nodes have such a share of the limit.
    pub(crate) sharers: u32,
    /// It paces traffic below a limit that another counter enforces, so it may forget use beyond its burst.
    pub(crate) is_throttle: bool,
}

impl Bucket {
    /// `count` tokens arrive every `period`.
    pub(crate) fn new(
        (count, period): (u128, u128),
        burst: u64,
        queue: Option<u64>,
        max_wait: Option<Micros>,
    ) -> Self {
        if count == 0 {
            // A rate of zero refuses everything, whatever its burst or queue.
            return Self {
                drops_per_micro: NonZeroU64::MIN,
                drops_per_token: NonZeroU64::MIN,
                burst: 0,
                ceiling: 0,
                sharers: 1,
                is_throttle: false,
            };
        }
        let common = gcd(count, period);
        let (count, period) = (count / common, period / common);
        // Only a share of an extreme rate can be out of bounds. It is rounded down.
        let excess = count.div_ceil(MAX_COUNT.into()).max(period.div_ceil(MAX_PERIOD.into()));
        let at_least_one = |number: u128| NonZeroU64::new(number as u64).unwrap_or(NonZeroU64::MIN);
        let (drops_per_micro, drops_per_token) =
            (at_least_one(count / excess), at_least_one(period.div_ceil(excess)));

        let tokens = |tokens| wide_mul(tokens, drops_per_token.get());
        let by_wait = max_wait.map(|wait| wide_mul(wait, drops_per_micro.get()));
        let debt = queue.map(tokens).into_iter().chain(by_wait).min().unwrap_or(0);
        Self {
            drops_per_micro,
            drops_per_token,
            burst,
            ceiling: tokens(burst) + debt.min(tokens(MAX_COUNT)),
            sharers: 1,
            is_throttle: false,
        }
    }

    pub(crate) fn terms(&self) -> Terms {
        let (tokens, micros) = (self.drops_per_micro.get(), self.drops_per_token.get());
        let ceiling = (
            div_floor(self.ceiling, self.drops_per_token),
            (self.ceiling % u128::from(micros)) as u64,
        );
        Terms::Bucket { tokens, micros, burst: self.burst, ceiling }
    }

    pub(crate) fn from_terms(
        tokens: u64,
        micros: Micros,
        burst: u64,
        (whole, parts): (u64, u64),
    ) -> Option<Self> {
        let is_in_range = tokens.max(burst) <= MAX_COUNT
            && micros <= MAX_PERIOD
            && whole <= 2 * MAX_COUNT
            && parts < micros;
        Some(Self {
            drops_per_micro: NonZeroU64::new(tokens).filter(|_| is_in_range)?,
            drops_per_token: NonZeroU64::new(micros)?,
            burst,
            ceiling: wide_mul(whole, micros) + u128::from(parts),
            sharers: 1,
            is_throttle: false,
        })
    }

    pub(crate) fn full_at(&self, at: Micros, (whole, parts): (u64, u64)) -> u128 {
        self.clock(at) + self.drops(whole) + u128::from(parts)
    }

    pub(crate) fn refill_time(&self, tokens: u64) -> Micros {
        div_ceil(self.drops(tokens), self.drops_per_micro)
    }

    /// Gives back what has not come back by itself since `charged_at`.
    pub(crate) fn refund(
        &self,
        full_at: u128,
        now: Micros,
        amount: u64,
        charged_at: Micros,
    ) -> u128 {
        let owed = self.drops(amount).saturating_sub(self.clock(now.saturating_sub(charged_at)));
        full_at - owed.min(self.missing(full_at, now))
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

    /// Restates in this bucket's drops what is missing from `old`, rounding against the caller.
    fn convert(&self, old: &Self, drops: u128) -> u128 {
        let tokens = div_floor(drops, old.drops_per_token);
        let part = (drops % u128::from(old.drops_per_token.get())) as u64;
        self.drops(tokens) + u128::from(div_ceil(self.drops(part), old.drops_per_token))
    }

    /// The script has only floating point for this, and the two have to agree.
    fn tokens_per_micro(&self) -> f64 {
        self.drops_per_micro.get() as f64 / self.drops_per_token.get() as f64
    }

    /// See [`Rule::adopt`](crate::Rule::adopt).
    pub(crate) fn adopt(&self, old: &Self, full_at: u128, now: Micros) -> (u128, Adoption) {
        if (Self { ceiling: self.ceiling, ..*old }) == *self {
            return (full_at, Adoption::Converted);
        }
        let missing = old.missing(full_at, now);
        if self.is_throttle || old.sharers != self.sharers {
            return (self.clock(now) + self.capped(old, missing), Adoption::Converted);
        }
        let converted = self.convert(old, missing);
        if converted <= self.ceiling || old.tokens_per_micro() <= self.tokens_per_micro() {
            return (self.clock(now) + converted, Adoption::Converted);
        }
        let excess = old.convert(self, converted - self.ceiling);
        let wait = div_ceil(excess, old.drops_per_micro).min(MAX_PERIOD);
        (self.clock(now + wait) + self.ceiling, Adoption::Deferred)
    }

    /// Use is capped at the new burst. Debt stands for requests that are still waiting, so it is kept as far as
    /// the new queue allows.
    fn capped(&self, old: &Self, missing: u128) -> u128 {
        let debt = missing.saturating_sub(old.drops(old.burst));
        // When a node leaves, the others take over its share, and with it what it had presumably used.
        // Otherwise each node that came and went would refill the rest.
        let inherited =
            self.convert(old, missing - debt).saturating_mul(old.sharers.max(self.sharers).into())
                / u128::from(self.sharers);
        (inherited.min(self.drops(self.burst)) + self.convert(old, debt)).min(self.ceiling)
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

    pub(crate) fn used(&self) -> u64 {
        div_ceil(self.missing, self.bucket.drops_per_token)
    }

    #[inline]
    pub(crate) fn retry(&self) -> Option<Retry> {
        Some(match self.bucket.ceiling.checked_sub(self.bucket.drops(self.refused?)) {
            Some(at_most) => Retry::After(self.until_missing(at_most)),
            None => Retry::Never,
        })
    }
}
