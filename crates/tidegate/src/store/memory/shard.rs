//! The counters behind one lock: finding, creating, reclaiming and evicting them.

use std::mem::discriminant;

use slab::Slab;
use tidegate_core::{Adjustment, Adoption, Ask, Micros, Outcome, Rule, State, Terms};

use super::{
    Fingerprint, Shared,
    changes::Changes,
    rules::{KnownRule, RuleId, RuleLookup},
    slot::{Content, Slot},
    table::Table,
};

/// How many counters are weighed to pick one to evict.
const SAMPLE: usize = 8;
/// Making room does not shrink a table below this many keys. A sweep does.
const MIN_KEPT: usize = 64;

/// In this order, all that a usual call reads shares a cache line with the lock.
#[derive(Default)]
#[repr(C)]
pub(super) struct Shard {
    pub(super) table: Table,
    /// The latest time seen here. Time never runs backwards for a counter.
    pub(super) now: Micros,
    spilled: Slab<State>,
    pub(super) evictions: u64,
    /// It is `None` while there is no journal.
    changes: Option<Box<Changes>>,
}

/// A copy of a counter.
pub(super) type Counter = (Fingerprint, RuleId, State);

impl Shard {
    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    /// Asks a counter about `cost`, and takes it if it fits and `charge` is set. The outcome goes to `report`,
    /// because returning it from two branches would pass it through memory.
    #[inline(always)]
    pub(super) fn decide<T>(
        &mut self,
        shared: &Shared,
        key: Fingerprint,
        known: &KnownRule,
        ask: Ask,
        report: impl FnOnce(Outcome) -> T,
    ) -> T {
        if let Some((slot, word)) = known_bucket(&mut self.table, key, known) {
            let mut state = State::Word(word);
            let outcome = known.rule.decide(&mut state, self.now, ask, |_| false);
            if let State::Word(new) = state {
                slot.set_content(Content::Word(new));
                if known.is_journaled
                    && new != word
                    && let Some(changes) = &mut self.changes
                {
                    changes.note(slot);
                }
            }
            slot.mark_seen_again();
            return report(outcome);
        }
        report(self.decide_in_general(shared, key, known, ask))
    }

    #[inline(never)]
    fn decide_in_general(
        &mut self,
        shared: &Shared,
        key: Fingerprint,
        known: &KnownRule,
        ask: Ask,
    ) -> Outcome {
        let now = self.now;
        self.visit(shared, key, known, |state, granted| {
            known.rule.decide(state, now, ask, grower(shared, known, granted))
        })
    }

    pub(super) fn adjust(
        &mut self,
        shared: &Shared,
        key: Fingerprint,
        known: &KnownRule,
        adjustment: Adjustment,
    ) -> Outcome {
        // The charge may be from before a reload or a change of tier, so a bucket is not converted.
        let stored = self.stored_rule(shared, key, known).filter(|stored| stored.rule.is_bucket());
        let (asked, known, now) = (&known.rule, stored.as_ref().unwrap_or(known), self.now);
        // The journal takes only the end of a sliding log, which must reach back to the hit that is refunded.
        if let Adjustment::Refund { receipt, .. } | Adjustment::Withdraw { receipt, .. } =
            adjustment
            && known.is_journaled
            && matches!(known.rule.terms(), Terms::Log { .. })
            && let Some(changes) = &mut self.changes
        {
            changes.since = changes.since.min(receipt);
        }
        self.visit(shared, key, known, |state, granted| {
            known.rule.adjust(state, now, adjustment, grower(shared, known, granted));
            if stored.is_none() || !asked.is_bucket() {
                return known.rule.outcome(state, now, None);
            }
            let mut restated = state.clone();
            asked.adopt(&known.rule, &mut restated, now);
            asked.outcome(&restated, now, None)
        })
    }

    pub(super) fn clear(&mut self, shared: &Shared, key: Fingerprint, known: &KnownRule) {
        // An operator's reset must outlive a crash, however short its limit is.
        let stored = self.stored_rule(shared, key, known).unwrap_or_else(|| known.clone());
        self.visit(shared, key, &stored.journaled(true), |state, _| *state = State::default());
    }

    /// The rule that wrote a counter, if that is not `known`.
    fn stored_rule(
        &self,
        shared: &Shared,
        key: Fingerprint,
        known: &KnownRule,
    ) -> Option<KnownRule> {
        let id = self.table.slot(self.table.find(key).ok()?).rule();
        (id != known.id)
            .then(|| shared.rules.read().known(id).clone().journaled(known.is_journaled))
    }

