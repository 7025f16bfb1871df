//! Charges a request's counters all or nothing, across the shared store, leases and this node's memory.
//!
//! One Redis server takes all its counters in one atomic call. A Cluster takes them slot by slot, and
//! this node's own counters come last. If a later step refuses, the earlier ones are given back. That
//! can cost a bucket the refill of the moment between, so the counters for everyone, which refill
//! fastest and matter most, go in the last call.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::future::join_all;
use smallvec::{SmallVec, smallvec};
use tidegate_core::{Adjustment, Ask, Micros, Outcome, Retry, SECOND, State};

use super::{
    Action, Counter, CounterId, Decider, Fleet, Operation, Operations, Reading, Readings,
    SharedRule, Undecided, amounts_taken,
    cache::{Cached, Prepayment, Question, Refresh},
    outage::{Draw, catching_up, undoing},
};
use crate::{
    policy::spec::OnStoreError,
    store::{Access, Answer, Basis, Charge, Charged, Location, Store},
};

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

    /// Finds out what can be known without the shared store. It may spend leases and claim refreshes, which
    /// [`undo_on_this_node`](Self::undo_on_this_node) undoes.
    fn take_from_cache(&mut self, earlier_tries: usize) {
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
    async fn return_lapsed_leases(&self) {
        for (at, rule) in self.shared_rules() {
            if let Step::ToAsk(counter, _) = &self.steps[at]
                && rule.is_leased
            {
                Box::pin(self.fleet.return_leases(self.fleet.cache.take_returns_to(counter))).await;
            }
        }
    }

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
    fn waited(&self) -> Option<Duration> {
        let clock = &self.store.clock;
        (!clock.is_manual()).then(|| Duration::from_micros(clock.now().saturating_sub(self.began)))
    }

    async fn ask_shared_store(&mut self) {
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
            let lacking =
                self.fleet.outage.review(operation, reading, taken, (self.began, self.access));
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

    /// Leaves a charge to its limit's `on_store_error`.
    fn fall_back(&mut self, at: usize) {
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
        let is_drawn = !charge.rule.whole.holds_permits() && self.draw(at, rule);
        if !is_drawn && rule.on_store_error == OnStoreError::Local {
            self.steps[at] = Step::Local;
        }
    }

    /// Decides one rate from what this node knows of its counter. False if there is no room to keep track of it.
    fn draw(&mut self, at: usize, rule: &SharedRule) -> bool {
        let (charge, outage) = (&self.charges[at], &self.fleet.outage);
        let (share, is_unrationed) =
            (&charge.rule.local.rule, rule.on_store_error == OnStoreError::Allow);
        // A short limit's share is for the whole limit, so it is kept with the first shard.
        let shards = if rule.is_long { rule.shards.len() } else { 1 };
        for shard in 0..shards {
            let mut counter = rule.shard(charge.key.digest, shard);
            if shards < rule.shards.len() {
                counter.rule = charge.rule.whole.clone().into();
            }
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

    fn skip_memory(&mut self) {
        for (step, answer) in self.steps.iter_mut().zip(&mut self.result.answers) {
            if matches!(step, Step::Local) && answer.is_none_or(|answer| answer.outcome.fits()) {
                (*step, *answer) = (Step::Done, None);
            }
        }
    }

    fn ask_memory(&mut self, may_charge: bool) {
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

    /// Undoes what needs no call: what was taken from a lease or drawn without the store, and claims to refresh.
    fn undo_on_this_node(&mut self) {
        for ((step, charge), answer) in
            self.steps.iter_mut().zip(self.charges).zip(&self.result.answers)
        {
            match step {
                Step::Local | Step::Charged(..) => continue,
                _ if self.access == Access::Peek => {}
                Step::Drawn(counter, after) => {
                    let receipt = after.receipt(answer.map_or(self.began, |answer| answer.time));
                    let refund = Adjustment::Refund { amount: charge.cost, receipt };
                    self.fleet.outage.defer(
                        counter.clone(),
                        refund,
                        true,
                        (self.store.clock.now(), self.access),
                    );
                }
                Step::Prepaid(counter, prepayment) => {
                    self.fleet.cache.put_back(counter, charge.cost, *prepayment)
                }
                Step::ToAsk(counter, Refresh { is_claimed: true, .. }) => {
                    self.fleet.cache.cancel_refresh(&counter.id)
                }
                _ => {}
            }
            *step = Step::Done;
        }
    }

    /// Undoes all that has been taken so far.
    async fn give_back(&mut self) {
        self.undo_on_this_node();
        let (fleet, waited, mut refunds) = (self.fleet, self.waited(), Vec::new());
        for (at, step) in self.steps.iter_mut().enumerate() {
            let Step::Charged(counter, receipt) = step else { continue };
            let (rule, action) = (counter.rule.clone(), Action::Refund { receipt: *receipt });
            let refund = Operation {
                counter: counter.clone(),
                amount: self.charges[at].cost,
                keep: 0,
                action,
            };
            refunds.push(async move { (at, rule, fleet.apply_eventually(refund, waited).await) });
            *step = Step::Done;
        }
        if refunds.is_empty() {
            return;
        }
        for (at, rule, reading) in join_all(refunds).await {
            match (reading, &mut self.result.answers[at]) {
                (Some(reading), Some(answer)) => {
                    answer.outcome = rule.outcome(&reading.state, reading.now, None)
                }
                _ => self.result.in_doubt.push(at),
            }
        }
    }

    fn conclude(mut self) -> Charged {
        for (at, rule) in self.shared_rules() {
            let Some(Answer { outcome, location, .. }) = &mut self.result.answers[at] else {
                continue;
            };
            if let Step::WouldCharge(charged) | Step::Drawn(_, charged) = self.steps[at] {
                *outcome = charged;
            }
            let is_of_shard = matches!(location, Location::Shared(_))
                || rule.is_long && *location != Location::Memory;
            if rule.shards.len() > 1 && is_of_shard {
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
