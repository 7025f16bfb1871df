//! A decision limit by limit, for the metrics and for figures on every key.

use std::time::Duration;

use tidegate_core::Micros;

use super::{Decision, LimitResult};
use crate::{Rate, policy::limit::Kind, tally::Metric};

/// One limit's part in a decision. Limits in shadow have theirs too.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LimitPart {
    /// The limit's position in the policy.
    pub limit: usize,
    /// Tells the limit's keys apart within one engine, without their text. `None` if it refused without
    /// looking at a counter.
    pub counter: Option<u64>,
    /// What the request costs in this limit.
    pub cost: u64,
    /// The rate that this request gets, if the limit is a rate.
    pub rate: Option<Rate>,
    /// Whether this limit refused it, or in shadow would have.
    pub refuses: bool,
    /// How long this limit makes it wait, or in shadow would.
    pub wait: Duration,
}

impl Decision {
    /// Adds it to its limits' metrics, unless it is a peek. A refusal counts only for the limits that refused.
    #[inline]
    pub(crate) fn count(&self) {
        if self.summary.is_peek {
            return;
        }
        let tally = |limit| &self.snapshot.limit(limit).state.tally;
        if let Some(limit) = self.denying_limit() {
            tally(limit).note(Metric::Refused);
        }
        for result in self.results.enforced() {
            if result.refuses() {
                tally(result.limit).note(Metric::Refused);
            } else if self.is_allowed && !result.is_set_aside {
                self.count_allowed(result);
            }
        }
        for result in self.results.in_shadow() {
            if result.refuses() {
                tally(result.limit).note(Metric::ShadowRefused);
            } else if self.is_allowed {
                tally(result.limit).note(Metric::Allowed);
            }
        }
    }

    #[inline]
    fn count_allowed(&self, result: &LimitResult) {
        let tally = &self.snapshot.limit(result.limit).state.tally;
        let delay = result.outcome.delay();
        if delay == 0 && !result.has_queued {
            return tally.note(Metric::Allowed);
        }
        tally.note(Metric::Delayed);
        tally.waited(self.wait_at(result));
        if !self.summary.has_had_turn {
            tally.turns_to_come(Some(self.summary.began + delay), self.summary.began);
        }
    }

    fn wait_at(&self, result: &LimitResult) -> Micros {
        if result.has_queued { self.summary.waited } else { result.outcome.delay() }
    }

    /// Shows `visit` each limit that had a part in it.
    #[doc(hidden)]
    #[inline]
    pub fn each_part(&self, mut visit: impl FnMut(LimitPart)) {
        if let Some(limit) = self.denying_limit() {
            let (limit, wait) = (limit as usize, Duration::ZERO);
            visit(LimitPart { limit, counter: None, cost: 0, rate: None, refuses: true, wait });
        }
        for result in self.results.all() {
            let binding = self.binding_of(result);
            let waits = self.is_allowed && result.outcome.fits();
            visit(LimitPart {
                limit: result.limit as usize,
                counter: Some(result.owner),
                cost: result.cost,
                rate: matches!(binding.limit.spec.kind, Kind::Rate)
                    .then_some(binding.tier.quota.rate),
                refuses: result.refuses(),
                wait: Duration::from_micros(if waits { self.wait_at(result) } else { 0 }),
            });
        }
    }
}