    /// A copy of a counter's state, with the rule that wrote it.
    pub(super) fn get(&self, shared: &Shared, key: Fingerprint) -> Option<(KnownRule, State)> {
        let slot = self.table.slot(self.table.find(key).ok()?);
        Some((shared.rules.read().known(slot.rule()).clone(), self.state_of(slot)))
    }

    /// A copy of a counter's state, in the terms of `known`.
    pub(super) fn peek(&self, shared: &Shared, key: Fingerprint, known: &KnownRule) -> State {
        let slot = match self.table.find(key) {
            Ok(at) if !is_closed(known) => self.table.slot(at),
            _ => return State::default(),
        };
        let state = self.state_of(slot);
        if slot.rule() == known.id {
            return state;
        }
        adopted(shared, slot.rule(), &known.rule, state, self.now).0
    }

    /// Answers as a refused charge and then [`adjust`](Self::adjust) would, and changes nothing.
    pub(super) fn peek_adjusted(
        &self,
        shared: &Shared,
        key: Fingerprint,
        known: &KnownRule,
        adjustment: Adjustment,
    ) -> Outcome {
        let (mut rule, mut state) = (known.clone(), self.peek(shared, key, known));
        if let Some((stored_rule, stored)) = self.get(shared, key).filter(|_| !is_closed(known))
            && adopted(shared, stored_rule.id, &known.rule, stored.clone(), self.now).1
                == Adoption::Deferred
        {
            (rule, state) = (stored_rule, stored);
        }
        rule.rule.adjust(&mut state, self.now, adjustment, |_| true);
        known.rule.adopt(&rule.rule, &mut state, self.now);
        known.rule.outcome(&state, self.now, None)
    }

    fn state_of(&self, slot: &Slot) -> State {
        match slot.content() {
            Content::Word(word) => State::Word(word),
            Content::Spilled(index) => self.spilled[index].clone(),
        }
    }

    /// `number` is this shard's.
    fn copy_of(&self, slot: &Slot, number: usize) -> Counter {
        (Fingerprint::new(slot.order, number as u8, slot.check()), slot.rule(), self.state_of(slot))
    }

    /// Every counter. `number` is this shard's.
    pub(super) fn copy(&self, number: usize) -> Vec<Counter> {
        self.table.iter().map(|slot| self.copy_of(slot, number)).collect()
    }

    pub(super) fn track_changes(&mut self) {
        self.changes.get_or_insert_with(|| Box::new(Changes::new(self.now)));
    }

    /// The counters that have changed since the last call, and [`Changes::since`]. `number` is this shard's.
    pub(super) fn take_changes(&mut self, number: usize) -> (Vec<Counter>, Micros) {
        let mut counters = Vec::new();
        let Some(changes) = self.changes.as_deref_mut() else { return (counters, 0) };
        let changes = std::mem::replace(changes, Changes::new(self.now));
        for orders in changes.orders() {
            for at in self.table.span(orders) {
                if self.table.slot(at).is_changed() {
                    self.table.slot_mut(at).set_changed(false);
                    counters.push(self.copy_of(self.table.slot(at), number));
                }
            }
        }
        (counters, changes.since)
    }

    pub(super) fn put(
        &mut self,
        shared: &Shared,
        key: Fingerprint,
        known: &KnownRule,
        saved: State,
    ) {
        // What is there is replaced, so it must not be converted, or kept under its own rule.
        if let Ok(at) = self.table.find(key) {
            self.table.slot_mut(at).set_rule(known.id);
        }
        // Making room for a slot renumbers the histories, so the slot comes first.
        if saved.heap_bytes() > 0 {
            self.visit(shared, key, known, |state, _| *state = State::Word(1));
        }
        self.visit(shared, key, known, |state, _| *state = saved);
    }

    #[inline(always)]
    pub(super) fn fits(
        &mut self,
        shared: &Shared,
        key: Fingerprint,
        known: &KnownRule,
        ask: Ask,
    ) -> bool {
        match known_bucket(&mut self.table, key, known) {
            Some((_, word)) => known.rule.fits(&State::Word(word), self.now, ask.needed()),
            None => self.fits_in_general(shared, key, known, ask),
        }
    }

    #[inline(never)]
    fn fits_in_general(
        &mut self,
        shared: &Shared,
        key: Fingerprint,
        known: &KnownRule,
        ask: Ask,
    ) -> bool {
        let now = self.now;
        self.visit(shared, key, known, |state, _| known.rule.fits(state, now, ask.needed()))
    }

