//! Requests on this node that wait for a permit or a token: one line for each counter, first come first served,
//! with those that a `reserve` is kept for ahead of the rest.
//!
//! Only the head of a line tries for one. It is called when one comes free, and when it leaves
//! it calls the next.

#![cfg_attr(not(feature = "policy"), allow(dead_code, reason = "`Limiter` needs only a part"))]

use std::{
    collections::{BTreeMap, HashMap},
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    task::Waker,
};

use parking_lot::Mutex;

use crate::store::memory::Fingerprint;

/// In all lines together. More are refused.
const MOST_WAITING: usize = 100_000;

/// A request's place in any line. Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub(crate) is_ordinary: bool,
    pub(crate) arrival: u64,
}

#[derive(Default)]
pub(crate) struct Lines {
    lines: Mutex<HashMap<Fingerprint, Line>>,
    /// Lets the usual request, which finds nobody waiting, pass the lock by.
    waiting: AtomicUsize,
    arrivals: AtomicU64,
}

#[derive(Default)]
struct Line {
    waiters: BTreeMap<Rank, Waiter>,
    cost: u64,
}

struct Waiter {
    cost: u64,
    is_called: bool,
    waker: Option<Waker>,
}

impl Waiter {
    fn call(&mut self) {
        self.is_called = true;
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl Line {
    fn call_head(&mut self) {
        self.waiters.values_mut().take(1).for_each(Waiter::call);
    }
}

/// Dropping it leaves the line.
pub(crate) struct Place<'a> {
    lines: &'a Lines,
    pub(crate) key: Fingerprint,
    rank: Rank,
}

pub(crate) enum Turn {
    NotYet {
        is_head: bool,
    },
    Called,
    /// The line was full, and a request that it is reserved for came.
    PushedOut,
}

impl Lines {
    pub(crate) fn arrive(&self) -> u64 {
        self.arrivals.fetch_add(1, SeqCst)
    }

    pub(crate) fn has_anyone_before(&self, key: Fingerprint, rank: Rank) -> bool {
        self.waiting.load(SeqCst) > 0
            && self
                .lines
                .lock()
                .get(&key)
                .is_some_and(|line| line.waiters.range(..rank).next().is_some())
    }

    /// `None` if the line would hold more than `most` cost.
    pub(crate) fn join(
        &self,
        key: Fingerprint,
        rank: Rank,
        cost: u64,
        most: u64,
    ) -> Option<Place<'_>> {
        if cost > most || self.waiting.load(SeqCst) >= MOST_WAITING {
            return None;
        }
        let mut lines = self.lines.lock();
        let line = lines.entry(key).or_default();
        let yielding = line
            .waiters
            .iter()
            .rev()
            .take_while(|(other, _)| other.is_ordinary && !rank.is_ordinary);
        let mut excess = line.cost.saturating_add(cost).saturating_sub(most);
        let mut pushed = 0;
        for (_, waiter) in yielding {
            if excess == 0 {
                break;
            }
            (excess, pushed) = (excess.saturating_sub(waiter.cost), pushed + 1);
        }
        if excess > 0 {
            return None;
        }
        for (_, mut pushed_out) in std::iter::from_fn(|| line.waiters.pop_last()).take(pushed) {
            line.cost -= pushed_out.cost;
            self.waiting.fetch_sub(1, SeqCst);
            pushed_out.call();
        }
        // A permit may have come free between its last try and now.
        let is_called = line.waiters.range(..rank).next().is_none();
        line.waiters.insert(rank, Waiter { cost, is_called, waker: None });
        line.cost += cost;
        self.waiting.fetch_add(1, SeqCst);
        Some(Place { lines: self, key, rank })
    }

    pub(crate) fn call_head(&self, key: Fingerprint) {
        if self.waiting.load(SeqCst) > 0 {
            self.lines.lock().get_mut(&key).into_iter().for_each(Line::call_head);
        }
    }

    pub(crate) fn call_every_head(&self) {
        self.lines.lock().values_mut().for_each(Line::call_head);
    }
}

impl Place<'_> {
    /// If it is not its turn, `waker` is woken when it may be.
    pub(crate) fn turn(&self, waker: &Waker) -> Turn {
        let mut lines = self.lines.lines.lock();
        let Some(line) = lines.get_mut(&self.key) else { return Turn::PushedOut };
        let is_head = line.waiters.keys().next() == Some(&self.rank);
        let Some(waiter) = line.waiters.get_mut(&self.rank) else { return Turn::PushedOut };
        if std::mem::take(&mut waiter.is_called) {
            return Turn::Called;
        }
        waiter.waker = Some(waker.clone());
        Turn::NotYet { is_head }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = self.lines.lines.lock();
        let Some(line) = lines.get_mut(&self.key) else { return };
        let was_head = line.waiters.keys().next() == Some(&self.rank);
        if let Some(waiter) = line.waiters.remove(&self.rank) {
            line.cost -= waiter.cost;
            self.lines.waiting.fetch_sub(1, SeqCst);
        }
        if line.waiters.is_empty() {
            lines.remove(&self.key);
        } else if was_head {
            line.call_head();
        }
    }
}
