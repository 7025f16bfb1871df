//! The answer to a call, as a whole and descriptor by descriptor.

use std::{fmt, ops::Range, time::Duration};

use smallvec::SmallVec;

use crate::{Decision, Verdict};

/// The answer to a [`Call`](super::Call).
#[must_use = "a request that is not allowed should not go ahead"]
pub struct CallDecision {
    pub(super) decision: Decision,
    /// The counters that were refunded, as they stand afterwards.
    pub(super) refunds: Option<Box<Decision>>,
    pub(super) reach: Reach,
}

/// Which counters each descriptor of a call reached.
#[derive(Default)]
pub(super) struct Reach {
    /// Each is a limit, and the first descriptor that reached this counter of it.
    pub(super) counters: SmallVec<[(u32, u16); 4]>,
    pub(super) descriptors: SmallVec<[Reached; 3]>,
}

pub(super) struct Reached {
    pub(super) counters: Range<usize>,
    pub(super) is_refund: bool,
    pub(super) is_denied: bool,
    pub(super) is_unlimited: bool,
}

/// Where one descriptor stands, by its own deciding limit.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum DescriptorStatus<'a> {
    /// No limit had a say.
    Unmatched,
    /// It matched only what says `unlimited`.
    Unlimited,
    /// By `deny`, `on_missing: deny` or `on_store_error: deny`.
    Denied,
    /// A limit counted it, or would have.
    Counted {
        /// The limit's name.
        name: &'a str,
        /// The limit's rate, as a whole count in each period.
        rate: (u64, Duration),
        /// What the limit said.
        verdict: Verdict,
    },
}

impl CallDecision {
    /// The decision on the call as a whole.
    pub fn decision(&self) -> &Decision {
        &self.decision
    }

    /// One for each descriptor, in order.
    pub fn statuses(&self) -> impl ExactSizeIterator<Item = DescriptorStatus<'_>> {
        self.reach.descriptors.iter().map(|reached| self.status(reached))
    }

    #[inline]
    fn status(&self, reached: &Reached) -> DescriptorStatus<'_> {
        let counters = &self.reach.counters[reached.counters.clone()];
        let failed_limit = self.decision.limit_without_store();
        if reached.is_denied || counters.iter().any(|(limit, _)| Some(*limit) == failed_limit) {
            return DescriptorStatus::Denied;
        }
        let decision =
            if reached.is_refund { self.refunds.as_deref() } else { Some(&self.decision) };
        let applied = decision.iter().flat_map(|decision| &decision.applied);
        let own = applied.filter(|applied| counters.contains(&(applied.limit, applied.descriptor)));
        let Some(deciding) =
            own.reduce(|worst, next| if next.severity() > worst.severity() { next } else { worst })
        else {
            return if reached.is_unlimited {
                DescriptorStatus::Unlimited
            } else {
                DescriptorStatus::Unmatched
            };
        };
        let limit = self.decision.limit_of(deciding);
        let (mut count, seconds) =
            limit.tiers[deciding.tier as usize].quota.rate.per_whole_seconds();
        if self.decision.is_descriptors_own(deciding) {
            count = deciding.outcome.capacity();
        }
        DescriptorStatus::Counted {
            name: &limit.name,
            rate: (count, Duration::from_secs(seconds)),
            verdict: Verdict(deciding.outcome),
        }
    }
}

impl fmt::Debug for CallDecision {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.decision.fmt(out)
    }
}
