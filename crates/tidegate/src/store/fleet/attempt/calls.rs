//! An attempt's calls to the shared store, and what it makes of the readings.

use std::time::Duration;

use futures_util::future::join_all;
use smallvec::{SmallVec, smallvec};

use super::{Attempt, Group, Step};
use crate::store::{
    Access, Answer, Location,
    fleet::{
        Action, Counter, Operation, Operations, Reading, Readings, SharedRule, Undecided,
        amounts_taken,
        outage::{catching_up, undoing},
    },
};

impl Attempt<'_> {
    /// The groups to ask, with those that hold a counter for everyone last.
    fn groups(&self) -> SmallVec<[Group; 2]> {
        let is_sharded = self.fleet.shared.is_sharded();
        let mut groups = SmallVec::<[(_, bool, Group); 2]>::new();
        for (at, rule) in self.shared_rules() {
            let Step::ToAsk(counter, _) = &self.steps[at] else { continue };
            let tag = is_sharded.then_some(counter.id.tag);
            match groups.iter_mut().find(|(other, ..)| *other == tag) {
                Some((_, is_for_everyone, group)) => {
                    *is_for_everyone |= rule.is_for_everyone;
                    group.push(at);
                }
                None => groups.push((tag, rule.is_for_everyone, smallvec![at])),
            }
        }
        groups.sort_by_key(|(_, is_for_everyone, _)| *is_for_everyone);
        groups.into_iter().map(|(.., group)| group).collect()
    }

    /// How much of the timeout is spent. A test's clock says nothing about that.
    pub(super) fn waited(&self) -> Option<Duration> {
        let clock = &self.store.clock;
        (!clock.is_manual()).then(|| Duration::from_micros(clock.now().saturating_sub(self.began)))
    }

    pub(super) async fn ask_shared_store(&mut self) {
        let (shared, mut groups) = (&self.fleet.shared, self.groups());
        let mut learnt = SmallVec::<[(Group, Operations, Readings); 1]>::new();
        while let Some(last) = groups.pop() {
            // All but the last go at once.
            let (mut replies, waited) = (SmallVec::<[_; 1]>::new(), self.waited());
            if groups.is_empty() {
                replies.push((shared.decide(self.operations(&last), waited).await, last));
            } else {
                let earlier = std::mem::replace(&mut groups, smallvec![last]);
                let sent = join_all(
                    earlier.iter().map(|group| shared.decide(self.operations(group), waited)),
                );
                replies.extend(sent.await.into_iter().zip(earlier));
            }
            for (reply, group) in replies {
                match reply {
                    Ok((operations, mut readings)) => {
                        self.take_in(&group, &operations, &mut readings);
                        learnt.push((group, operations, readings));
                    }
                    Err(Undecided::Split) => {
                        groups.insert_many(0, group.into_iter().map(|at| smallvec![at]))
                    }
                    Err(failure) => {
                        if let Undecided::Unanswered(call) = failure
                            && call.operations.iter().any(|operation| operation.action.is_charge())
                        {
                            self.result.doubts.push(self.fleet.outage.doubts.add(*call));
                            self.result.in_doubt.extend(group.iter().copied());
                        }
                        group.into_iter().for_each(|at| self.fall_back(at))
                    }
                }
            }
        }
        if self.access == Access::Write {
            self.update_cache(&learnt);
        }
    }

    fn update_cache(&self, learnt: &[(Group, Operations, Readings)]) {
        let is_exhausted = |(operation, reading): (&Operation, &Reading)| {
            !operation.counter.rule.fits(&reading.state, reading.now, operation.needed())
        };
        // When one counter has run out the others are kept too, because a refusal reports them all.
        let keeps_all = self.fleet.caches_exhausted
            && learnt
                .iter()
                .any(|(_, operations, readings)| operations.iter().zip(readings).any(is_exhausted));
        for (group, operations, readings) in learnt {
            for ((&at, operation), reading) in group.iter().zip(operations).zip(readings) {
                let is_needed =
                    self.charges[at].rule.shared.as_ref().is_some_and(SharedRule::needs_cache);
                self.fleet.cache.learn(operation, reading, self.began, keeps_all || is_needed);
            }
        }
    }

    fn operations(&self, group: &Group) -> Operations {
        let is_refused = self.is_refused();
        let operation = |&at: &usize| {
            let Step::ToAsk(counter, refresh) = &self.steps[at] else { return None };
            let charge = &self.charges[at];
            let action = if self.access == Access::Peek {
                Action::Peek
            } else if is_refused {
                Action::Ask
            } else if charge.is_shadow {
                Action::Shadow
            } else {
                refresh.block.map_or(Action::Charge, Action::Lease)
            };
            let keep = charge.ask(&counter.rule).keep;
            Some(Operation { counter: counter.clone(), amount: charge.cost, keep, action })
        };
        group.iter().filter_map(operation).collect()
    }

    /// Adds to a reading the usage that this node knows of and the store lacks, after a fault. If the request then
    /// does not fit, what it took is given back.
    #[cold]
    fn correct(&self, operation: &Operation, reading: &mut Reading, taken: u64, lacking: u64) {
        let (rule, now, mut without) =
            (&operation.counter.rule, reading.now, reading.state.clone());
        rule.refund(&mut without, now, taken, rule.receipt(&reading.state, now));
        rule.adjust(&mut without, now, catching_up(rule, lacking), |_| true);
        if rule.fits(&without, now, operation.needed().saturating_add(reading.leased)) {
            return rule.adjust(&mut reading.state, now, catching_up(rule, lacking), |_| true);
        }
        self.fleet.outage.defer_operation(undoing(operation, reading, taken), self.began);
        (reading.fits, reading.leased, reading.state) = (false, 0, without);
    }

    fn take_in(&mut self, group: &Group, operations: &Operations, readings: &mut Readings) {
        let taken = amounts_taken(operations, readings);
        for (((&at, operation), reading), taken) in
            group.iter().zip(operations).zip(readings).zip(taken)
        {
            let (Counter { id, rule, .. }, now) = (&operation.counter, reading.now);
            let lacking = self.fleet.outage.take_in(
                operation,
                reading,
                taken,
                (self.began, self.access),
                &*self.fleet.shared,
            );
            let is_leased =
                self.charges[at].rule.shared.as_ref().is_some_and(|rule| rule.is_leased);
            if self.access == Access::Peek && is_leased {
                self.fleet.cache.credit_unspent(operation, reading);
            }
            if lacking > 0 {
                self.correct(operation, reading, taken, lacking);
            }
            let receipt = rule.receipt(&reading.state, now);
            let mut outcome = reading.outcome(operation);
            if reading.leased > 0 {
                // What was leased beyond this request is still there to be used.
                let mut state = reading.state.clone();
                rule.refund(&mut state, now, reading.leased, receipt);
                outcome = rule.outcome(&state, now, None);
            }
            if self.access == Access::Peek && !reading.fits {
                self.peeked_empty.push((*id, outcome));
            }
            self.steps[at] = if !reading.fits || operation.amount == 0 {
                Step::Done
            } else if self.access == Access::Peek {
                let mut state = reading.state.clone();
                rule.charge(&mut state, now, operation.amount, |_| true);
                Step::WouldCharge(rule.outcome(&state, now, None))
            } else if taken > 0 {
                Step::Charged(operation.counter.clone(), receipt)
            } else {
                Step::Done
            };
            self.result.answers[at] = Some(Answer::new(outcome, Location::Shared(*id), now));
            (self.result.time, self.has_asked) = (now, true);
        }
    }
}
