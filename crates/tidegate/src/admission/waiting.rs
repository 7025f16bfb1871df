//! A request's wait for its turn at a bucket, or in a queue for a permit.

use smallvec::SmallVec;
use tidegate_core::{Micros, Retry, SECOND};

use super::{
    Admission, Command, End, Entry, Phase, Queues, State,
    entry::{Position, by_limit},
};
use crate::{
    policy::limit::Limit,
    queues::{Claim, Room, WaitQueues},
    snapshot::{Allowance, Role, Snapshot},
    tally::Metric,
};

/// `auto` lets a trial call through as time passes, which wakes nobody.
const ASK_AUTO_EVERY: Micros = SECOND / 4;

/// A client's next request can overtake the report that its last one has ended. So behind a gateway, a few requests
/// wait briefly for a permit though their limit has no queue.
const GRACE_REQUESTS: u64 = 4;
const GRACE_WAIT: Micros = 25_000;

/// A permit or a fair rate's token that a request lacks, and may wait for.
#[derive(Clone, Copy)]
struct Lack {
    /// The position of the entry whose queue it is.
    at: usize,
    claim: Claim,
    room: Room,
    deadline: Micros,
    /// When the token is due, or the oldest permit in its way lapses.
    retry_at: Micros,
}

impl Admission<'_> {
    /// The longest of the counters' delays.
    pub(super) fn delay(&self) -> Micros {
        self.entries.iter().map(Entry::delay).max().unwrap_or(0)
    }

    /// Goes on from a try that the counters admitted.
    pub(super) fn await_turn(&mut self, now: Micros) -> Command {
        self.take_shares(now);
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
        let queued_for = self.waiter.as_ref().map(|waiter| waiter.claim.key);
        let current = lacks.iter().find(|lack| Some(lack.claim.key) == queued_for);
        let Some(&Lack { at, claim, room, deadline, retry_at }) = current.or(lacks.first()) else {
            return self.close(End::Refused, now);
        };

        let entry = &self.entries[at];
        if self.is_peek() {
            self.summary.would_queue = self.queues.has_room(&claim, room);
            return self.close(End::Refused, now);
        }
        if current.is_none() {
            self.waiter = WaitQueues::join(&**self.queues, claim, room, now);
        }
        if self.waiter.is_none() {
            return self.close(End::Refused, now);
        }
        self.waiting.push(entry.charge.binding.limit.tally.span(Metric::Queued, Metric::Unqueued));
        self.entries[at].has_queued = true;
        self.state = State::Queued;
        Command::Wait { retry_at, deadline }
    }

    pub(super) fn on_pushed_out(&mut self, now: Micros) -> Command {
        if self.entries.iter().any(Entry::refuses) {
            return self.close(End::Refused, now);
        }
        // Meanwhile the limit that it waited for has been removed, or put in shadow.
        self.waiter = None;
        self.charge(Queues::Respect, now)
    }

    /// `None` if what this entry lacks cannot be waited for, or not any longer.
    fn lack(&self, at: usize, now: Micros) -> Option<Lack> {
        let entry = &self.entries[at];
        if !self.options.may_queue || !entry.is_queued_for {
            return None;
        }
        // A throttle or a tier's own counter is waited for in the queue of the counter that it goes with.
        let is_main = |other: &Entry| {
            other.charge.owner == entry.charge.owner && other.charge.is_to_main_counter()
        };
        let at = self.entries.iter().position(is_main)?;
        let (claim, limit) = (self.entries[at].claim(self.arrival)?, entry.charge.spec());
        let (room, max_wait) = self.queue_of(limit, &claim)?;
        let Retry::After(mut wait) = entry.answer?.outcome.retry()? else { return None };
        if limit.auto_min().is_some() {
            wait = wait.min(ASK_AUTO_EVERY);
        }
        let gives_up =
            self.summary.began.saturating_add(self.options.timeout.unwrap_or(Micros::MAX));
        let (deadline, retry_at) =
            (gives_up.min(self.permits_since + max_wait), now.saturating_add(wait));
        // A permit may come free at any moment, but a token comes no sooner than it is due.
        let may_come = claim.is_for_permits
            || entry.position == Position::BehindWithRoom
            || retry_at <= deadline;
        (now < deadline && may_come).then_some(Lack { at, claim, room, deadline, retry_at })
    }

    /// How much may wait for a limit, and for how long.
    fn queue_of(&self, limit: &Limit, claim: &Claim) -> Option<(Room, Micros)> {
        let Some(queue) = limit.queue else {
            // `auto` keeps more permits than the backend needs, so a late report costs it nothing.
            let has_grace = self.options.is_gateway && limit.auto_min().is_none();
            return has_grace
                .then_some((Room::Cost(claim.cost.saturating_mul(GRACE_REQUESTS)), GRACE_WAIT));
        };
        let room = match queue.size {
            Some(size) => Room::Cost(size),
            None if queue.is_implied => Room::Short,
            None if limit.is_fair() => Room::Usual,
            None => Room::Cost(u64::MAX),
        };
        Some((room, queue.max_wait))
    }

    /// Whether others are ahead of the request in this entry's queue.
    pub(super) fn is_behind(&self, entry: &Entry) -> bool {
        let Some(claim) = entry.claim(self.arrival) else { return false };
        // Two fair queues may rank two requests oppositely, and each would then wait for the other for ever.
        let waits_in_other = self.waiter.as_ref().is_some_and(|waiter| {
            waiter.claim.key != claim.key && waiter.claim.tenant.is_some() && claim.tenant.is_some()
        });
        !waits_in_other && self.queues.has_anyone_before(&claim)
    }

    /// Counts the request in the queues of the counters that have just admitted it.
    fn take_shares(&mut self, now: Micros) {
        if self.is_peek() {
            return;
        }
        for &at in &self.asked {
            let entry = &mut self.entries[at];
            if entry.tenant.is_some() || entry.has_queued {
                entry.share =
                    entry.claim(self.arrival).and_then(|claim| self.queues.serve(claim, now));
            }
        }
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
            if !entry.is_queued_for {
                return true;
            }
            let limit = snapshot.limit(charge.position());
            charge.is_shadow = limit.state.is_shadow(now);
            if charge.binding.role != Role::Own {
                return true;
            }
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
