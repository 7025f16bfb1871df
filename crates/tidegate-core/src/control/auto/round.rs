//! The calls that end while the limit stays the same.

use super::{
    detector::Level,
    mix::{Measurement, Mix},
};
use crate::Micros;

const SHORTEST: f64 = 50_000.0;
const FEWEST_SAMPLES: f64 = 10.0;
/// A round goes on for about this many latencies at most, however much they vary.
const LONGEST: f64 = 30.0;

#[derive(Clone, Debug, Default)]
pub(super) struct Round {
    /// Samples before this still show the last limit.
    pub(super) from: Micros,
    pub(super) most_in_flight: u64,
    pub(super) turned_away: bool,
    samples: f64,
    failed: f64,
    sum: f64,
    sum_of_squares: f64,
    sum_of_cubes: f64,
    quickest: f64,
    mix: Mix,
}

/// What earlier rounds say about how long the next has to be.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Variation {
    /// The squared coefficient of variation of latency. The more it varies, the longer a round.
    spread: f64,
    /// A round has to last for one slow call, or it would have too many of them or none.
    slow_call: f64,
}

impl Round {
    pub(super) fn starting(from: Micros, in_flight: u64) -> Self {
        Self { from, most_in_flight: in_flight, ..Self::default() }
    }

    pub(super) fn add(&mut self, tenant: u64, latency: f64, is_success: bool, now: Micros) {
        if self.samples == 0.0 {
            (self.from, self.quickest) = (now, latency);
        }
        self.quickest = self.quickest.min(latency);
        self.samples += 1.0;
        self.failed += f64::from(!is_success);
        self.sum += latency;
        self.sum_of_squares += latency * latency;
        self.sum_of_cubes += latency.powi(3);
        self.mix.add(tenant, latency);
    }

    pub(super) fn share_failed(&self) -> f64 {
        self.failed / self.samples
    }

    /// Calls for each microsecond.
    pub(super) fn throughput(&self, now: Micros) -> f64 {
        self.samples / self.elapsed(now)
    }

    /// The mean latency of the calls in flight at any moment, in which each weighs as much as it lasts.
    pub(super) fn latency_in_flight(&self) -> f64 {
        self.sum_of_squares / self.sum
    }

    fn elapsed(&self, now: Micros) -> f64 {
        now.saturating_sub(self.from).max(1) as f64
    }

    /// What the round has measured, once it has seen enough.
    pub(super) fn measure(
        &mut self,
        limit: f64,
        earlier: &mut Variation,
        now: Micros,
    ) -> Option<Measurement> {
        let (mean, elapsed) = (self.sum / self.samples, self.elapsed(now));
        // This mean is close to the slowest kind of call, unless that kind takes next to none of the backend's time.
        let slow_call = self.sum_of_cubes / self.sum_of_squares;
        if self.samples < FEWEST_SAMPLES || elapsed < slow_call.max(earlier.slow_call).max(SHORTEST)
        {
            return None;
        }
        let overall = (self.sum_of_squares / self.samples - mean * mean).max(0.0);
        let within_tenants = self.mix.variance_within_tenants(self.samples, self.sum_of_squares);
        let spread = overall.min(within_tenants.unwrap_or(overall)) / (mean * mean);
        // This many make the mean good to about 7%.
        let wanted = (200.0 * spread.max(earlier.spread)).min(LONGEST * limit).min(2_000.0);
        if self.samples < wanted && elapsed < 2.0 * LONGEST * self.latency_in_flight().max(SHORTEST)
        {
            return None;
        }
        earlier.spread += (spread - earlier.spread) / 2.0;
        earlier.slow_call = slow_call.max(earlier.slow_call / 2.0);
        let depth = limit.min(self.most_in_flight as f64);
        let level = Level { depth, mean, quickest: self.quickest };
        Some(Measurement::new(level, std::mem::take(&mut self.mix)))
    }
}
