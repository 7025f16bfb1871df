//! What is left to do to the counters once a request's fate is known.

use smallvec::smallvec;
use tidegate_core::{Adjustment, Micros, Outcome, Retry};

use super::{Admission, Command, End, Entry, Event, State};
use crate::{
    ledger::{debt, warn_of_absurd_cost},
    request::Reporting,
    snapshot::Role,
    store::{Answer, Basis, Location},
};

/// Each names entries by their positions.
#[derive(Clone, Copy)]
pub(super) enum Task {
    /// Gives back what a request took that will not go ahead.
    Withdraw(usize, Location, Adjustment),
    /// Counts a refusal. The ban is asked with it, so that a refusal during a ban is no strike.
    Strike {
        ban: usize,
        strikes: usize,
    },
    Ban {
        ban: usize,
        strikes: usize,
    },
    ClearStrikes(usize),
    /// Charges a limit with `charge_refused` that the request was not charged to.
    ChargeRegardless(usize),
}

impl Admission<'_> {
    pub(super) fn close(&mut self, end: End, now: Micros) -> Command {
        self.end = Some(end);
        if let Some(waiter) = self.waiter.take() {
            waiter.give_up(now);
        }
        let has_permits =
            self.entries.iter().any(|entry| !entry.charge.is_shadow && entry.is_queued_for);
        if has_permits || matches!(self.state, State::AwaitingTurn) {
            self.summary.waited = now.saturating_sub(self.summary.began);
        }
        if end != End::Admitted {
            self.passes.clear();
            self.adapting.clear();
        }

        let positions = 0..self.entries.len();
        for at in positions.clone() {
            if self.must_withdraw(&self.entries[at], end)
                && let Some(hold) = self.entries[at].hold()
            {
                self.entries[at].is_held = false;
                self.tasks.push_back(Task::Withdraw(at, hold.location, hold.withdrawal()));
            }
        }
        if end == End::Refused && !self.summary.would_queue {
            let strikes: Vec<_> = positions.clone().filter_map(|at| self.strike(at)).collect();
            self.tasks.extend(strikes);
        }
        if self.summary.is_too_late {
            self.refuse_late_turns();
        }
        for at in positions {
            let entry = &self.entries[at];
            if entry.is_charged_regardless()
                && !entry.is_held
                && matches!(end, End::Admitted | End::Refused)
            {
                self.tasks.push_back(Task::ChargeRegardless(at));
            }
        }
        self.next_task(now)
    }

    fn must_withdraw(&self, entry: &Entry, end: End) -> bool {
        let is_unused = match end {
            End::Admitted => false,
            End::Refused => !entry.is_charged_regardless(),
            // A gateway that timed out may still forward the request, so its rates stay charged.
            End::Cancelled if self.options.is_gateway => entry.charge.binding.holds_permits(),
            End::Cancelled => self.options.reporting != Reporting::Never,
            // The decision that took its place has made its own charges.
            End::Superseded => true,
        };
        is_unused && entry.charge.cost > 0
    }

    /// The task for this entry, if it counts the strikes of a key that has run out and is not banned yet.
    fn strike(&self, strikes: usize) -> Option<Task> {
        let charge = &self.entries[strikes].charge;
        if charge.binding.role != Role::Strikes {
            return None;
        }
        let is_same_key = |entry: &Entry| entry.charge.owner == charge.owner;
        let ban = self
            .entries
            .iter()
            .position(|entry| is_same_key(entry) && entry.role() == Role::Ban)?;
        let is_free = self.entries[ban].answer?.outcome.fits();
        // A key that has only used up this node's allowance during an outage has done nothing wrong.
        let is_spent = |entry: &Entry| {
            entry.ran_out() && entry.answer.is_some_and(|answer| answer.basis != Basis::Ration)
        };
        let has_run_out = self.entries.iter().any(|entry| is_same_key(entry) && is_spent(entry));
        (is_free && has_run_out).then_some(Task::Strike { ban, strikes })
    }

    /// Each counter whose turn comes later than the caller can wait refuses for the difference.
    fn refuse_late_turns(&mut self) {
        let timeout = self.options.timeout.unwrap_or(Micros::MAX);
        for entry in &mut self.entries {
            let excess = entry.delay().saturating_sub(timeout);
            if let Some(answer) = &mut entry.answer
                && excess > 0
            {
                answer.outcome = answer.outcome.refused_for(excess);
            }
        }
    }

    fn next_task(&mut self, now: Micros) -> Command {
        while let Some(task) = self.tasks.pop_front() {
            self.state = State::Closing(task);
            if let Some(command) = self.start(task, now) {
                return command;
            }
        }
        Command::Done
    }

    fn start(&mut self, task: Task, now: Micros) -> Option<Command> {
        Some(match task {
            Task::Withdraw(at, location, withdrawal) => {
                self.asked = smallvec![at];
                // A peek took nothing, so the counter already stands as it would after the withdrawal.
                Command::Adjust(
                    location,
                    if self.is_peek() { Adjustment::force(0) } else { withdrawal },
                )
            }
            Task::Strike { ban, strikes } => {
                self.asked = smallvec![ban, strikes];
                Command::Charge { may_charge: true }
            }
            // If another request has just banned the key, this does not fit, and so does not extend the ban.
            Task::Ban { ban, .. } => {
                self.entries[ban].charge.cost = 1;
                self.asked = smallvec![ban];
                Command::Charge { may_charge: true }
            }
            Task::ClearStrikes(at) => {
                self.asked = smallvec![at];
                Command::Clear
            }
            Task::ChargeRegardless(at) => {
                let Entry { charge, answer, .. } = &self.entries[at];
                self.asked = smallvec![at];
                if !self.is_peek() {
                    warn_of_absurd_cost(charge, charge.cost, now);
                }
                Command::Adjust(answer.as_ref()?.location, debt(charge, charge.cost))
            }
        })
    }

    pub(super) fn on_task_done(&mut self, task: Task, event: Event, now: Micros) -> Command {
        match (task, event) {
            (Task::Withdraw(at, ..), Event::Adjusted(Some(after))) => {
                self.entries[at].after_withdrawal(after)
            }
            (Task::ChargeRegardless(at), Event::Adjusted(Some(after))) => {
                self.entries[at].after_debt(after)
            }
            (Task::Strike { ban, strikes }, Event::Charged(charged)) => {
                if let [Some(of_ban), Some(of_strikes)] = charged.answers[..] {
                    self.entries[ban].answer = Some(of_ban);
                    if of_ban.outcome.fits() && !of_strikes.outcome.fits() {
                        self.tasks.push_front(Task::Ban { ban, strikes });
                    }
                }
            }
            (Task::Ban { ban, strikes }, Event::Charged(charged)) => {
                if let [Some(answer)] = charged.answers[..] {
                    let outcome = Outcome::closed_for(answer.outcome.reset_after());
                    self.entries[ban].answer = Some(Answer { outcome, ..answer });
                    self.tasks.push_front(Task::ClearStrikes(strikes));
                }
            }
            _ => {}
        }
        self.next_task(now)
    }
}

impl Entry {
    fn is_charged_regardless(&self) -> bool {
        self.charge.spec().charge_refused && self.role() == Role::Own && self.charge.cost > 0
    }

    fn after_withdrawal(&mut self, after: Answer) {
        let Some(answer) = &mut self.answer else { return };
        answer.outcome = match answer.outcome.retry() {
            Some(Retry::After(wait)) => after.outcome.refused_for(wait),
            _ => after.outcome,
        };
    }

    fn after_debt(&mut self, Answer { outcome: after, .. }: Answer) {
        let Some(answer) = &mut self.answer else { return };
        answer.basis = Basis::Counter;
        let needs_several = self.charge.cost > 1 || self.charge.holdback.reserved > 0;
        answer.outcome = match answer.outcome.retry() {
            None => after,
            Some(Retry::Never) => answer.outcome.with_amounts(after.capacity(), after.remaining()),
            // The debt has put off the retry, though never past the time when all is free again.
            Some(Retry::After(_)) if needs_several => after.refused_for(after.reset_after()),
            Some(Retry::After(_)) => after.refused_for(after.more_after()),
        };
    }
}
