//! A limit's settings, their defaults, and which of them go together.

use std::fmt;

use jiff::tz::TimeZone;

use crate::{
    DAY, MAX_COUNT, MAX_PERIOD, Micros, Rate, Rule, SECOND,
    bucket::Bucket,
    rule::Kind,
    wide_mul,
    window::{FixedWindow, Purpose, SlidingLog, SlidingWindow, Span, Window},
};

/// How a rate of N per period P is enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Holds `burst` tokens, starts full and refills continuously.
    TokenBucket,
    /// A bucket with a burst of 1 and a queue, so that output is evenly spaced.
    LeakyBucket,
    /// N in each window of the clock or the calendar.
    FixedWindow,
    /// At most N in any P. Memory follows the hits.
    SlidingLog,
    /// Approximates the log with one count per slice of P.
    SlidingWindow,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: [Self; 5] = [
        Self::TokenBucket,
        Self::LeakyBucket,
        Self::FixedWindow,
        Self::SlidingLog,
        Self::SlidingWindow,
    ];

    /// The name a policy uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::TokenBucket => "token_bucket",
            Self::LeakyBucket => "leaky_bucket",
            Self::FixedWindow => "fixed_window",
            Self::SlidingLog => "sliding_log",
            Self::SlidingWindow => "sliding_window",
        }
    }

    /// Whether it is one of the two buckets.
    pub fn is_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::LeakyBucket)
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

/// A rate and how to enforce it. Settings left `None` take their defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Quota {
    /// N per period P.
    pub rate: Rate,
    /// See [`Quota::algorithm`] for the default.
    pub algorithm: Option<Algorithm>,
    /// What a token bucket holds. Default: N, rounded up.
    pub burst: Option<u64>,
    /// How far a bucket may go into debt, in cost.
    pub queue: Option<u64>,
    /// How far a bucket may go into debt, in time.
    pub max_wait: Option<Micros>,
    /// How many parts a sliding window has. Default: 10.
    pub slices: Option<u64>,
    /// Whose calendar a fixed window follows. Default: UTC.
    pub timezone: Option<TimeZone>,
    purpose: Purpose,
}

/// Settings that are out of range or cannot work together.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}; {fix}")]
#[non_exhaustive]
pub struct QuotaError {
    /// The field of [`Quota`] to look at.
    pub setting: &'static str,
    /// What is wrong.
    pub problem: String,
    /// What would most likely put it right.
    pub fix: String,
}

impl QuotaError {
    fn new(setting: &'static str, problem: String, fix: impl Into<String>) -> Self {
        Self { setting, problem, fix: fix.into() }
    }
}

impl From<Rate> for Rule {
    /// The rate with every default, which always work together.
    fn from(rate: Rate) -> Self {
        Quota::new(rate).scaled(1, 1, |whole| whole)
    }
}

impl Quota {
    /// The rate with every default.
    pub fn new(rate: Rate) -> Self {
        Self {
            rate,
            algorithm: None,
            burst: None,
            queue: None,
            max_wait: None,
            slices: None,
            timezone: None,
            purpose: Purpose::Rate,
        }
    }

    /// At most `count` permits at once. A permit is a charge that is refunded when its work ends, and
    /// lapses after `hold` if it is not.
    pub fn permits(count: u64, hold: Micros) -> Self {
        Self { purpose: Purpose::Permits, ..Self::tally(count, hold) }
    }

    /// At most `count` events within any `period`, for a small count.
    pub fn tally(count: u64, period: Micros) -> Self {
        Self {
            algorithm: Some(Algorithm::SlidingLog),
            purpose: Purpose::Tally,
            ..Self::new(Rate::new(count, period))
        }
    }

    /// The algorithm in force. The default is the token bucket, but a whole count per day or more
    /// with no bucket setting is a fixed window, since `10k/month` means a quota.
    pub fn algorithm(&self) -> Algorithm {
        let bucket_setting = self.burst.or(self.queue).or(self.max_wait).is_some();
        let reads_as_quota = self.rate.period() >= DAY && !self.rate.is_fractional();
        self.algorithm.unwrap_or(if reads_as_quota && !bucket_setting {
            Algorithm::FixedWindow
        } else {
            Algorithm::TokenBucket
        })
    }

    /// The longest wait in force: a leaky bucket given no bound waits five seconds.
    pub fn max_wait(&self) -> Option<Micros> {
        let unbounded = self.algorithm() == Algorithm::LeakyBucket && self.queue.is_none();
        self.max_wait.or(unbounded.then_some(5 * SECOND))
    }

    /// The number of slices in force.
    pub fn slices(&self) -> u64 {
        self.slices.unwrap_or(10)
    }

    /// Checks the settings and builds the rule.
    pub fn rule(&self) -> Result<Rule, QuotaError> {
        self.check_fit()?;
        self.check_ranges()?;
        Ok(self.scaled(1, 1, |whole| whole))
    }

