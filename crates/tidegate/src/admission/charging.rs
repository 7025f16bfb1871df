//! One try at the breakers and the counters.

use smallvec::SmallVec;
use tidegate_core::{Micros, Outcome, SECOND, control::AutoLimit};

use super::{
    Admission, Command, End, Phase, Queues, State,
    entry::Position,
    entry::{Alternative, Entry},
};
use crate::{
    controller::Feedback,
    plan::Denial,
    policy::limit::Kind,
    snapshot::Role,
    store::{Answer, Charged, Holdback, Location},
};

impl Admission<'_> {
    /// Asks the breakers, and has the counters asked. They are charged only if no breaker is open and
    /// nobody is waiting ahead for a permit.
    pub(super) fn charge(&mut self, queues: Queues, now: Micros) -> Command {
        self.state = State::Charging;
        self.passes.clear();
        self.asked.clear();
        let mut may_charge = true;
        for at in 0..self.entries.len() {
            if self.entries[at].role() == Role::Breaker {
                self.ask_breaker(at, now);
                may_charge &= !self.entries[at].refuses();
            } else if self.is_in_phase(&self.entries[at]) {
                if self.entries[at].is_queued_for {
                    self.prepare_permit(at, queues, now);
                    may_charge &= self.entries[at].position == Position::First;
                }
                self.asked.push(at);
            }
        }
        Command::Charge { may_charge }
    }

    fn is_in_phase(&self, entry: &Entry) -> bool {
        if entry.is_set_aside || entry.role() == Role::Strikes {
            return false;
        }
        match self.phase {
            Phase::Everything => true,
            Phase::Rates => !entry.is_queued_for,
            Phase::Permits => entry.is_queued_for,
        }
    }

    fn ask_breaker(&mut self, at: usize, now: Micros) {
        let charge = &self.entries[at].charge;
        let Kind::Breaker(settings) = &charge.spec().kind else { return };
        let (controllers, key) = (&charge.binding.limit.controllers, charge.key.fingerprint);
        let open_for = if self.is_peek() {
            controllers.peek_breaker(key, settings, now)
        } else {
            Feedback::breaker(controllers, key, settings, now)
                .map(|pass| self.passes.push(pass))
                .err()
        };
        let refusal = |wait| Answer::new(Outcome::closed_for(wait), Location::Memory, now);
        self.entries[at].answer = open_for.map(refusal);
    }

    fn prepare_permit(&mut self, at: usize, queues: Queues, now: Micros) {
        let is_peek = self.is_peek();
        let is_behind = queues == Queues::Respect && self.is_behind(&self.entries[at]);
        self.entries[at].position = if is_behind { Position::Behind } else { Position::First };
        let Entry { charge, reserved, .. } = &mut self.entries[at];
        let key = charge.key.fingerprint;
        if let Some(min) = charge.spec().auto_min() {
            let (controllers, max) =
                (&charge.binding.limit.controllers, charge.binding.tier.rule.capacity());
            let limit = |auto: &mut AutoLimit| auto.limit(min, max, (*reserved).into(), now);
            let found = if is_peek {
                limit(&mut controllers.copy_auto(key))
            } else {
                controllers.with_auto(key, now, limit)
            };
            // The controller has taken the reserve off, since it alone knows how much of the limit is streams.
            charge.holdback = Holdback { reserved: 0, reduction: max - found };
        }
    }

    pub(super) fn on_charged(&mut self, charged: &Charged, now: Micros) -> Command {
        self.take_in(charged, now);
        if let Some(end) = self.end {
            return self.close(end, now);
        }
        if charged.is_admitted {
            return self.await_turn(now);
        }
        if self.summary.denial.is_some() {
            return self.close(End::Refused, now);
        }
        // Nothing refused, so the store is down and the limit with the queue fails open. Try again without its queue.
        if !self.entries.iter().any(Entry::refuses) {
            return self.charge(Queues::Ignore, now);
        }
        if self.set_aside_alternatives() {
            return self.charge(Queues::Respect, now);
        }
        self.queue_or_refuse(now)
    }

    fn take_in(&mut self, charged: &Charged, now: Micros) {
        let is_peek = self.is_peek();
        self.doubts.extend_from_slice(&charged.doubts);
        for (nth, (&at, &answer)) in self.asked.iter().zip(&charged.answers).enumerate() {
            let entry = &mut self.entries[at];
            // A counter that was not asked this time stands as the last try found it.
            let is_hidden = answer.is_some_and(|answer| !answer.is_for_client());
            if !is_hidden || charged.is_admitted || entry.ran_out() || entry.answer.is_none() {
                entry.answer = answer;
            }
            // A request that waits for a permit has to keep asking for it.
            entry.is_offline |=
                charged.in_doubt.contains(&nth) && !entry.charge.binding.holds_permits();
            let Some(answer) = &mut entry.answer else { continue };
            let limit = &entry.charge.binding.limit;
            if entry.position == Position::Behind && answer.outcome.fits() {
                entry.position = Position::BehindWithRoom;
                answer.outcome = answer.outcome.with_wait(limit.spec.hold().max(SECOND), true);
            }
            if !answer.outcome.fits() {
                if limit.spec.auto_min().is_some() && !is_peek {
                    limit
                        .controllers
                        .with_auto(entry.charge.key.fingerprint, now, |auto| auto.turn_away(now));
                }
            } else if charged.is_admitted {
                entry.is_held = true;
            }
        }
        let unavailable =
            charged.unavailable.map(|nth| self.entries[self.asked[nth]].charge.position());
        self.summary.denial = unavailable.map(|limit| Denial::StoreDown { limit });
        self.summary.decided = charged.time;
        self.summary.store_failed |= charged.store_failed;
    }

    /// Limits in `quota_mode` are alternatives: a request needs room in only one of them. This sets aside those
    /// that refused, and says whether the rest should be tried again.
    fn set_aside_alternatives(&mut self) -> bool {
        let refusing = self.entries.iter().filter(|entry| entry.refuses());
        let spent: SmallVec<[Alternative; 4]> = refusing.filter_map(Entry::alternative).collect();
        if spent.is_empty() {
            return false;
        }
        for entry in &mut self.entries {
            entry.is_set_aside |= entry.alternative().is_some_and(|one| spent.contains(&one));
        }
        if self.entries.iter().any(|entry| !entry.is_set_aside && entry.alternative().is_some()) {
            return true;
        }

        // None has room. The client may come back as soon as any has, so the soonest gives the refusal.
        let wait = |one: &Alternative| {
            let counters = self.entries.iter().filter(|entry| entry.alternative() == Some(*one));
            counters.filter_map(|entry| entry.answer?.outcome.retry()).max()
        };
        let soonest = self.entries.iter().filter_map(Entry::alternative).min_by_key(wait);
        for entry in &mut self.entries {
            entry.is_set_aside &= entry.alternative() != soonest;
        }
        false
    }
}
