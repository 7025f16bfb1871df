//! Requests on this node that wait for a permit or a token: one queue for each counter, first come first served,
//! with those that a `reserve` is kept for ahead of the rest.
//!
//! Only the head of a queue tries for one. It is woken when one comes free, and when it leaves
//! it wakes the next.

#![cfg_attr(not(feature = "policy"), allow(dead_code, reason = "`Limiter` needs only a part"))]

use std::{
    collections::{BTreeMap, HashMap},
    ops::Deref,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    task::Waker,
};

use parking_lot::Mutex;

use crate::store::memory::Fingerprint;

/// In all queues together. More are refused.
const MAX_WAITING: usize = 100_000;

/// A request's place in any queue. Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Priority {
    pub(crate) is_low: bool,
    pub(crate) arrival: u64,
}

#[derive(Default)]
pub(crate) struct WaitQueues {
    queues: Mutex<HashMap<Fingerprint, Queue>>,
    /// Lets the usual request, which finds nobody waiting, pass the lock by.
    waiting: AtomicUsize,
    arrivals: AtomicU64,
}

#[derive(Default)]
struct Queue {
    waiters: BTreeMap<Priority, Entry>,
    cost: u64,
}

struct Entry {
    cost: u64,
    is_woken: bool,
    waker: Option<Waker>,
}

impl Entry {
    fn wake(&mut self) {
        self.is_woken = true;
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl Queue {
    fn wake_head(&mut self) {
        if let Some(head) = self.waiters.values_mut().next() {
            head.wake();
        }
    }

    /// How many requests of low priority have to leave for this one to fit. `None` if that is not enough.
    fn must_push_out(&self, priority: Priority, cost: u64, most: u64) -> Option<usize> {
        let mut excess = self.cost.saturating_add(cost).saturating_sub(most);
        let mut from_the_back = self.waiters.iter().rev();
        let mut pushed = 0;
        while excess > 0 {
            let (other, entry) = from_the_back.next()?;
            if priority.is_low || !other.is_low {
                return None;
            }
            excess = excess.saturating_sub(entry.cost);
            pushed += 1;
        }
        Some(pushed)
    }
}

/// Dropping it leaves the queue.
pub(crate) struct Waiter<Q: Deref<Target = WaitQueues>> {
    queues: Q,
    pub(crate) key: Fingerprint,
    priority: Priority,
}

pub(crate) enum Turn {
    NotYet {
        is_head: bool,
    },
    Woken,
    /// The queue was full, and a request that it is reserved for came.
    PushedOut,
}

impl WaitQueues {
    pub(crate) fn arrive(&self) -> u64 {
        self.arrivals.fetch_add(1, SeqCst)
    }

    pub(crate) fn has_anyone_before(&self, key: Fingerprint, priority: Priority) -> bool {
        self.waiting.load(SeqCst) > 0
            && self
                .queues
                .lock()
                .get(&key)
                .is_some_and(|queue| queue.waiters.range(..priority).next().is_some())
    }

    /// Whether [`join`](Self::join) would find room.
    pub(crate) fn has_room(
        &self,
        key: Fingerprint,
        priority: Priority,
        cost: u64,
        most: u64,
    ) -> bool {
        let queues = self.queues.lock();
        let fits = |queue: &Queue| queue.must_push_out(priority, cost, most).is_some();
        cost <= most && self.waiting.load(SeqCst) < MAX_WAITING && queues.get(&key).is_none_or(fits)
    }

    /// `None` if the queue would hold more than `most` cost.
    pub(crate) fn join<Q: Deref<Target = Self>>(
        all: Q,
        key: Fingerprint,
        priority: Priority,
        cost: u64,
        most: u64,
    ) -> Option<Waiter<Q>> {
        all.insert(key, priority, cost, most)?;
        Some(Waiter { queues: all, key, priority })
    }

    fn insert(&self, key: Fingerprint, priority: Priority, cost: u64, most: u64) -> Option<()> {
        if cost > most || self.waiting.load(SeqCst) >= MAX_WAITING {
            return None;
        }
        let mut queues = self.queues.lock();
        let queue = queues.entry(key).or_default();
        let pushed = queue.must_push_out(priority, cost, most)?;
        for (_, mut pushed_out) in std::iter::from_fn(|| queue.waiters.pop_last()).take(pushed) {
            queue.cost -= pushed_out.cost;
            self.waiting.fetch_sub(1, SeqCst);
            pushed_out.wake();
        }
        // A permit may have come free between its last try and now.
        let is_woken = queue.waiters.range(..priority).next().is_none();
        queue.waiters.insert(priority, Entry { cost, is_woken, waker: None });
        queue.cost += cost;
        self.waiting.fetch_add(1, SeqCst);
        Some(())
    }

    pub(crate) fn wake_head(&self, key: Fingerprint) {
        if self.waiting.load(SeqCst) > 0
            && let Some(queue) = self.queues.lock().get_mut(&key)
        {
            queue.wake_head();
        }
    }

    pub(crate) fn wake_all_heads(&self) {
        self.queues.lock().values_mut().for_each(Queue::wake_head);
    }
}

impl<Q: Deref<Target = WaitQueues>> Waiter<Q> {
    /// If it is not its turn, `waker` is woken when it may be.
    pub(crate) fn turn(&self, waker: &Waker) -> Turn {
        let mut queues = self.queues.queues.lock();
        let Some(queue) = queues.get_mut(&self.key) else { return Turn::PushedOut };
        let is_head = queue.waiters.keys().next() == Some(&self.priority);
        let Some(waiter) = queue.waiters.get_mut(&self.priority) else { return Turn::PushedOut };
        if std::mem::take(&mut waiter.is_woken) {
            return Turn::Woken;
        }
        waiter.waker = Some(waker.clone());
        Turn::NotYet { is_head }
    }
}

impl<Q: Deref<Target = WaitQueues>> Drop for Waiter<Q> {
    fn drop(&mut self) {
        let mut queues = self.queues.queues.lock();
        let Some(queue) = queues.get_mut(&self.key) else { return };
        let was_head = queue.waiters.keys().next() == Some(&self.priority);
        if let Some(waiter) = queue.waiters.remove(&self.priority) {
            queue.cost -= waiter.cost;
            self.queues.waiting.fetch_sub(1, SeqCst);
        }
        if queue.waiters.is_empty() {
            queues.remove(&self.key);
        } else if was_head {
            queue.wake_head();
        }
    }
}