    /// The rule for one of `nodes` that each enforce their share alone, with `headroom` millionths
    /// added. A share is rounded down, but not to nothing. The quota must be valid.
    pub fn node_share(&self, nodes: u64, headroom: u64) -> Rule {
        let mut share = self.fraction(1_000_000 + headroom, 1_000_000 * nodes.max(1));
        if let Kind::Bucket(bucket) = &mut share.0 {
            bucket.sharers = nodes.clamp(1, u32::MAX.into()) as u32;
        }
        share
    }

    /// As [`fraction`](Self::fraction), for a rate that changes often and stands beside the full one.
    pub fn throttle(&self, times: u64, over: u64) -> Rule {
        let mut throttle = self.fraction(times, over);
        if let Kind::Bucket(bucket) = &mut throttle.0 {
            bucket.is_throttle = true;
        }
        throttle
    }

    /// The rule for `times / over` of the rate and the burst, rounded as a node's share is.
    pub fn fraction(&self, times: u64, over: u64) -> Rule {
        let share =
            |whole: u64| (wide_mul(whole, times) / u128::from(over)).min(MAX_COUNT.into()) as u64;
        self.scaled(times, over, |whole| share(whole).max(whole.min(1)))
    }

    /// The rule for shard number `index` of `shards`. The shards sum to the whole. The quota must be
    /// valid.
    pub fn shard(&self, index: u64, shards: u64) -> Rule {
        self.scaled(1, shards, |whole| whole / shards + u64::from(index < whole % shards))
    }

    /// With the rate multiplied by `times / over`, and whole numbers cut down by `part`.
    fn scaled(&self, times: u64, over: u64, part: impl Fn(u64) -> u64) -> Rule {
        let Self { rate, queue, .. } = *self;
        let (count, period) = rate.whole();
        let refill = (wide_mul(count, times), wide_mul(period.get(), over));
        let bucket = |burst| {
            Kind::Bucket(Bucket::new(refill, part(burst), queue.map(&part), self.max_wait()))
        };
        let window = |span| Kind::Window(Window { limit: part(rate.count()), span });
        Rule(match self.algorithm() {
            Algorithm::TokenBucket => bucket(self.burst.unwrap_or(rate.count())),
            Algorithm::LeakyBucket => bucket(1),
            Algorithm::FixedWindow => {
                let zone = self.timezone.clone().unwrap_or(TimeZone::UTC);
                window(Span::Fixed(FixedWindow::new(rate, zone)))
            }
            Algorithm::SlidingLog => {
                window(Span::Log(SlidingLog { period: rate.period(), purpose: self.purpose }))
            }
            Algorithm::SlidingWindow => {
                window(Span::Sliding(SlidingWindow::new(rate.period(), self.slices())))
            }
        })
    }

    fn check_fit(&self) -> Result<(), QuotaError> {
        use Algorithm::{FixedWindow, LeakyBucket, SlidingWindow, TokenBucket};
        let algorithm = self.algorithm();
        let restates_leaky_burst = algorithm == LeakyBucket && self.burst == Some(1);
        for (setting, given, owners) in [
            ("burst", self.burst.is_some() && !restates_leaky_burst, &[TokenBucket][..]),
            ("queue", self.queue.is_some(), &[TokenBucket, LeakyBucket]),
            ("max_wait", self.max_wait.is_some(), &[TokenBucket, LeakyBucket]),
            ("slices", self.slices.is_some(), &[SlidingWindow]),
            ("timezone", self.timezone.is_some(), &[FixedWindow]),
        ] {
            if given && !owners.contains(&algorithm) {
                return Err(QuotaError::new(
                    setting,
                    format!("`{setting}` does not apply to a {algorithm}"),
                    format!("remove it, or set `algorithm: {}`", owners[0]),
                ));
            }
        }
        if self.timezone.is_some() && self.rate.unit.length() < DAY {
            return Err(QuotaError::new(
                "timezone",
                format!("`timezone` has no effect on a rate of {}", self.rate),
                "remove it, or write the period as a day, week, month or year",
            ));
        }
        if self.rate.is_fractional() && !algorithm.is_bucket() {
            return Err(QuotaError::new(
                "rate",
                format!("a {algorithm} counts whole requests, and {} is a fraction", self.rate),
                format!("write `{}`", self.rate.with_whole_count()),
            ));
        }
        Ok(())
    }

    fn check_ranges(&self) -> Result<(), QuotaError> {
        for (setting, value, range) in [
            ("burst", self.burst, u64::from(self.rate.count() > 0)..=MAX_COUNT),
            ("queue", self.queue, 0..=MAX_COUNT),
            ("slices", self.slices, 1..=SlidingWindow::MAX_SLICES),
        ] {
            if value.is_some_and(|value| !range.contains(&value)) {
                return Err(QuotaError::new(
                    setting,
                    format!("`{setting}` is out of range"),
                    format!("use a number from {} to {}", range.start(), range.end()),
                ));
            }
        }
        if self.max_wait.is_some_and(|wait| wait > MAX_PERIOD) {
            let problem = "`max_wait` is out of range".to_owned();
            return Err(QuotaError::new("max_wait", problem, "wait at most 10 years"));
        }
        Ok(())
    }
}