    /// Runs `act` on a counter's state in the terms of `known`, and stores what it leaves. `act`
    /// reports the bytes it took from the budget.
    #[inline(always)]
    fn visit<T>(
        &mut self,
        shared: &Shared,
        key: Fingerprint,
        known: &KnownRule,
        act: impl FnOnce(&mut State, &mut usize) -> T,
    ) -> T {
        let is_closed = is_closed(known);
        let found = if is_closed { Err(0) } else { self.table.find(key) };
        let (mut state, mut booked) = (State::default(), 0);
        if let Ok(at) = found {
            let slot = self.table.slot_mut(at);
            slot.mark_seen_again();
            state = match slot.content() {
                Content::Word(word) => State::Word(word),
                Content::Spilled(index) => self.spilled.remove(index),
            };
            booked = state.heap_bytes();
            if slot.rule() != known.id {
                let adoption;
                (state, adoption) = adopted(shared, slot.rule(), &known.rule, state, self.now);
                if adoption == Adoption::Deferred {
                    return act(&mut state, &mut 0);
                }
                slot.set_rule(known.id);
            }
        }

        let mut granted = 0;
        let answer = act(&mut state, &mut granted);
        if booked + granted + state.heap_bytes() > 0 {
            shared.budget.settle_history(booked + granted, state.heap_bytes());
        }

        let content = match state {
            State::Word(word) => Content::Word(word),
            history => Content::Spilled(self.spilled.insert(history)),
        };
        match (found, content) {
            (Ok(at), _) => {
                let slot = self.table.slot_mut(at);
                if known.is_journaled
                    && !matches!((slot.content(), content), (Content::Word(old), Content::Word(new)) if old == new)
                    && let Some(changes) = &mut self.changes
                {
                    changes.note(slot);
                }
                slot.set_content(content);
            }
            (Err(_), Content::Word(0)) => {}
            (Err(_), _) if is_closed => {}
            (Err(at), _) => {
                let mut slot = Slot::new(key, known.id, content);
                if known.is_journaled
                    && let Some(changes) = &mut self.changes
                {
                    changes.note(&mut slot);
                }
                self.insert(shared, key, at, slot);
            }
        }
        answer
    }

    #[inline(never)]
    fn insert(&mut self, shared: &Shared, key: Fingerprint, mut at: usize, slot: Slot) {
        if self.table.is_full() {
            self.make_room(shared, at);
            let (Ok(moved) | Err(moved)) = self.table.find(key);
            at = moved;
        }
        let booked = self.table.bytes();
        self.table.insert(at, slot);
        shared.budget.settle_table(booked, self.table.bytes());
        shared.prefetch_hints[shared.shard_of(key)].update(self.table.location());
    }

    fn make_room(&mut self, shared: &Shared, near: usize) {
        let rules = shared.rules.read();
        let growth = Table::bytes_for(self.len() + 1).saturating_sub(self.table.bytes());
        let granted = shared.budget.take_for_table(growth);
        // A shard with too few keys to sample grows regardless: a few hundred bytes, at most.
        if granted || self.len() < SAMPLE {
            let booked = self.table.bytes() + if granted { growth } else { 0 };
            // Where keys go idle at once, a table cut to fit them would be rebuilt every few calls.
            let keys = self.count_live(&rules).max(self.len().min(MIN_KEPT));
            self.rebuild(shared, &rules, keys + 1);
            shared.budget.settle_table(booked, self.table.bytes());
        } else {
            self.evict(shared, &rules, near);
        }
    }

    /// Gives memory back if a quarter of it or more is held by idle counters.
    pub(super) fn sweep(&mut self, shared: &Shared) {
        let rules = shared.rules.read();
        let live = self.count_live(&rules);
        let is_large_and_idle = |slot: &Slot| {
            inspect(slot, &self.spilled, &rules, |rule, state| {
                state.heap_bytes() > self.table.bytes() / 4 && rule.is_idle(state, self.now)
            })
        };
        if 4 * live <= 3 * self.len()
            || self.table.bytes() > 4 * Table::bytes_for(live)
            || !self.spilled.is_empty() && self.table.iter().any(is_large_and_idle)
        {
            let booked = self.table.bytes();
            self.rebuild(shared, &rules, live);
            shared.budget.settle_table(booked, self.table.bytes());
        }
    }

    fn count_live(&self, rules: &RuleLookup<'_>) -> usize {
        self.table.iter().filter(|slot| is_live(slot, &self.spilled, rules, self.now)).count()
    }

