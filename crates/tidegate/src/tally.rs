//! What one limit has done on this node.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tidegate_core::Micros;

use crate::meter::{Counts, Timings};

/// Past this many, requests that wait for a bucket are not counted as waiting.
const MAX_TURNS: usize = 100_000;

#[derive(Clone, Copy)]
pub(crate) enum Metric {
    Allowed,
    Delayed,
    Refused,
    ShadowRefused,
    MissingKey,
    /// It matched at a frontend that cannot say how requests complete.
    Unreported,
    Started,
    Ended,
    Queued,
    Unqueued,
}

/// It belongs to the limit's name, and outlives a reload.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) events: Counts<10>,
    pub(crate) waits: OnceLock<Timings>,
    /// Of the requests that wait for a bucket.
    turns: Mutex<BinaryHeap<Reverse<Micros>>>,
    next_warning: AtomicU64,
}

impl Tally {
    #[inline]
    pub(crate) fn note(&self, event: Metric) {
        self.events.add(event as usize, 1);
    }

    pub(crate) fn waited(&self, wait: Micros) {
        self.waits.get_or_init(Timings::default).record(Duration::from_micros(wait));
    }

    /// Notes a turn that is yet to come, and says how many there are.
    pub(crate) fn turns_to_come(&self, new: Option<Micros>, now: Micros) -> usize {
        let mut turns = self.turns.lock();
        while turns.peek().is_some_and(|Reverse(turn)| *turn <= now) {
            turns.pop();
        }
        if turns.len() < MAX_TURNS {
            turns.extend(new.map(Reverse));
        }
        turns.len()
    }

    /// True at most once a minute, so that a flood cannot fill the log with warnings about this limit.
    pub(crate) fn may_warn(&self, now: Micros) -> bool {
        let is_due = |due| (now >= due).then_some(now + 60 * tidegate_core::SECOND);
        self.next_warning.fetch_update(Relaxed, Relaxed, is_due).is_ok()
    }

    /// Notes one event now, and the other when the result is dropped.
    pub(crate) fn span(self: &Arc<Self>, first: Metric, last: Metric) -> Span {
        self.note(first);
        Span(self.clone(), last)
    }
}

pub(crate) struct Span(Arc<Tally>, Metric);

impl Drop for Span {
    fn drop(&mut self) {
        self.0.note(self.1);
    }
}
