//! Requests on this node that wait for a permit or a token, in one queue for each counter.
//!
//! Only the head of a queue tries for one. It is woken when it becomes the head, and when a permit comes free.
//!
//! | Module | Job |
//! |---|---|
//! | `queue` | Who goes next, and who leaves a queue that is full |
//! | `accounts` | What a request counts as against its tenant |
//! | `lane` | One tenant's waiters, and what that tenant has had |
//! | `overload` | When a lane has to be kept short |

#![cfg_attr(not(feature = "policy"), allow(dead_code, reason = "`Limiter` needs only a part"))]

mod accounts;
mod lane;
mod overload;
mod queue;

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    task::Waker,
};

use parking_lot::Mutex;
use tidegate_core::Micros;

use crate::store::memory::Fingerprint;
use accounts::Estimate;
use queue::Queue;

/// In all queues together. More are refused.
const MAX_WAITING: usize = 100_000;
/// A fair queue outlasts its waiters for a while, to remember who has had what. About this many may do so.
const MAX_EMPTY_QUEUES: usize = 256;

/// Whose share of a limit with `fair_by` a request comes out of.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tenant {
    pub(crate) id: u64,
    /// In thousandths.
    pub(crate) weight: u32,
}

impl Tenant {
    pub(crate) const USUAL_WEIGHT: u32 = 1_000;
}

/// What a request would wait for, and what decides its place.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) key: Fingerprint,
    /// The limit has a `reserve` that is kept for others, who go first.
    pub(crate) is_ordinary: bool,
    pub(crate) arrival: u64,
    /// `None` unless the limit has `fair_by`.
    pub(crate) tenant: Option<Tenant>,
    pub(crate) cost: u64,
    /// It is for permits, so its share is measured by how long it holds them.
    pub(crate) is_for_permits: bool,
}

impl Claim {
    pub(crate) fn first_come(key: Fingerprint, arrival: u64) -> Self {
        Self { key, is_ordinary: true, arrival, tenant: None, cost: 1, is_for_permits: false }
    }
}

/// How much may wait in a queue.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Room {
    Cost(u64),
    /// A thousand requests.
    Usual,
    /// The same, and kept short without waiting for requests to be lost.
    Short,
}

pub(crate) enum Turn {
    NotYet {
        is_head: bool,
    },
    Woken,
    /// It had to make way, in a queue that was full or overloaded.
    PushedOut,
}

#[derive(Default)]
pub(crate) struct WaitQueues {
    table: Mutex<Table>,
    /// These let the usual request, which finds nobody waiting, pass the lock by.
    waiting: AtomicUsize,
    queues: AtomicUsize,
    arrivals: AtomicU64,
}

#[derive(Default)]
struct Table {
    queues: HashMap<Fingerprint, Queue>,
    left_by_last_sweep: usize,
}

impl WaitQueues {
    pub(crate) fn arrive(&self) -> u64 {
        self.arrivals.fetch_add(1, SeqCst)
    }

    fn read<T>(&self, key: Fingerprint, look: impl FnOnce(&Queue) -> T) -> Option<T> {
        if self.waiting.load(SeqCst) == 0 {
            return None;
        }
        self.table.lock().queues.get(&key).map(look)
    }

    /// Every change to a queue goes through here, which keeps the counts and wakes a new head.
    fn change<T>(
        &self,
        table: &mut Table,
        key: Fingerprint,
        act: impl FnOnce(&mut Queue) -> T,
    ) -> Option<T> {
        let queue = table.queues.get_mut(&key)?;
        let before = queue.len();
        let result = act(queue);
        queue.wake_new_head();
        if queue.len() > before {
            self.waiting.fetch_add(queue.len() - before, SeqCst);
        } else {
            self.waiting.fetch_sub(before - queue.len(), SeqCst);
        }
        if !queue.is_needed() {
            table.queues.remove(&key);
        }
        self.queues.store(table.queues.len(), SeqCst);
        Some(result)
    }

    pub(crate) fn has_anyone_before(&self, claim: &Claim) -> bool {
        self.read(claim.key, |queue| queue.has_anyone_before(claim)) == Some(true)
    }

    fn could_ever_join(&self, claim: &Claim, room: Room) -> bool {
        room.taken_by(claim) <= room.size() && self.waiting.load(SeqCst) < MAX_WAITING
    }

    /// Whether [`join`](Self::join) would find room.
    pub(crate) fn has_room(&self, claim: &Claim, room: Room) -> bool {
        self.could_ever_join(claim, room)
            && self.read(claim.key, |queue| queue.has_room(claim, room)) != Some(false)
    }

