//! Lowers a rate while the backend is under pressure, and raises it again after.

use super::{Sample, WHOLE};
use crate::{Micros, SECOND};

/// The values above which a signal counts as pressure. Shares are in millionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Thresholds {
    /// Of the 95th percentile.
    pub latency: Option<Micros>,
    /// The share of requests that fail.
    pub errors: Option<u64>,
    /// Requests in flight or waiting.
    pub queue: Option<u64>,
    /// The share of the CPU in use.
    pub cpu: Option<u64>,
    /// The share of memory in use.
    pub memory: Option<u64>,
}

/// Readings of the same signals, from outside. `None` where there is none.
pub type Pressure = Thresholds;

impl Thresholds {
    /// Each threshold with its reading.
    fn beside(&self, pressure: &Pressure) -> impl Iterator<Item = (Option<u64>, Option<u64>)> {
        let values = |of: &Self| [of.latency, of.errors, of.queue, of.cpu, of.memory];
        values(self).into_iter().zip(values(pressure))
    }

    fn are_exceeded_by(&self, pressure: &Pressure) -> bool {
        self.beside(pressure).any(|(most, value)| most.is_some() && value > most)
    }

    /// Whether any of them is measured from the requests themselves.
    pub fn need_endings(&self) -> bool {
        self.latency.or(self.errors).or(self.queue).is_some()
    }
}

/// Fewer samples than this are judged only after [`MAX_WAIT`], so one slow request among few
/// does not move the rate at once.
const ENOUGH_SAMPLES: u64 = 10;
const MAX_WAIT: u64 = 5;

/// How far below its full rate one limit is. The default is not at all.
#[derive(Clone, Debug, Default)]
pub struct Adapter {
    steps_down: u32,
    /// The second that is being sampled, and the first whose samples are not judged yet.
    second: u64,
    unjudged_since: u64,
    samples: u64,
    slow: u64,
    failed: u64,
    were_bad: bool,
    in_flight: u64,
    most_in_flight: u64,
    /// Whether it has ever been told of a request's start, and of how one went.
    has_had_start: bool,
    has_had_sample: bool,
}

impl Adapter {
    /// The steps from the full rate down to the floor.
    pub const STEPS: u32 = 30;
    /// Each second. Three seconds to the floor, as overload feeds itself, and fifteen back up.
    const FALL: u32 = 10;
    const RISE: u32 = 2;

    /// A request starts to wait or run.
    pub fn begin(&mut self) {
        self.has_had_start = true;
        self.in_flight += 1;
        self.most_in_flight = self.most_in_flight.max(self.in_flight);
    }

    /// It is over, or was refused.
    pub fn end(&mut self) {
        self.in_flight = self.in_flight.saturating_sub(1);
    }

    /// Records how the backend answered. Call [`steps_down`](Self::steps_down) first.
    pub fn record(&mut self, thresholds: &Thresholds, sample: Sample) {
        let is_slow = thresholds.latency.is_some_and(|most| sample.latency > most);
        self.samples += u64::from(is_slow || sample.failed.is_some());
        self.has_had_sample |= self.samples > 0;
        self.slow += u64::from(is_slow);
        self.failed += u64::from(sample.failed == Some(true));
    }

    /// Hears that a request which was recorded as a success has failed after all.
    pub fn record_late_failure(&mut self) {
        self.failed += 1;
        self.samples = self.samples.max(self.failed);
    }

    /// Whether any of the thresholds has something to be compared with: the requests themselves, or what is `reported`.
    pub fn has_signal(&self, thresholds: &Thresholds, reported: &Pressure) -> bool {
        thresholds.latency.or(thresholds.errors).is_some() && self.has_had_sample
            || thresholds.queue.is_some() && self.has_had_start
            || thresholds.beside(reported).any(|(most, value)| most.is_some() && value.is_some())
    }

    /// Moves on to `now`, a second at a time. `reported` gives the outside readings at a time.
    pub fn steps_down(
        &mut self,
        thresholds: &Thresholds,
        now: Micros,
        reported: impl Fn(Micros) -> Pressure,
    ) -> u32 {
        // Anything longer ago than a whole fall and rise no longer matters.
        let first = self.second.max((now / SECOND).saturating_sub(Self::STEPS.into()));
        for second in first + 1..=now / SECOND {
            self.judge_samples(thresholds, second);
            let own = Pressure { queue: Some(self.most_in_flight), ..Pressure::default() };
            let is_pressed = self.were_bad
                || thresholds.are_exceeded_by(&own)
                || thresholds.are_exceeded_by(&reported(second * SECOND));
            self.steps_down = match is_pressed {
                true => (self.steps_down + Self::FALL).min(Self::STEPS),
                false => self.steps_down.saturating_sub(Self::RISE),
            };
            (self.second, self.most_in_flight) = (second, self.in_flight);
        }
        self.steps_down
    }

    fn judge_samples(&mut self, thresholds: &Thresholds, second: u64) {
        if self.samples >= ENOUGH_SAMPLES || second >= self.unjudged_since + MAX_WAIT {
            // The 95th percentile is over a value when more than one sample in twenty is.
            self.were_bad = 20 * self.slow > self.samples
                || thresholds.errors.is_some_and(|most| self.failed * WHOLE > most * self.samples);
            (self.samples, self.slow, self.failed, self.unjudged_since) = (0, 0, 0, second);
        }
    }
}
