//! The charges that this node decides alone: those to its own counters, and those that the shared store cannot take.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_core::{Ask, Retry, SECOND, State};

use super::{Attempt, Group, Step};
use crate::{
    policy::spec::OnStoreError,
    store::{
        Access, Answer, Basis, Charge, Location,
        fleet::{SharedRule, cache::Refresh, outage::Draw},
    },
};

impl Attempt<'_> {
    /// Leaves a charge to its limit's `on_store_error`.
    pub(super) fn fall_back(&mut self, at: usize) {
        let charge = &self.charges[at];
        let Some(rule) = &charge.rule.shared else { return };
        if let Step::ToAsk(counter, Refresh { is_claimed: true, .. }) = &self.steps[at]
            && self.access == Access::Write
        {
            self.fleet.cache.cancel_refresh(&counter.id);
        }
        (self.steps[at], self.result.answers[at], self.result.store_failed) =
            (Step::Done, None, true);
        if rule.on_store_error == OnStoreError::Deny {
            if !charge.is_shadow {
                self.result.unavailable.get_or_insert(at);
            }
            return;
        }
        // A short limit's share is of the whole limit, so there is no saying which shard it would owe.
        let has_no_debt =
            charge.rule.whole.holds_permits() || !rule.is_long && rule.shards.len() > 1;
        let is_drawn = !has_no_debt && self.draw(at, rule);
        if !is_drawn && rule.on_store_error == OnStoreError::Local {
            self.steps[at] = Step::Local;
        }
    }

    /// Decides one rate from what this node knows of its counter. False if there is no room to keep track of it.
    fn draw(&mut self, at: usize, rule: &SharedRule) -> bool {
        let (charge, outage) = (&self.charges[at], &self.fleet.outage);
        let (share, is_unrationed) =
            (&charge.rule.local.rule, rule.on_store_error == OnStoreError::Allow);
        for shard in 0..rule.shards.len() {
            let counter = rule.shard(charge.key.digest, shard);
            let draw = Draw {
                counter: &counter,
                ask: Ask { charge: self.access == Access::Write, ..charge.ask(&counter.rule) },
                share: (share, charge.ask(share)),
                is_unrationed,
                nodes: self.fleet.shared.nodes(),
                now: self.store.clock.now(),
            };
            let Some(drawn) = outage.draw(&draw) else {
                outage.backlog.dropped.fetch_add(1, Relaxed);
                return false;
            };
            let basis = match drawn.is_rationed {
                _ if is_unrationed => Basis::Placeholder,
                true => Basis::Ration,
                false => Basis::Counter,
            };
            let location = Location::Overdraft(counter.id);
            let answer = Answer { outcome: drawn.before, location, time: drawn.time, basis };
            self.result.answers[at] =
                Some(answer).filter(|_| !is_unrationed || drawn.after.is_some());
            if let Some(after) = drawn.after {
                self.steps[at] = Step::Drawn(counter, after);
                break;
            }
        }
        true
    }

    pub(super) fn skip_memory(&mut self) {
        for (step, answer) in self.steps.iter_mut().zip(&mut self.result.answers) {
            if matches!(step, Step::Local) && answer.is_none_or(|answer| answer.outcome.fits()) {
                (*step, *answer) = (Step::Done, None);
            }
        }
    }

    pub(super) fn ask_memory(&mut self, may_charge: bool) {
        let (charges, result) = (self.charges, &mut self.result);
        // A refusal has to stand even if the counter has refilled since, because the others were not charged.
        let needs_asking = |&at: &usize| {
            let has_refused = result.answers[at].is_some_and(|answer| !answer.outcome.fits());
            matches!(self.steps[at], Step::Local) && !has_refused
        };
        let local: Group = (0..charges.len()).filter(needs_asking).collect();
        if local.is_empty() {
            return;
        }
        let asked = local.iter().map(|&at| &charges[at]);
        self.store.charge_in_memory(asked, may_charge, self.access, |nth, mut answer| {
            let Charge { rule, cost, holdback, .. } = charges[local[nth]];
            // A cost that is only too much for this node's share may well pass once the store is back.
            if result.store_failed
                && answer.outcome.retry() == Some(Retry::Never)
                && rule.whole.fits(
                    &State::default(),
                    0,
                    cost.max(1).saturating_add(holdback.reduction),
                )
            {
                answer.outcome = answer.outcome.refused_for(SECOND);
            }
            result.answers[local[nth]] = Some(answer);
        });
    }
}
