//! Compares latencies at two times, when the mix of tenants was not the same.
//!
//! A fair queue changes the mix whenever the limit changes. If one tenant's requests are slower than another's,
//! the mean then moves with no change at the backend. So each tenant is compared with itself.

use std::{collections::BTreeMap, sync::Arc};

use super::detector::Level;

/// Further tenants count only in the overall mean.
const MAX_TENANTS: usize = 512;

#[derive(Clone, Debug, Default)]
pub(super) struct Mix {
    /// The number of calls of each tenant, and the sum of their latencies.
    tenants: BTreeMap<u64, (f64, f64)>,
    /// What the calls' squared latencies would add up to if each took its tenant's mean.
    sum_of_squared_means: f64,
}

impl Mix {
    pub(super) fn add(&mut self, tenant: u64, latency: f64) {
        if self.tenants.len() >= MAX_TENANTS && !self.tenants.contains_key(&tenant) {
            return;
        }
        let (calls, sum) = self.tenants.entry(tenant).or_default();
        self.sum_of_squared_means -= *sum * *sum / calls.max(1.0);
        (*calls, *sum) = (*calls + 1.0, *sum + latency);
        self.sum_of_squared_means += *sum * *sum / *calls;
    }

    fn calls(&self) -> f64 {
        self.tenants.values().map(|(calls, _)| calls).sum()
    }

    /// The variance of latency around each tenant's own mean. `None` if too few tenants have made several calls.
    pub(super) fn variance_within_tenants(&self, calls: f64, sum_of_squares: f64) -> Option<f64> {
        let repeats = calls - self.tenants.len() as f64;
        let unexplained = (sum_of_squares - self.sum_of_squared_means).max(0.0);
        (2.0 * repeats >= calls).then(|| unexplained / repeats)
    }
}

/// A level, and the calls that it was measured from.
#[derive(Clone, Debug)]
pub(super) struct Measurement {
    pub(super) level: Level,
    mix: Arc<Mix>,
    /// What the latencies in `mix` have to be multiplied by, to agree with the level.
    scale: f64,
}

impl Measurement {
    pub(super) fn new(level: Level, mix: Mix) -> Self {
        Self { level, mix: mix.into(), scale: 1.0 }
    }

    pub(super) fn with_mean(&self, mean: f64) -> Self {
        let scale = self.scale * mean / self.level.mean;
        Self { level: Level { mean, ..self.level }, mix: self.mix.clone(), scale }
    }

    /// How much longer its calls took than the same tenants' calls did in `other`.
    fn delay_over(&self, other: &Self) -> f64 {
        let (mut calls, mut pairs, mut delay) = (0.0, 0.0, 0.0);
        for (tenant, &(count, sum)) in &self.mix.tenants {
            if let Some(&(other_count, other_sum)) = other.mix.tenants.get(tenant) {
                calls += count;
                pairs += count.min(other_count);
                delay += self.scale * sum - count * other.scale * other_sum / other_count;
            }
        }
        let overall = self.level.mean - other.level.mean;
        if calls == 0.0 {
            return overall;
        }
        // A few pairs are noisier than the overall means, which stand as far as the pairs allow.
        let most_pairs = self.mix.calls().min(other.mix.calls());
        let noise = 0.25 * self.level.mean * f64::sqrt((1.0 / pairs - 1.0 / most_pairs).max(0.0));
        overall.max(delay / calls - noise).min(delay / calls + noise)
    }

    /// The level that would have been measured then, with the tenants of `now`.
    pub(super) fn in_mix_of(&self, now: &Self) -> Level {
        // A queue's delay depends on the mix that is in it, so the ratio is taken in the mix of the slower one.
        let share_without_delay = |slower: &Self, quicker: &Self| {
            (1.0 - slower.delay_over(quicker) / slower.level.mean).max(0.01)
        };
        let share = share_without_delay(now, self);
        let ratio = if share < 1.0 { share } else { 1.0 / share_without_delay(self, now) };
        Level { mean: ratio * now.level.mean, ..self.level }
    }
}
