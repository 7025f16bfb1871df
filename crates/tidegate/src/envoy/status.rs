//! The answer to a call, as a whole and descriptor by descriptor.

use std::{fmt, ops::Range, time::Duration};

use smallvec::SmallVec;

use crate::{Decision, Verdict, plan::Denial};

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
        let is_store_down = |&(limit, _): &(u32, u16)| matches!(self.decision.summary.denial, Some(Denial::StoreDown { limit: failed }) if failed == limit);
        if reached.is_denied || counters.iter().any(is_store_down) {
            return DescriptorStatus::Denied;
        }
        let uncounted = if reached.is_unlimited {
            DescriptorStatus::Unlimited
        } else {
            DescriptorStatus::Unmatched
        };
        let decision =
            if reached.is_refund { self.refunds.as_deref() } else { Some(&self.decision) };
        let Some(decision) = decision else { return uncounted };
        let own = decision
            .results
            .enforced()
            .iter()
            .filter(|result| counters.contains(&(result.limit, result.descriptor)));
        let Some(deciding) =
            own.reduce(|worst, next| if next.severity() > worst.severity() { next } else { worst })
        else {
            return uncounted;
        };
        let binding = decision.binding_of(deciding);
        let limit = &binding.limit.spec;
        let (mut count, seconds) = binding.tier.quota.rate.per_whole_seconds();
        if binding.limit.is_descriptors_own {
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
