//! The Gradient2 controller of Netflix's concurrency-limits, from its formulas and with its defaults.

use std::time::Duration;

pub(super) struct Gradient2 {
    limit: f64,
    in_flight: f64,
    long_average: f64,
    samples: f64,
}

impl Default for Gradient2 {
    fn default() -> Self {
        Self { limit: 20.0, in_flight: 0.0, long_average: 0.0, samples: 0.0 }
    }
}

impl Gradient2 {
    pub(super) fn admit(&mut self) -> bool {
        let fits = self.in_flight < self.limit.floor();
        self.in_flight += f64::from(fits);
        fits
    }

    pub(super) fn end(&mut self, latency: Duration) {
        let (latency, was_in_flight) = (latency.as_secs_f64(), self.in_flight);
        self.in_flight -= 1.0;
        self.samples += 1.0;
        let weight = if self.samples <= 10.0 { 1.0 / self.samples } else { 2.0 / 601.0 };
        self.long_average += weight * (latency - self.long_average);
        let gradient = (1.5 * self.long_average / latency).clamp(0.5, 1.0);
        if self.long_average > 2.0 * latency {
            self.long_average *= 0.95;
        }
        if was_in_flight >= self.limit / 2.0 {
            self.limit =
                (0.8 * self.limit + 0.2 * (self.limit * gradient + 4.0)).clamp(20.0, 200.0);
        }
    }
}
