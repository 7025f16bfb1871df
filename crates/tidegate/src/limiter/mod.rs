//! One limit, with no policy file.

#[cfg(feature = "stream")]
mod pace;
mod reservation;
mod wait;

use std::{fmt, time::Duration};

use jiff::tz::TimeZone;
use tidegate_core::{Algorithm, Ask, Quota, QuotaError, Rate, Rule};

use crate::{
    Clock, Key, MemoryUsage, Verdict,
    clock::micros,
    queues::WaitQueues,
    store::memory::{DEFAULT_MAX_MEMORY, Fingerprinter, KnownRule, MemoryStore},
};

#[cfg(feature = "stream")]
pub use pace::Pace;
pub use reservation::Reservation;
pub use wait::Wait;

/// One rate, counted separately for each key, in this process's memory.
///
/// ```
/// let limiter = tidegate::Limiter::new("2/min".parse()?);
/// assert!(limiter.check("alice").is_allowed());
/// assert!(limiter.check("alice").is_allowed());
///
/// let refused = limiter.check("alice");
/// assert!(!refused.is_allowed());
/// println!("come back in {:?}", refused.retry_after());
///
/// assert!(limiter.check("bob").is_allowed());
/// # Ok::<(), tidegate::RateError>(())
/// ```
///
/// | To | Call |
/// |---|---|
/// | Refuse what does not fit | [`check`](Self::check) |
/// | Wait until it fits | [`wait`](Self::wait) |
/// | Book a turn now, and learn when it is | [`reserve`](Self::reserve) |
///
/// Share it between threads by reference or in an `Arc`: however they race, it admits exactly what
/// fits. It needs no runtime and no clean-up, as the calls themselves reclaim idle keys.
pub struct Limiter {
    store: MemoryStore,
    rule: KnownRule,
    fingerprinter: Fingerprinter,
    clock: Clock,
    queues: WaitQueues,
}

impl Limiter {
    /// A token bucket that holds one period's worth. A rate per day or longer, such as
    /// `10k/month`, is a quota that turns with the UTC calendar.
    pub fn new(rate: Rate) -> Self {
        Self::builder(rate).finish(Rule::from(rate))
    }

    /// For another algorithm, a burst, a queue, a memory cap or a test clock.
    ///
    /// ```
    /// use tidegate::{Algorithm, Limiter};
    ///
    /// let pacer = Limiter::builder("10/s".parse()?).algorithm(Algorithm::LeakyBucket).build()?;
    /// for _ in 0..3 {
    ///     let verdict = pacer.check(());
    ///     assert!(verdict.is_allowed());
    ///     std::thread::sleep(verdict.delay());
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn builder(rate: Rate) -> LimiterBuilder {
        LimiterBuilder { quota: Quota::new(rate), max_memory: DEFAULT_MAX_MEMORY, clock: None }
    }

    /// Charges `key` for one request, if it fits.
    #[inline]
    pub fn check(&self, key: impl Key) -> Verdict {
        self.check_cost(key, 1)
    }

    /// Charges `key` all of `cost`, or nothing. A cost of 0 only asks whether a cost of 1 would fit.
    #[inline]
    pub fn check_cost(&self, key: impl Key, cost: u64) -> Verdict {
        key.with_bytes(|key| Verdict(self.charge(key, cost)))
    }

    #[inline]
    fn charge(&self, key: &[u8], cost: u64) -> tidegate_core::Outcome {
        let now = self.clock.now();
        let key = self.fingerprinter.of(key);
        self.store.prefetch(key);
        self.store.charge(key, &self.rule, Ask::charge(cost), now)
    }

    /// How many keys are held, and in how much memory.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.store.usage()
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Limiter").field("rule", &self.rule.rule).finish_non_exhaustive()
    }
}

/// The settings of a [`Limiter`]. They mean what they do in a policy file.
#[derive(Clone, Debug)]
#[must_use]
pub struct LimiterBuilder {
    quota: Quota,
    max_memory: usize,
    clock: Option<Clock>,
}

impl LimiterBuilder {
    /// How the rate is enforced.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.quota.algorithm = Some(algorithm);
        self
    }

    /// What a token bucket holds. Default: the rate's count.
    pub fn burst(mut self, burst: u64) -> Self {
        self.quota.burst = Some(burst);
        self
    }

    /// Lets this much cost wait for a bucket instead of being refused. See [`Verdict::delay`].
    pub fn queue(mut self, cost: u64) -> Self {
        self.quota.queue = Some(cost);
        self
    }

    /// Lets a request wait this long for a bucket instead of being refused.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.quota.max_wait = Some(micros(wait));
        self
    }

    /// How many parts a sliding window has. Default: 10.
    pub fn slices(mut self, slices: u64) -> Self {
        self.quota.slices = Some(slices);
        self
    }

    /// Whose days, weeks, months and years a fixed window follows. Default: UTC.
    pub fn timezone(mut self, timezone: TimeZone) -> Self {
        self.quota.timezone = Some(timezone);
        self
    }

    /// The cap on the counters' memory, in bytes. Default: 1 GiB; at least 1 MiB. At the cap, the
    /// least used counters make way for new ones.
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.max_memory = bytes;
        self
    }

    /// Reads the time from a [`ManualClock`](crate::ManualClock).
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = Some(clock.into());
        self
    }

    /// Fails if a setting is out of range or does not apply to the algorithm.
    pub fn build(self) -> Result<Limiter, QuotaError> {
        let rule = self.quota.rule()?;
        Ok(self.finish(rule))
    }

    fn finish(self, rule: Rule) -> Limiter {
        let (store, rule) = MemoryStore::for_one_rule(self.max_memory, rule);
        let clock = self.clock.unwrap_or_default();
        Limiter {
            store,
            rule,
            fingerprinter: Fingerprinter::random(),
            clock,
            queues: WaitQueues::default(),
        }
    }
}
