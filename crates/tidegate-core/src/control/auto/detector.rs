//! Looks for evidence that requests queue at the backend, while nothing is limited.
//!
//! A queue delays every call, and the more so the more calls were in flight when it began. So a cohort shows a *rise*
//! over another if it began at a greater depth, and even its quickest call was much slower than the other's mean.
//! A backend that has just become slower shows one rise. A queue that grows shows a second.

use super::calls::{Call, Cohort};
use crate::Micros;

const SLOWER: f64 = 1.5;
/// A shorter delay is not worth refusing a request for.
const LEAST_DELAY: f64 = 5_000.0;
/// A small backend has short queues by chance, which pass by themselves.
const LEAST_DEPTH: f64 = 20.0;
/// One rise is enough if it stands for this many times its latency, as it does under a fixed pool of clients.
const STANDING: f64 = 6.0;

/// The backend's latency with so many calls in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Level {
    pub(super) depth: f64,
    pub(super) mean: f64,
    pub(super) quickest: f64,
}

impl Level {
    fn is_slower_than(&self, latency: f64) -> bool {
        self.quickest > (SLOWER * latency).max(latency + LEAST_DELAY)
    }

    /// Whether latency is below a share of what it was. Where it varies widely, the mean is too noisy to go by alone. The
    /// quickest call shows a queue more surely, as long as it is not so quick that it cannot have been in one.
    pub(super) fn has_fallen_from(&self, earlier: Self, share: f64) -> bool {
        self.mean < share * earlier.mean
            || (0.2 * self.mean..0.85 * earlier.quickest).contains(&self.quickest)
    }

    /// A call that was far quicker than the rest met no queue.
    pub(super) fn may_be_queued(&self) -> bool {
        self.quickest > 0.1 * self.mean
    }

    /// The most that chance alone would put in flight.
    fn usual_depth(&self) -> f64 {
        self.depth + 2.0 * self.depth.sqrt()
    }

    fn is_deeper_than(&self, other: &Self) -> bool {
        self.depth > other.usual_depth()
    }
}

/// What is known of a backend when it is found to be queueing.
pub(super) struct Queueing {
    pub(super) base: Level,
    /// At the first rise, and now.
    pub(super) first: Level,
    pub(super) last: Level,
    /// Successes for each microsecond since the first rise.
    pub(super) throughput: f64,
}

#[derive(Clone, Copy, Debug)]
struct Rise {
    level: Level,
    at: Micros,
    successes: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Detector {
    /// With no queue.
    base: Option<Level>,
    rise: Option<Rise>,
    /// The serial number and the latency of the latest call that began at about the base's depth.
    shallow_call: Option<(u64, f64)>,
    /// The serial number at which the last cohort began.
    judged: u64,
}

impl Detector {
    pub(super) fn from_base(base: Option<Level>) -> Self {
        Self { base, ..Self::default() }
    }

    pub(super) fn base(&self) -> Option<Level> {
        self.base
    }

    /// A call has succeeded.
    pub(super) fn note(&mut self, call: Call, latency: f64) {
        if let Some(rise) = &mut self.rise {
            rise.successes += 1;
        }
        let is_shallow = self.base.is_none_or(|base| call.depth as f64 <= base.usual_depth());
        if is_shallow && self.shallow_call.is_none_or(|(serial, _)| call.serial > serial) {
            self.shallow_call = Some((call.serial, latency));
        }
    }

    pub(super) fn judge(
        &mut self,
        cohort: &Cohort,
        in_flight: u64,
        now: Micros,
    ) -> Option<Queueing> {
        if cohort.first < self.judged {
            return None;
        }
        self.judged = cohort.first;
        let level = Level { depth: cohort.depth(), mean: cohort.mean(), quickest: cohort.quickest };
        let base = self.base.get_or_insert(level);
        if !level.is_slower_than(base.mean) {
            // The base never follows latency up, or a load that creeps past the capacity would drag it along.
            if level.quickest <= base.mean || level.depth <= base.depth {
                base.depth += (level.depth - base.depth) / 4.0;
                base.mean = base.mean.min((base.mean + level.mean) / 2.0);
                base.quickest = base.quickest.min(level.quickest);
            }
            self.rise = None;
            return None;
        }
        let base = *base;
        if !level.is_deeper_than(&base) {
            return self.rebase(level);
        }
        let rise = *self.rise.get_or_insert(Rise { level, at: now, successes: 0 });
        // If a call that met no more than the usual others was slow too, the backend has become slower.
        let is_slow_for_depth =
            self.shallow_call.is_some_and(|(_, latency)| level.is_slower_than(latency));
        let is_flat = level.depth > 2.0 * rise.level.depth && level.mean < 1.25 * rise.level.mean;
        if is_flat && !is_slow_for_depth {
            // Twice the calls in flight have made it no slower.
            return self.rebase(level);
        }
        // The queue of a burst is already draining, and does no harm.
        if (in_flight as f64) < 0.8 * level.depth.min(1.25 * rise.level.depth) {
            self.rise = None;
            return None;
        }
        let stood = now.saturating_sub(rise.at) as f64;
        let has_risen_again = level.depth >= LEAST_DEPTH
            && level.is_slower_than(rise.level.mean)
            && level.is_deeper_than(&rise.level);
        if !has_risen_again {
            if stood < STANDING * level.mean || level.quickest < 2.0 * base.mean {
                return None;
            }
            if !is_slow_for_depth {
                return self.rebase(level);
            }
        }
        let by_littles_law = level.depth / level.mean;
        let throughput = (rise.successes as f64 / stood.max(1.0)).min(by_littles_law);
        Some(Queueing { base, first: rise.level, last: level, throughput })
    }

    fn rebase(&mut self, level: Level) -> Option<Queueing> {
        (self.base, self.rise) = (Some(level), None);
        None
    }
}
