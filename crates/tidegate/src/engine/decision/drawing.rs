//! Draws a decision from the counters' outcomes.

use std::sync::Arc;

use arc_swap::Guard;
use tidegate_core::{Micros, Outcome};

use super::{Applied, Decision};
use crate::engine::{
    Loaded,
    operate::tally::Event,
    plan::{Denial, Planned, Role},
    recycled::Recycled,
    stores::Charged,
};

impl Decision {
    #[inline]
    pub(in crate::engine) fn new(
        loaded: Guard<Arc<Loaded>>,
        now: Micros,
        denial: Option<Denial>,
    ) -> Self {
        Self {
            loaded,
            now,
            denial,
            applied: Recycled::default(),
            shadowed: None,
            began: now,
            deciding: 0,
            store_failed: false,
            waited: 0,
            queued_at: None,
            has_delay: true,
            is_too_late: false,
            ticket: None,
        }
    }

    /// Charges a request that has only rates to it, all of them in this process.
    #[inline]
    pub(in crate::engine) fn in_memory(
        loaded: Guard<Arc<Loaded>>,
        charges: &[Planned],
        now: Micros,
    ) -> Self {
        let mut decision = Self::new(loaded, now, None);
        let Self { loaded, applied, shadowed, .. } = &mut decision;
        loaded.memory.decide_all(
            charges.iter().map(|planned| loaded.charge(planned)),
            now,
            true,
            |nth, outcome| {
                record(loaded, (applied, shadowed), &charges[nth], outcome, false);
            },
        );
        decision.conclude();
        decision.count();
        decision
    }

    /// The same, for what the stores have already said.
    pub(in crate::engine) fn of_charges(
        loaded: Guard<Arc<Loaded>>,
        charges: &[Planned],
        charged: &Charged,
        began: Micros,
    ) -> Self {
        let mut decision = Self::new(loaded, charged.time, charged.denial);
        (decision.store_failed, decision.began) = (charged.store_failed, began);
        for (planned, answer) in
            charges.iter().zip(&charged.answers).filter(|_| charged.denial.is_none())
        {
            answer.iter().for_each(|answer| decision.record(planned, answer.outcome, false));
        }
        decision.conclude();
        decision.count();
        decision
    }

    /// Takes in a counter's outcome. Those of one limit and descriptor must come together.
    #[inline]
    pub(in crate::engine) fn record(
        &mut self,
        planned: &Planned,
        outcome: Outcome,
        is_set_aside: bool,
    ) {
        record(
            &self.loaded,
            (&mut self.applied, &mut self.shadowed),
            planned,
            outcome,
            is_set_aside,
        );
    }

    /// Adds it to its limits' figures. A refusal counts only for those that refused.
    #[inline]
    pub(in crate::engine) fn count(&self) {
        let is_allowed = self.is_allowed();
        if let Some(limit) = self.denying_limit() {
            self.loaded.tally(limit as u32).note(Event::Refused);
        }
        for Applied { limit, outcome, .. } in
            self.applied.iter().filter(|applied| !applied.is_set_aside)
        {
            let tally = self.loaded.tally(*limit);
            match (outcome.fits(), is_allowed) {
                (false, _) => tally.note(Event::Refused),
                (true, false) => {}
                (true, true) if outcome.delay() == 0 && self.queued_at != Some(*limit) => {
                    tally.note(Event::Allowed)
                }
                (true, true) => {
                    tally.note(Event::Delayed);
                    tally.waited(if outcome.delay() > 0 { outcome.delay() } else { self.waited });
                    tally.turns_to_come(
                        self.has_delay.then(|| self.began + outcome.delay()),
                        self.began,
                    );
                }
            }
        }
        for Applied { limit, outcome, .. } in self.shadowed.iter().flatten() {
            if !outcome.fits() || is_allowed {
                self.loaded.tally(*limit).note(if outcome.fits() {
                    Event::Allowed
                } else {
                    Event::ShadowRefused
                });
            }
        }
    }

    /// Picks the deciding limit, once every outcome is in.
    #[inline]
    pub(in crate::engine) fn conclude(&mut self) {
        if self.applied.len() < 2 {
            return;
        }
        // A limit that was charged to several counters speaks once, at its worst.
        self.applied.dedup_by(|next, kept| {
            if (next.limit, next.descriptor) != (kept.limit, kept.descriptor) {
                return false;
            }
            let rank = |one: &Applied| (one.severity(), one.outcome.delay());
            let capacity = next.outcome.capacity().min(kept.outcome.capacity());
            if rank(next) > rank(kept) {
                (kept.tier, kept.outcome) = (next.tier, next.outcome);
            }
            kept.counter = next.counter;
            if kept.moved.is_some() {
                kept.outcome =
                    kept.outcome.with_amounts(capacity, kept.outcome.remaining().min(capacity));
            }
            true
        });
        let positions = (0..self.applied.len()).rev();
        self.deciding = positions.max_by_key(|&at| self.applied[at].severity()).unwrap_or(0) as u32;
    }
}

#[inline(always)]
fn record(
    loaded: &Loaded,
    (enforced, shadowed): (&mut Recycled<Applied>, &mut Option<Recycled<Applied>>),
    planned: &Planned,
    mut outcome: Outcome,
    is_set_aside: bool,
) {
    let Planned { limit, tier, role, cut, is_ordinary, descriptor, cost, key, .. } = *planned;
    let own = loaded.limit(planned);
    let moved = if let Role::Gate(moved) = role { Some(moved) } else { None };
    let counter = key.short();
    let applied =
        |outcome| Applied { limit, tier, descriptor, is_set_aside, counter, cost, outcome, moved };
    if own.shadow {
        let shadowed = shadowed.get_or_insert_default();
        match shadowed
            .last_mut()
            .filter(|last| (last.limit, last.descriptor) == (limit, descriptor))
        {
            Some(last) => {
                last.outcome = if last.outcome.fits() { outcome } else { last.outcome };
                last.counter = if role == Role::Own { counter } else { last.counter };
            }
            None => shadowed.push(applied(outcome)),
        }
        return;
    }
    // The key's own counter comes after any that belongs to its tier, and names it for all of them.
    let named = enforced.last().filter(|last| role == Role::Ban && last.limit == limit);
    let (counter, cost) = named.map_or((counter, cost), |own| (own.counter, own.cost));
    if role == Role::Ban {
        outcome = outcome.with_amounts(own.tiers[tier as usize].rule.capacity(), 0);
    } else if is_ordinary || cut > 0 {
        // What is kept from this request is not among what remains for it.
        let rule = &own.tiers[tier as usize].rule;
        let most = outcome.capacity() + rule.most_at_once() - rule.capacity();
        outcome = outcome.with_amounts(
            outcome.capacity().saturating_sub(planned.cut_from(own, most)),
            outcome.remaining().saturating_sub(planned.keep(own, || most)),
        );
    }
    enforced.push(Applied { counter, cost, ..applied(outcome) });
}
