//! A request's wait for its turn at a bucket, or in a queue for a permit.

use smallvec::SmallVec;
use tidegate_core::{Micros, Retry};

use super::{Admission, Command, End, Entry, Phase, Queues, State, entry::by_limit};
use crate::{
    queues::WaitQueues,
    snapshot::{Allowance, Snapshot},
    tally::Metric,
};

/// A permit that a request lacks, and may wait for.
#[derive(Clone, Copy)]
struct Lack {
    /// The position of its entry.
    at: usize,
    queue_size: u64,
    deadline: Micros,
    /// When the oldest permit in its way lapses.
    lapses: Micros,
}

impl Admission<'_> {
    /// The longest of the counters' delays.
    pub(super) fn delay(&self) -> Micros {
        self.entries.iter().map(Entry::delay).max().unwrap_or(0)
    }

    /// Goes on from a try that the counters admitted.
    pub(super) fn await_turn(&mut self, now: Micros) -> Command {
        self.waiter = None;
        if self.phase == Phase::Permits {
            return self.close(End::Admitted, now);
        }
        let delay = self.delay();
        if self.options.timeout.is_some_and(|timeout| delay > timeout) {
            self.summary.is_too_late = true;
            return self.close(End::Refused, now);
        }
        if self.phase == Phase::Everything && !self.options.waits_for_turn {
            return self.close(End::Admitted, now);
        }
        if delay == 0 || self.is_peek() {
            return self.on_turn(now);
        }
        if self.phase == Phase::Rates {
            // The breakers are asked again with the permits, and a probe must not be held meanwhile.
            self.passes.clear();
        }
        for (limit, entries) in by_limit(&self.entries) {
            if entries.iter().any(|entry| entry.delay() > 0) {
                self.waiting.push(limit.tally.span(Metric::Queued, Metric::Unqueued));
            }
        }
        self.state = State::AwaitingTurn;
        let turn = now.saturating_add(delay);
        Command::Wait { retry_at: turn, deadline: turn }
    }

    pub(super) fn on_turn(&mut self, now: Micros) -> Command {
        self.summary.has_had_turn = !self.is_peek();
        if self.phase == Phase::Everything {
            return self.close(End::Admitted, now);
        }
        self.phase = Phase::Permits;
        self.permits_since = now;
        self.charge(Queues::Respect, now)
    }

    /// Goes on from a try that was refused. The request waits if permits are all that it lacks.
    pub(super) fn queue_or_refuse(&mut self, now: Micros) -> Command {
        // A half-open breaker's probe must not be held by a request that is not running.
        self.passes.clear();
        let refusing = (0..self.entries.len()).filter(|&at| self.entries[at].refuses());
        let lacks: Option<SmallVec<[Lack; 2]>> = refusing.map(|at| self.lack(at, now)).collect();
        let lacks = lacks.unwrap_or_default();
        // It keeps its place for as long as that queue is for one of the permits that it lacks.
        let queued_for = self.waiter.as_ref().map(|waiter| waiter.key);
        let current = lacks
            .iter()
            .find(|lack| Some(self.entries[lack.at].charge.key.fingerprint) == queued_for);
        let Some(&Lack { at, queue_size, deadline, lapses }) = current.or(lacks.first()) else {
            return self.close(End::Refused, now);
        };

        let entry = &self.entries[at];
        let (key, priority, cost) =
            (entry.charge.key.fingerprint, self.priority(entry), entry.charge.cost.max(1));
        if self.is_peek() {
            self.summary.would_queue = self.queues.has_room(key, priority, cost, queue_size);
            return self.close(End::Refused, now);
        }
        if current.is_none() {
            self.waiter = WaitQueues::join(self.queues, key, priority, cost, queue_size);
        }
        if self.waiter.is_none() {
            return self.close(End::Refused, now);
        }
        self.waiting.push(entry.charge.binding.limit.tally.span(Metric::Queued, Metric::Unqueued));
        self.entries[at].has_queued = true;
        self.state = State::Queued;
        Command::Wait { retry_at: lapses, deadline }
    }

    /// `None` if what this entry lacks cannot be waited for, or not any longer.
    fn lack(&self, at: usize, now: Micros) -> Option<Lack> {
        let entry = &self.entries[at];
        if !self.options.may_queue || !entry.charge.binding.holds_permits() {
            return None;
        }
        let concurrency = entry.charge.spec().concurrency()?;
        let Retry::After(lapse) = entry.answer?.outcome.retry()? else { return None };
        let gives_up =
            self.summary.began.saturating_add(self.options.timeout.unwrap_or(Micros::MAX));
        let deadline = gives_up.min(self.permits_since + concurrency.max_wait?);
        let queue_size = concurrency.queue.unwrap_or(u64::MAX);
        (now < deadline).then_some(Lack { at, queue_size, deadline, lapses: now + lapse })
    }

    pub(crate) fn has_yet_to_take_permits(&self) -> bool {
        self.phase == Phase::Rates || matches!(self.state, State::Queued)
    }

    /// Takes the numbers that are in force after a wait. Limits that are gone no longer apply.
    pub(crate) fn follow(&mut self, snapshot: &Snapshot, now: Micros) {
        self.entries.retain_mut(|entry| {
            let Some(binding) = snapshot.rebind(&entry.charge.binding) else { return false };
            entry.charge = entry.charge.under(binding.into_owned());
            let charge = &mut entry.charge;
            if !charge.binding.holds_permits() {
                return true;
            }
            let limit = snapshot.limit(charge.position());
            charge.is_shadow = limit.state.is_shadow(now);
            charge.holdback.reduction = 0;
            let controls = limit.state.controls.of_digest(&charge.key.digest, now);
            match controls.and_then(|controls| limit.allowance_from_operator(&controls)) {
                Some(Allowance::Limited(binding)) => *charge = charge.under(binding.into_owned()),
                Some(Allowance::Unlimited) => return false,
                None => {}
            }
            true
        });
    }
}
