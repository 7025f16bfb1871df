//! The sliding window: hits are summed per slice, and the oldest slice fades out by proportion.
//!
//! A slice need not be a whole number of microseconds. Multiplying time by the number of slices
//! makes every slice `period` units long, which keeps the arithmetic in integers.

use std::num::NonZeroU64;

use super::history::{Hits, Stamp};
use crate::{Micros, Terms, div_ceil, div_floor, wide_mul};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SlidingWindow {
    period: NonZeroU64,
    slices: u64,
}

impl SlidingWindow {
    /// Keeps scaled time within 64 bits, and a slice at least a microsecond long.
    pub(crate) const MAX_SLICES: u64 = 1_000;

    pub(crate) fn new(period: Micros, slices: u64) -> Self {
        Self { period: NonZeroU64::new(period).unwrap_or(NonZeroU64::MIN), slices }
    }

    pub(crate) fn terms(&self, limit: u64) -> Terms {
        Terms::Sliding { limit, period: self.period.get(), slices: self.slices }
    }

    fn slice_of(&self, time: Micros) -> u64 {
        time * self.slices / self.period
    }

    fn start_of(&self, slice: u64) -> Micros {
        (slice * self.period.get()).div_ceil(self.slices)
    }

    /// The hits before `slice`, and those in it.
    fn split(&self, hits: Hits<'_>, slice: u64) -> (u64, u64) {
        let before = hits.before(self.start_of(slice));
        (before, hits.before(self.start_of(slice + 1)) - before)
    }

    pub(super) fn horizon(&self, now: Micros) -> Micros {
        self.start_of(self.slice_of(now).saturating_sub(self.slices))
    }

    pub(super) fn used(&self, hits: Hits<'_>, now: Micros) -> u64 {
        let Some(fading) = self.slice_of(now).checked_sub(self.slices) else {
            return hits.total();
        };
        let (gone, fading) = self.split(hits, fading);
        let faded = div_floor(wide_mul(fading, now * self.slices % self.period), self.period);
        hits.total() - gone - faded
    }

    pub(super) fn forgets(&self, hits: Hits<'_>, count: u64) -> Micros {
        let slice = self.slice_of(hits.stamp_of(count));
        let (before, within) = self.split(hits, slice);
        let within = NonZeroU64::new(within).unwrap_or(NonZeroU64::MIN);
        let fade = div_ceil(wide_mul(count - before, self.period.get()), within);
        ((slice + self.slices) * self.period.get() + fade).div_ceil(self.slices)
    }

    /// A slice is stamped with its latest hit and not its start, so that its hits can only count
    /// for longer if the number of slices changes.
    pub(super) fn stamp(&self, newest: Micros, now: Micros) -> Stamp {
        Stamp { at: now, joins_newest: newest >= self.start_of(self.slice_of(now)) }
    }
}
