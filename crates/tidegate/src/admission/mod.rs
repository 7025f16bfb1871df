//! Admits one request, all or nothing, as a state machine with no I/O and no clock. It does change this
//! node's wait queues, breakers and metrics.
//!
//! The engine's driver gives it an [`Event`] and the time, performs the [`Command`] that comes back, and
//! reports the result as the next event. A request goes through these stages:
//!
//! 1. `charging`: ask the breakers and the counters. Limits in `quota_mode` that refuse are set aside.
//! 2. `waiting`: wait for a turn at a bucket, or in a queue for a permit, and then charge again.
//! 3. `closing`: withdraw what a refused request took, count strikes, and charge `charge_refused` limits.
//! 4. `conclusion`: draw up the limits' results, and what the ticket holds.

mod charging;
mod closing;
mod conclusion;
mod entry;
mod waiting;

use std::{collections::VecDeque, sync::Arc};

use smallvec::SmallVec;
use tidegate_core::{Adjustment, Micros};

use crate::{
    controller::Feedback,
    decision::Summary,
    queues::{WaitQueues, Waiter},
    request::Reporting,
    store::{self, Access, Answer, Charged, Location},
    tally::Span,
};
use closing::Task;
pub(crate) use conclusion::Conclusion;
pub(crate) use entry::Entry;

/// How a frontend wants a request admitted.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) access: Access,
    /// There is no time to ask the fleet, so `on_store_error` decides.
    pub(crate) is_offline: bool,
    pub(crate) reporting: Reporting,
    /// The caller wants a ticket in any case, to give the real cost with.
    pub(crate) settles: bool,
    /// Whether the request may wait in a queue for a permit.
    pub(crate) may_queue: bool,
    /// The caller may forward the request with no answer, and reports a completion a moment after it happens.
    pub(crate) is_gateway: bool,
    /// Whether to wait out a bucket's delay here, and not leave that to the caller.
    pub(crate) waits_for_turn: bool,
    /// The longest that the request may wait in all.
    pub(crate) timeout: Option<Micros>,
}

/// What the driver has to do next.
pub(crate) enum Command {
    /// Ask the store for [`Admission::asked`]. It charges them all or none, and none unless `may_charge`.
    Charge {
        may_charge: bool,
    },
    /// Adjust the one counter in [`Admission::asked`].
    Adjust(Location, Adjustment),
    /// Clear the one counter in [`Admission::asked`].
    Clear,
    /// Wait until `deadline`, or until [`Admission::waiter`] is woken. At the head of its queue, wait only
    /// until `retry_at`.
    Wait {
        retry_at: Micros,
        deadline: Micros,
    },
    Done,
}

/// The result of the last [`Command`].
#[allow(clippy::large_enum_variant, reason = "a box would cost every decision an allocation")]
pub(crate) enum Event {
    Start,
    Charged(Charged),
    /// `None` if the store could not be reached.
    Adjusted(Option<Answer>),
    Cleared,
    Woken,
    /// It had to make way, in a queue that was full or overloaded.
    PushedOut,
    /// The caller left while the request waited.
    CallerLeft,
}

#[derive(Clone, Copy)]
enum State {
    Charging,
    AwaitingTurn,
    Queued,
    Closing(Task),
}

/// Which counters are being charged. Permits are taken only after any delay, so that none is held idle.
/// A rate with `fair_by` is waited for as a permit is, and goes with them.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Everything,
    Rates,
    Permits,
}

/// Whether a request has to let those who wait for its permit go first.
#[derive(Clone, Copy, PartialEq)]
enum Queues {
    Respect,
    Ignore,
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    Admitted,
    Refused,
    /// The caller left while the request waited.
    Cancelled,
    /// The store was too slow, and the request has been decided without it.
    Superseded,
}

pub(crate) struct Admission<'q> {
    queues: &'q Arc<WaitQueues>,
    options: Options,
    /// One for each planned charge.
    entries: Vec<Entry>,
    /// The positions of the entries that the current command is about.
    asked: SmallVec<[usize; 4]>,
    state: State,
    phase: Phase,
    /// `None` until the request's fate is known.
    end: Option<End>,
    tasks: VecDeque<Task>,
    summary: Summary,
    arrival: u64,
    /// When it first asked for its permits.
    permits_since: Micros,
    waiter: Option<Waiter<&'q WaitQueues>>,
    /// These count it in the metrics as waiting.
    waiting: Vec<Span>,
    /// From the breakers that let the latest try through.
    passes: Vec<Feedback>,
    /// For `adapt`, which counts the requests that wait as well as those that run.
    adapting: Vec<Feedback>,
    /// These tell the fleet that a request whose call went unanswered is still being decided.
    doubts: Vec<Arc<()>>,
}

impl<'q> Admission<'q> {
    pub(crate) fn new(
        entries: Vec<Entry>,
        options: Options,
        queues: &'q Arc<WaitQueues>,
        now: Micros,
    ) -> Self {
        let enforced = || entries.iter().filter(|entry| entry.has_a_say());
        let has_permits = enforced().any(|entry| entry.is_queued_for);
        let waits_first = has_permits && enforced().any(|entry| entry.charge.binding.may_delay);
        let is_reported = options.reporting != Reporting::Never && options.access != Access::Peek;
        Self {
            queues,
            options,
            asked: SmallVec::new(),
            state: State::Charging,
            phase: if waits_first { Phase::Rates } else { Phase::Everything },
            end: None,
            tasks: VecDeque::new(),
            summary: Summary { is_peek: options.access == Access::Peek, ..Summary::at(now) },
            arrival: if has_permits { queues.arrive() } else { 0 },
            permits_since: now,
            waiter: None,
            waiting: Vec::new(),
            passes: Vec::new(),
            doubts: Vec::new(),
            adapting: if is_reported { entry::adapt_feedback(&entries) } else { Vec::new() },
            entries,
        }
    }

    pub(crate) fn step(&mut self, event: Event, now: Micros) -> Command {
        self.waiting.clear();
        match (self.state, event) {
            (State::Closing(task), event) => self.on_task_done(task, event, now),
            (_, Event::Charged(charged)) => self.on_charged(&charged, now),
            (_, Event::CallerLeft) => self.close(End::Cancelled, now),
            (_, Event::PushedOut) => self.on_pushed_out(now),
            // What is left is the start, and the end of a wait.
            (State::AwaitingTurn, _) => self.on_turn(now),
            (State::Charging | State::Queued, _) => self.charge(Queues::Respect, now),
        }
    }

    /// The counters that the current command is about.
    pub(crate) fn asked<'a>(&'a self) -> SmallVec<[store::Charge<'a>; 2]> {
        let entries = self.asked.iter().map(|&at| &self.entries[at]);
        let charge = |entry: &'a Entry| store::Charge {
            is_offline: self.options.is_offline || entry.is_offline,
            ..entry.charge.for_store()
        };
        entries.map(charge).collect()
    }

    /// The request's place in a queue for a permit.
    pub(crate) fn waiter(&self) -> Option<&Waiter<&'q WaitQueues>> {
        self.waiter.as_ref()
    }

    /// The request has been decided without the store. Call this before the store's answer goes to `step`.
    pub(crate) fn supersede(&mut self) {
        self.end.get_or_insert(End::Superseded);
    }

    fn is_peek(&self) -> bool {
        self.summary.is_peek
    }
}
