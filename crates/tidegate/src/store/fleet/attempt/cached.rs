//! What an attempt can learn without a call: from leases, and from counters that are known to be exhausted.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_core::State;

use super::{Attempt, Step};
use crate::store::{
    Access, Answer, Basis, Charge, Location,
    fleet::{
        Counter, SharedRule,
        cache::{Cached, Question, Refresh},
    },
};

impl Attempt<'_> {
    /// Finds out what can be known without the shared store. It may spend leases and claim refreshes, which
    /// [`undo_on_this_node`](Self::undo_on_this_node) undoes.
    pub(super) fn take_from_cache(&mut self, earlier_tries: usize) {
        for (at, rule) in self.shared_rules() {
            if self.charges[at].is_offline || self.result.in_doubt.contains(&at) {
                self.fall_back(at);
                continue;
            }
            let (counter, cached) = self.choose_shard(&self.charges[at], rule, earlier_tries);
            let location = Location::Shared(counter.id);
            let basis = if matches!(cached, Cached::Unknown(None, _)) {
                Basis::Placeholder
            } else {
                Basis::Counter
            };
            let (step, outcome) = match cached {
                Cached::Refused(outcome) => (Step::Done, outcome),
                Cached::Prepaid(outcome, prepayment) => {
                    (Step::Prepaid(counter, prepayment), outcome)
                }
                Cached::Unknown(last_known, refresh) => {
                    let unused = || counter.rule.outcome(&State::default(), self.began, None);
                    let outcome = last_known.unwrap_or_else(unused);
                    (Step::ToAsk(counter, refresh), outcome)
                }
            };
            // The last try's answer for this shard stands until the store gives a new one.
            let was_answered =
                self.result.answers[at].is_some_and(|answer| answer.location == location);
            if !(was_answered && matches!(step, Step::ToAsk(..))) {
                self.result.answers[at] =
                    Some(Answer { outcome, location, time: self.began, basis });
            }
            self.steps[at] = step;
        }
        if self.has_any_to_ask() {
            self.ask_memory(false);
        }
    }

    /// Takes the shards in turn, passing over those that are known to refuse. If all do, it gives the
    /// one with the shortest wait.
    fn choose_shard(
        &self,
        charge: &Charge<'_>,
        rule: &SharedRule,
        earlier_tries: usize,
    ) -> (Counter, Cached) {
        let (shards, is_peek) = (rule.shards.len(), self.access == Access::Peek);
        // A real request has advanced the shards by the time of its second try, and a peek has not.
        let advance = if is_peek { earlier_tries } else { earlier_tries.saturating_sub(1) };
        let first = rule.next_shard.load(Relaxed).wrapping_add(advance);
        let may_lease = rule.is_leased && (!rule.has_reserve || charge.holdback.reserved > 0);
        let lease_among = may_lease.then(|| self.fleet.shared.nodes());
        let consult = |turn: usize| {
            let counter = rule.shard(charge.key.digest, first.wrapping_add(turn) % shards);
            let (ask, fresh, now) = (charge.ask(&counter.rule), State::default(), self.began);
            let never_fits = !counter.rule.fits(&fresh, now, ask.needed());
            let never = || counter.rule.outcome(&fresh, now, Some(ask.needed()));
            let cached = if never_fits && (shards > 1 || counter.rule.capacity() == 0) {
                Cached::Refused(never())
            } else if never_fits {
                // The refusal says what remains, so the store may have to be asked. No lease is touched.
                let question = Question { ask, now, lease_among: None, is_peek: true };
                match self.fleet.cache.consult(&counter, question) {
                    Cached::Unknown(Some(last_known), _) if !last_known.fits() => {
                        Cached::Unknown(Some(last_known), Refresh::default())
                    }
                    refused @ Cached::Refused(_) => refused,
                    _ => Cached::Unknown(Some(never()), Refresh::default()),
                }
            } else if let Some((_, outcome)) =
                self.peeked_empty.iter().find(|(id, _)| *id == counter.id)
            {
                Cached::Refused(*outcome)
            } else {
                self.fleet.cache.consult(&counter, Question { ask, now, lease_among, is_peek })
            };
            (counter, cached)
        };
        let wait = |(_, cached): &(Counter, Cached)| match cached {
            Cached::Refused(outcome) => outcome.retry(),
            _ => None,
        };

        let mut best = consult(0);
        for turn in 1..shards {
            if wait(&best).is_none() {
                break;
            }
            best = std::cmp::min_by_key(best, consult(turn), wait);
        }
        best
    }

    /// A lease of ours that has just lapsed may hold the very tokens that this request needs.
    pub(super) async fn return_lapsed_leases(&self) {
        for (at, rule) in self.shared_rules() {
            if let Step::ToAsk(counter, _) = &self.steps[at]
                && rule.is_leased
            {
                Box::pin(self.fleet.return_leases(self.fleet.cache.take_returns_to(counter))).await;
            }
        }
    }
}
