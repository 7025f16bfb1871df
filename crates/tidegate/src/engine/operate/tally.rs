//! What one limit has done on this node.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tidegate_core::Micros;

use crate::meter::{Counts, Timings};

/// Past this many, requests that wait for a bucket are not counted as waiting.
const MOST_TURNS: usize = 100_000;

#[derive(Clone, Copy)]
pub(in crate::engine) enum Event {
    Allowed,
    Delayed,
    Refused,
    ShadowRefused,
    MissingKey,
    /// It matched at a door that cannot say how requests end.
    Unheard,
    Started,
    Ended,
    Queued,
    Unqueued,
}

/// It belongs to the limit's name, and outlives a reload.
#[derive(Default)]
pub(in crate::engine) struct Tally {
    pub(super) events: Counts<10>,
    pub(super) waits: OnceLock<Timings>,
    /// Of the requests that wait for a bucket.
    turns: Mutex<BinaryHeap<Reverse<Micros>>>,
}

impl Tally {
    #[inline]
    pub(in crate::engine) fn note(&self, event: Event) {
        self.events.add(event as usize, 1);
    }

    pub(in crate::engine) fn waited(&self, wait: Micros) {
        self.waits.get_or_init(Timings::default).record(Duration::from_micros(wait));
    }

    /// Notes a turn that is yet to come, and says how many there are.
    pub(in crate::engine) fn turns_to_come(&self, new: Option<Micros>, now: Micros) -> usize {
        let mut turns = self.turns.lock();
        while turns.peek().is_some_and(|Reverse(turn)| *turn <= now) {
            turns.pop();
        }
        if turns.len() < MOST_TURNS {
            turns.extend(new.map(Reverse));
        }
        turns.len()
    }

    /// Notes one event now, and the other when the result is dropped.
    pub(in crate::engine) fn span(self: &Arc<Self>, first: Event, last: Event) -> Span {
        self.note(first);
        Span(self.clone(), last)
    }
}

pub(in crate::engine) struct Span(Arc<Tally>, Event);

impl Drop for Span {
    fn drop(&mut self) {
        self.0.note(self.1);
    }
}