    /// `None` if there is no room.
    pub(crate) fn join<Q: Deref<Target = Self>>(
        all: Q,
        claim: Claim,
        room: Room,
        now: Micros,
    ) -> Option<Waiter<Q>> {
        all.insert(&claim, room, now).then(|| Waiter { queues: all, claim })
    }

    fn insert(&self, claim: &Claim, room: Room, now: Micros) -> bool {
        if !self.could_ever_join(claim, room) {
            return false;
        }
        let table = &mut *self.table.lock();
        if table.queues.len() >= 2 * table.left_by_last_sweep + MAX_EMPTY_QUEUES {
            table.queues.retain(|_, queue| queue.len() > 0);
            table.left_by_last_sweep = table.queues.len();
        }
        table.queues.entry(claim.key).or_insert_with(|| Queue::new(self.arrive()));
        self.change(table, claim.key, |queue| queue.join(claim, room, now)) == Some(true)
    }

    /// Counts a request that goes ahead against its tenant. `None` if nobody is competing for the counter.
    pub(crate) fn serve(self: &Arc<Self>, claim: Claim, now: Micros) -> Option<Share> {
        if self.queues.load(SeqCst) == 0 {
            return None;
        }
        let estimate =
            self.change(&mut self.table.lock(), claim.key, |queue| queue.serve(&claim, now))?;
        Some(Share { queues: self.clone(), claim, estimate, used: None })
    }

    pub(crate) fn wake_head(&self, key: Fingerprint) {
        if self.waiting.load(SeqCst) > 0
            && let Some(queue) = self.table.lock().queues.get_mut(&key)
        {
            queue.wake_head();
        }
    }

    /// Drops the fair queues that have long been empty.
    pub(crate) fn reclaim(&self, now: Micros) {
        if self.queues.load(SeqCst) == 0 {
            return;
        }
        let queues = &mut self.table.lock().queues;
        // A larger table is busy, and is swept as it grows.
        if queues.len() <= 2 * MAX_EMPTY_QUEUES {
            queues.retain(|_, queue| {
                queue.forget_if_idle(now);
                queue.is_needed()
            });
            self.queues.store(queues.len(), SeqCst);
        }
    }

    pub(crate) fn wake_all_heads(&self) {
        self.table.lock().queues.values_mut().for_each(Queue::wake_head);
    }
}

/// A place in a queue. Dropping it leaves the queue.
pub(crate) struct Waiter<Q: Deref<Target = WaitQueues>> {
    queues: Q,
    pub(crate) claim: Claim,
}

impl<Q: Deref<Target = WaitQueues>> Waiter<Q> {
    /// If it is not its turn, `waker` is woken when it may be.
    pub(crate) fn turn(&self, waker: &Waker) -> Turn {
        let mut table = self.queues.table.lock();
        table
            .queues
            .get_mut(&self.claim.key)
            .map_or(Turn::PushedOut, |queue| queue.turn(&self.claim, waker))
    }

    /// Leaves without having been served, which is a sign of overload.
    pub(crate) fn give_up(self, now: Micros) {
        let queues = &*self.queues;
        queues.change(&mut queues.table.lock(), self.claim.key, |queue| {
            queue.give_up(&self.claim, now)
        });
    }
}

impl<Q: Deref<Target = WaitQueues>> Drop for Waiter<Q> {
    fn drop(&mut self) {
        let queues = &*self.queues;
        queues.change(&mut queues.table.lock(), self.claim.key, |queue| queue.leave(&self.claim));
    }
}

/// What a running request has been counted against its tenant. That is an estimate, which stands unless it is corrected.
pub(crate) struct Share {
    queues: Arc<WaitQueues>,
    claim: Claim,
    estimate: Estimate,
    used: Option<u64>,
}

impl Share {
    pub(crate) fn is_for_permits(&self) -> bool {
        self.claim.is_for_permits
    }

    /// The request has ended. A rate's share is the cost that it was settled at. A permit's is the time for which it
    /// was held, less its wait in the backend's own queue, which would make quick requests seem dearer than they are.
    pub(crate) fn settle(mut self, cost: u64, backend_wait: Micros, now: Micros) {
        let held = now.saturating_sub(self.estimate.at);
        // The wait is an average, and must not make a request free.
        let worked = held.saturating_sub(backend_wait).max(held / 4).max(1);
        self.used = Some(if self.claim.is_for_permits { worked } else { cost });
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let settle = |queue: &mut Queue| queue.settle(&self.claim, self.estimate, self.used);
        self.queues.change(&mut self.queues.table.lock(), self.claim.key, settle);
    }
}
