//! Charges a request's counters all or nothing, across the shared store, leases and this node's memory.
//!
//! One Redis server takes all its counters in one atomic call. A Cluster takes them slot by slot, and
//! this node's own counters come last. If a later step refuses, the earlier ones are given back. That
//! can cost a bucket the refill of the moment between, so the counters for everyone, which refill
//! fastest and matter most, go in the last call.

mod cached;
mod calls;
mod local;
mod undo;

use std::sync::atomic::Ordering::Relaxed;

use smallvec::{SmallVec, smallvec};
use tidegate_core::{Micros, Outcome};

use super::{
    Counter, CounterId, Decider, Fleet, SharedRule,
    cache::{Prepayment, Refresh},
};
use crate::store::{Access, Answer, Charge, Charged, Location, Store};

pub(in crate::store) struct Attempt<'a> {
    store: &'a Store,
    fleet: &'a Fleet,
    charges: &'a [Charge<'a>],
    /// One for each charge.
    steps: SmallVec<[Step; 2]>,
    may_charge: bool,
    access: Access,
    /// By our clock.
    began: Micros,
    has_asked: bool,
    /// A peek leaves the cache alone, so it remembers here the shards that it has found empty.
    peeked_empty: Vec<(CounterId, Outcome)>,
    result: Charged,
}

/// How far one charge has got.
enum Step {
    /// It is for this node's own counter.
    Local,
    ToAsk(Counter, Refresh),
    /// It was taken from a lease.
    Prepaid(Counter, Prepayment),
    /// It was taken in the shared store, with this receipt.
    Charged(Counter, Micros),
    /// It was charged without the shared store, and leaves this outcome.
    Drawn(Counter, Outcome),
    /// It fitted in a peek, and would leave this outcome.
    WouldCharge(Outcome),
    /// Nothing is held and nothing is left to do.
    Done,
}

/// The positions of charges that go to the shared store in one call.
type Group = SmallVec<[usize; 4]>;

impl<'a> Attempt<'a> {
    pub(in crate::store) fn new(
        store: &'a Store,
        fleet: &'a Fleet,
        charges: &'a [Charge<'a>],
        may_charge: bool,
        access: Access,
    ) -> Self {
        let began = store.clock.now();
        let result =
            Charged { answers: smallvec![None; charges.len()], time: began, ..Charged::default() };
        let steps = charges.iter().map(|_| Step::Local).collect();
        Self {
            store,
            fleet,
            charges,
            steps,
            may_charge,
            access,
            began,
            has_asked: false,
            peeked_empty: Vec::new(),
            result,
        }
    }

    /// Decides with this node's leases, cache and own counters. `None` if the shared store has to be asked,
    /// and then nothing is charged.
    pub(in crate::store) fn run_without_call(mut self) -> Option<Charged> {
        self.take_from_cache(0);
        let is_decided = !self.needs_shared_store();
        if is_decided {
            self.advance_shards();
            self.charge_memory();
        }
        if !self.result.is_admitted {
            self.undo_on_this_node();
        }
        is_decided.then(|| self.conclude())
    }

    pub(in crate::store) async fn run(mut self, is_superseded: impl Fn() -> bool) -> Charged {
        self.take_from_cache(0);
        self.advance_shards();
        if self.access == Access::Write && self.has_any_to_ask() {
            self.return_lapsed_leases().await;
        }
        let spare_shards: usize = self.shared_rules().map(|(_, rule)| rule.shards.len() - 1).sum();
        for tries in 1.. {
            if !self.needs_shared_store() {
                break;
            }
            // Boxed, so that a request which a lease or the cache decides does not carry the room for a call.
            Box::pin(self.ask_shared_store()).await;
            if tries > spare_shards || !self.may_pass_on_another_shard() {
                break;
            }
            // The empty shard is now cached as such, and the next try passes over it.
            self.give_back().await;
            self.take_from_cache(tries);
        }

        if is_superseded() {
            self.skip_memory();
        }
        self.charge_memory();
        if !self.result.is_admitted {
            self.give_back().await;
        }
        self.conclude()
    }

    /// The last step, after which the request's fate is known.
    fn charge_memory(&mut self) {
        self.ask_memory(!self.is_refused());
        self.result.is_admitted = !self.is_refused();
    }

    /// Has the next request begin at the next shard.
    fn advance_shards(&self) {
        for (_, rule) in self.shared_rules() {
            if rule.shards.len() > 1 && self.access == Access::Write {
                rule.next_shard.fetch_add(1, Relaxed);
            }
        }
    }

    fn shared_rules(&self) -> impl Iterator<Item = (usize, &'a SharedRule)> + use<'a> {
        let charges = self.charges.iter().enumerate();
        charges.filter_map(|(at, charge)| Some((at, charge.rule.shared.as_ref()?)))
    }

    fn refuses(&self, at: usize) -> bool {
        let is_known = !matches!(self.steps[at], Step::ToAsk(..));
        let ran_out = self.result.answers[at].as_ref().is_some_and(|answer| !answer.outcome.fits());
        is_known && ran_out && !self.charges[at].is_shadow
    }

    fn is_refused(&self) -> bool {
        !self.may_charge
            || self.result.unavailable.is_some()
            || (0..self.charges.len()).any(|at| self.refuses(at))
    }

    fn may_pass_on_another_shard(&self) -> bool {
        let is_sharded = |at: usize| {
            self.charges[at].rule.shared.as_ref().is_some_and(|rule| rule.shards.len() > 1)
        };
        // A request can wait for a permit, so one empty shard must not turn that wait into a refusal.
        let is_permit = |at: usize| self.charges[at].rule.whole.holds_permits();
        let refusing = || (0..self.charges.len()).filter(|&at| self.refuses(at));
        self.may_charge
            && !self.result.store_failed
            && refusing().any(is_sharded)
            && refusing().all(|at| is_sharded(at) || is_permit(at))
    }

    fn has_any_to_ask(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::ToAsk(..)))
    }

    /// A request that a counter is known to refuse needs no call, so a flood costs the store next to nothing.
    fn needs_shared_store(&self) -> bool {
        self.has_any_to_ask() && !(self.is_refused() && self.fleet.caches_exhausted)
    }

    fn conclude(mut self) -> Charged {
        for (at, rule) in self.shared_rules() {
            let Some(Answer { outcome, location, .. }) = &mut self.result.answers[at] else {
                continue;
            };
            if let Step::WouldCharge(charged) | Step::Drawn(_, charged) = self.steps[at] {
                *outcome = charged;
            }
            if rule.shards.len() > 1 && *location != Location::Memory {
                // The total is estimated as if all shards were equally full.
                let whole = self.charges[at].rule.whole.capacity();
                let remaining = u128::from(outcome.remaining()) * u128::from(whole);
                *outcome = outcome.with_amounts(
                    whole,
                    (remaining / u128::from(outcome.capacity().max(1))) as u64,
                );
            }
        }
        let decider = if self.result.store_failed {
            Decider::OnStoreError
        } else if self.has_asked {
            Decider::SharedStore
        } else {
            Decider::ThisNode
        };
        if self.access != Access::Peek {
            self.fleet.decisions.add(decider as usize, 1);
        }
        self.result
    }
}