    /// Moves the counters that are not idle to a table for `keys` keys.
    fn rebuild(&mut self, shared: &Shared, rules: &RuleLookup<'_>, keys: usize) {
        let (mut old, mut kept) = (std::mem::take(&mut self.spilled), Slab::new());
        let live = self.table.iter().copied().filter_map(|mut slot| {
            if !is_live(&slot, &old, rules, self.now) {
                return None;
            }
            if let Content::Spilled(index) = slot.content() {
                slot.set_content(Content::Spilled(kept.insert(old.remove(index))));
            }
            Some(slot)
        });
        self.table = Table::build(keys, live);
        self.spilled = kept;
        shared.budget.settle_history(old.iter().map(|(_, state)| state.heap_bytes()).sum(), 0);
    }

    /// Drops the counter that matters least among a few. In use beats idle, exhausted beats not, seen
    /// again beats seen once, and then the share of the limit used decides. A flood of one-hit
    /// keys therefore evicts itself.
    fn evict(&mut self, shared: &Shared, rules: &RuleLookup<'_>, near: usize) {
        let weigh = |slot: &Slot| {
            inspect(slot, &self.spilled, rules, |rule, state| {
                let used = rule.used(state, self.now);
                let share = used as f32 / rule.capacity().max(1) as f32;
                // Floats that are not negative sort as their bits do.
                (
                    used > 0,
                    used > 0 && rule.holds_permits(),
                    used >= rule.capacity(),
                    slot.was_seen_again(),
                    share.to_bits(),
                )
            })
        };
        let sample = self.table.iter_from(near).take(SAMPLE).map(|(at, slot)| (weigh(slot), at));
        // Rather than drop a live permit, the table takes one more than it would like.
        let Some(((in_use, false, ..), at)) = sample.min() else { return };
        self.evictions += u64::from(in_use);
        if let Content::Spilled(index) = self.table.remove(at).content() {
            shared.budget.settle_history(self.spilled.remove(index).heap_bytes(), 0);
        }
    }
}

/// A zero rate leaves the counter alone, so that lifting it again refills nothing.
#[inline(always)]
fn is_closed(known: &KnownRule) -> bool {
    known.rule.capacity() == 0 && !known.rule.holds_permits()
}

/// Nearly every call is for a known key of a bucket. Kept apart from the general case, that compiles to a few
/// dozen instructions with the state in registers.
#[inline(always)]
fn known_bucket<'a>(
    table: &'a mut Table,
    key: Fingerprint,
    known: &KnownRule,
) -> Option<(&'a mut Slot, u128)> {
    if known.rule.is_bucket()
        && let Ok(at) = table.find(key)
        && let slot = table.slot_mut(at)
        && let Content::Word(word) = slot.content()
        && slot.rule() == known.id
    {
        return Some((slot, word));
    }
    None
}

/// Takes memory from the budget for a history. Permits get it regardless, as merging two would lose one.
fn grower<'a>(
    shared: &'a Shared,
    known: &'a KnownRule,
    granted: &'a mut usize,
) -> impl FnOnce(usize) -> bool + 'a {
    move |bytes| {
        *granted = if shared.budget.take_for_history(bytes, known.rule.holds_permits()) {
            bytes
        } else {
            0
        };
        *granted > 0
    }
}

/// An idle counter is kept until the journal has taken it, since it may have been reset.
#[inline]
fn is_live(slot: &Slot, spilled: &Slab<State>, rules: &RuleLookup<'_>, now: Micros) -> bool {
    slot.is_changed() || !inspect(slot, spilled, rules, |rule, state| rule.is_idle(state, now))
}

#[inline]
fn inspect<T>(
    slot: &Slot,
    spilled: &Slab<State>,
    rules: &RuleLookup<'_>,
    read: impl Fn(&Rule, &State) -> T,
) -> T {
    let rule = rules.get(slot.rule());
    match slot.content() {
        Content::Word(word) => read(rule, &State::Word(word)),
        Content::Spilled(index) => read(rule, &spilled[index]),
    }
}

/// Restates under `new` what was used under `old`.
#[cold]
fn adopted(
    shared: &Shared,
    old: RuleId,
    new: &Rule,
    mut state: State,
    now: Micros,
) -> (State, Adoption) {
    let rules = shared.rules.read();
    let old = rules.get(old);
    if discriminant(&old.terms()) == discriminant(&new.terms()) {
        let adoption = new.adopt(old, &mut state, now);
        return (state, adoption);
    }
    // Two algorithms have only the amount in common, so that is charged as if it were used now.
    let mut fresh = State::default();
    new.charge(&mut fresh, now, old.used(&state, now).min(new.capacity()), |_| false);
    (fresh, Adoption::Converted)
}
