//! Does what the script does, with the core's arithmetic.

use std::{collections::HashMap, sync::Arc};

use tidegate_core::{Adjustment, Adoption, Micros, Rule, State, Terms};

use crate::store::fleet::*;

#[derive(Clone, Default)]
pub(crate) struct Counters {
    /// Each with the rule that it was written under.
    values: HashMap<CounterId, (Arc<Rule>, State)>,
    markers: HashMap<CounterId, Marker>,
}

#[derive(Clone, Copy)]
struct Marker {
    written: Micros,
    known: u64,
    loss: Loss,
}

impl Marker {
    fn added(self) -> u64 {
        self.known.saturating_sub(self.loss.survived)
    }
}

impl Counters {
    pub(crate) fn decide(
        &mut self,
        operations: &Operations,
        now: Micros,
        server: ServerId,
    ) -> Readings {
        let read = |counters: &Self, operation: &Operation| {
            let (state, _) = counters.view(&operation.counter, now);
            let is_asked = operation.action.is_charge()
                || matches!(operation.action, Action::Ask | Action::Peek);
            let fits = !is_asked || operation.counter.rule.fits(&state, now, operation.needed());
            let was_absent = !counters.values.contains_key(&operation.counter.id);
            Reading { fits, leased: 0, state, now, was_absent, server, stored: None }
        };
        let mut readings: Readings =
            operations.iter().map(|operation| read(self, operation)).collect();
        let all_fit =
            operations.iter().zip(&readings).all(|(operation, reading)| match operation.action {
                Action::Ask | Action::Peek => false,
                Action::Shadow => true,
                _ => reading.fits,
            });
        for (operation, reading) in operations.iter().zip(&mut readings) {
            reading.leased = self.apply(operation, all_fit && reading.fits, now);
            let (state, adoption) = self.view(&operation.counter, now);
            let stored =
                self.values.get(&operation.counter.id).filter(|_| adoption == Adoption::Deferred);
            reading.stored =
                stored.map(|(rule, state)| Box::new((Rule::clone(rule), state.clone())));
            reading.state = state;
        }
        readings
    }

    fn view(&self, Counter { id, rule, .. }: &Counter, now: Micros) -> (State, Adoption) {
        let Some((written_by, state)) = self.values.get(id) else {
            return (State::default(), Adoption::Converted);
        };
        assert_eq!(
            written_by.is_bucket(),
            rule.is_bucket(),
            "a counter is read under another counter's rule"
        );
        let mut state = state.clone();
        let adoption = rule.adopt(written_by, &mut state, now);
        (state, adoption)
    }

    /// Returns how much was leased.
    fn apply(&mut self, operation: &Operation, may_change: bool, now: Micros) -> u64 {
        let Operation { counter, amount, keep, action } = operation;
        let (id, amount, mut leased) = (counter.id, *amount, 0);
        match *action {
            Action::Peek => {}
            Action::Clear => {
                let loss = Loss { known_at: now, known_on: ServerId(0), survived: 0, receipt: 0 };
                self.markers.insert(id, Marker { written: now, known: 0, loss });
                self.values
                    .entry(id)
                    .and_modify(|value| *value = (counter.rule.clone(), State::default()));
            }
            Action::Refund { receipt } if may_change => self.refund(id, amount, receipt, None, now),
            Action::Withdraw { receipt, turn } if may_change => {
                self.refund(id, amount, receipt, Some(turn), now)
            }
            Action::Refund { .. } | Action::Withdraw { .. } => {}
            Action::Restore(loss) => self.restore(counter, amount, loss, now),
            Action::Debt { stamp } if may_change => self.charge_at(counter, amount, stamp, now),
            Action::Force if may_change => {
                self.charge(counter, Adjustment::Force { amount, ceiling: *keep }, now)
            }
            _ if !may_change => self.charge(counter, Adjustment::force(0), now),
            _ => {
                if let Action::Lease(Block { wanted, least, divisor }) = *action {
                    let left =
                        counter.rule.outcome(&self.view(counter, now).0, now, None).remaining();
                    let spare = left.saturating_sub(amount + keep);
                    leased = (spare / divisor).max(least).min(wanted).min(spare);
                }
                self.charge(counter, Adjustment::Force { amount: 0, ceiling: 0 }, now);
                if amount + leased > 0 {
                    let (rule, state) = self
                        .values
                        .entry(id)
                        .or_insert_with(|| (counter.rule.clone(), State::default()));
                    rule.charge(state, now, amount + leased, |_| true);
                }
            }
        }
        leased
    }

    /// Converts the counter to the operation's rule, if it can be, and then charges it.
    fn charge(&mut self, counter: &Counter, charge: Adjustment, now: Micros) {
        let (mut state, adoption) = self.view(counter, now);
        match self.values.get_mut(&counter.id) {
            Some((rule, state)) if adoption == Adoption::Deferred => {
                rule.adjust(state, now, charge, |_| true)
            }
            stored => {
                counter.rule.adjust(&mut state, now, charge, |_| true);
                if stored.is_some() || !counter.rule.is_idle(&state, now) {
                    self.values.insert(counter.id, (counter.rule.clone(), state));
                }
            }
        }
    }

    /// It is made under the stored rule.
    fn refund(
        &mut self,
        id: CounterId,
        amount: u64,
        receipt: Micros,
        turn: Option<Micros>,
        now: Micros,
    ) {
        if let Some((rule, state)) = self.values.get_mut(&id)
            && turn.is_none_or(|turn| rule.outcome(state, now.max(turn), None).delay() == 0)
        {
            rule.refund(state, now, amount, receipt);
        }
    }

    fn restore(&mut self, counter: &Counter, known: u64, loss: Loss, now: Micros) {
        let (mut new, mut added) = (Marker { written: now, known, loss }, 0);
        if let Some(&old) = self.markers.get(&counter.id).filter(|old| loss.known_at <= old.written)
        {
            added = old.added();
            let was_cleared = old.loss.known_at == loss.known_at && old.known == 0;
            let is_old_later =
                was_cleared || (old.loss.known_at, old.known) > (loss.known_at, known);
            let earlier = if is_old_later { std::mem::replace(&mut new, old) } else { old };
            let has_only_moved = earlier.loss.known_on != new.loss.known_on && earlier.added() == 0;
            if !has_only_moved {
                new.loss.survived = new.loss.survived.min(earlier.loss.survived);
            }
            new.written = old.written;
            new.loss.receipt = if added > 0 { old.loss.receipt } else { loss.receipt };
        }
        self.markers.insert(counter.id, new);
        let Some(more) = new.added().checked_sub(added) else {
            return self.refund(counter.id, added - new.added(), new.loss.receipt, None, now);
        };
        self.charge_at(counter, more, if more > 0 { new.loss.receipt } else { now }, now);
    }

    fn charge_at(&mut self, counter: &Counter, amount: u64, stamp: Micros, now: Micros) {
        let mut time = now;
        if !matches!(counter.rule.terms(), Terms::Bucket { .. } | Terms::Fixed { .. }) {
            let newest = counter.rule.receipt(&self.view(counter, now).0, now);
            time = now.min(stamp).max(newest);
        }
        self.charge(counter, Adjustment::force(amount), time);
    }
}
