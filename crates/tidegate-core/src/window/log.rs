//! The sliding log: a hit counts for exactly one period.

use super::history::Hits;
use crate::Micros;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SlidingLog {
    pub(crate) period: Micros,
}

impl SlidingLog {
    pub(super) fn horizon(&self, now: Micros) -> Micros {
        (now + 1).saturating_sub(self.period)
    }

    pub(super) fn forgets(&self, hits: Hits<'_>, count: u64) -> Micros {
        hits.stamp_of(count) + self.period
    }
}
