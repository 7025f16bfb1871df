//! The sliding log: a hit counts for exactly one period.

use super::history::Hits;
use crate::Micros;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SlidingLog {
    pub(crate) period: Micros,
    pub(crate) purpose: Purpose,
}

/// What a log is for. The arithmetic is the same, but a store treats them differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Purpose {
    Rate,
    /// A few events, such as refusals on the way to a ban.
    Tally,
    /// Each hit is a permit, which lapses after the period unless it is refunded first.
    Permits,
}

impl SlidingLog {
    pub(super) fn horizon(&self, now: Micros) -> Micros {
        (now + 1).saturating_sub(self.period)
    }

    pub(super) fn forgets(&self, hits: Hits<'_>, count: u64) -> Micros {
        hits.stamp_of(count) + self.period
    }
}
