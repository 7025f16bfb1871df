//! What the store has yet to be told: debts, refunds and what it has lost. Each is tried until it is answered.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use smallvec::smallvec;
use tidegate_core::{Micros, Quota, Rule, SECOND};

use super::table::{ENTRIES_PER_SHARD, Table};
use crate::store::fleet::{Action, Counter, CounterId, Operation, Operations};

const DAY: Micros = 86_400 * SECOND;
/// For one counter. Only refunds are dropped past this, which admits less and never more.
const MAX_PER_COUNTER: usize = 1_024;
/// An operation that the store answers and does not take this often is for a counter that it cannot read.
const MAX_FAILURES: u32 = 600;

/// A guard fits once, and is remembered for a day.
static GUARD: LazyLock<Arc<Rule>> = LazyLock::new(|| Quota::tally(1, DAY).fraction(1, 1).into());

#[derive(Clone)]
pub(in crate::store::fleet) struct Queued {
    pub(super) operation: Operation,
    /// Names its guard.
    pub(super) token: u128,
    /// By our clock. After this it would change nothing, or the wrong window.
    pub(super) expires: Micros,
    pub(super) failures: u32,
}

impl Queued {
    pub(super) fn new(operation: Operation, now: Micros) -> Self {
        let expires = operation.counter.rule.window_end(now).unwrap_or(now + DAY);
        Self { operation, token: u128::from_le_bytes(crate::random::bytes()), expires, failures: 0 }
    }

    /// The operation comes after a charge to a counter of its own, which fits only once. So it can be sent again
    /// if its answer is lost. Restoring twice changes nothing, and needs no such guard.
    pub(in crate::store::fleet) fn guarded(&self) -> Operations {
        if matches!(self.operation.action, Action::Restore(_)) {
            return smallvec![self.operation.clone()];
        }
        let id = CounterId::guard(self.operation.counter.id.tag, self.token);
        let counter = Counter { id, rule: GUARD.clone(), is_long: false };
        smallvec![
            Operation { counter, amount: 1, keep: 0, action: Action::Charge },
            self.operation.clone()
        ]
    }
}

#[derive(Default)]
pub(in crate::store::fleet) struct Backlog {
    pub(super) table: Table<Vec<Queued>>,
    /// How many operations there was no room for.
    pub(in crate::store::fleet) dropped: AtomicU64,
}

impl Backlog {
    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn push(&self, queued: Queued) {
        let id = queued.operation.counter.id;
        let is_refund = queued.operation.action.is_refund();
        self.table.with(&id, |shard| {
            // There is room for every overdraft beside every counter that is known.
            let has_room = match shard.get(&id) {
                Some(list) => list.len() < MAX_PER_COUNTER << usize::from(!is_refund),
                None => shard.len() < ENTRIES_PER_SHARD << usize::from(!is_refund),
            };
            if has_room {
                let list = shard.entry(id).or_insert_with(|| Vec::with_capacity(1));
                if list.iter().all(|other| other.token != queued.token) {
                    list.push(queued);
                }
            } else {
                self.dropped.fetch_add(1, Relaxed);
            }
        });
    }

    /// The usage that the store has lost, and what it is owed beyond that.
    pub(super) fn pending(&self, id: &CounterId) -> (u64, u64) {
        let sum = |list: &Vec<Queued>| {
            let (mut floor, mut owed) = (0, 0u64);
            for Queued { operation, .. } in list {
                match operation.action {
                    Action::Restore(_) => floor = operation.amount.max(floor),
                    Action::Force => {
                        owed = owed.saturating_add(operation.amount).min(tidegate_core::MAX_COUNT)
                    }
                    _ => {}
                }
            }
            (floor, owed)
        };
        self.table.read(id, sum).unwrap_or_default()
    }

    /// The counter has been cleared.
    pub(super) fn cancel(&self, id: &CounterId) {
        self.table.with(id, |shard| shard.remove(id));
    }

    /// Copies of those that can be sent, in a list for each counter.
    pub(in crate::store::fleet) fn due(
        &self,
        can_send: impl Fn(&CounterId) -> bool,
        now: Micros,
    ) -> Vec<Vec<Queued>> {
        let mut due = Vec::new();
        self.table.retain(|id, list| {
            list.retain(|queued| now < queued.expires && queued.failures < MAX_FAILURES);
            if can_send(id) {
                due.push(list.clone());
            }
            !list.is_empty()
        });
        due
    }

    /// Removes it if the store `has_taken` it, and otherwise counts a failure.
    pub(in crate::store::fleet) fn answered(&self, sent: &Queued, has_taken: bool) {
        let id = &sent.operation.counter.id;
        self.table.with(id, |shard| {
            let Some(list) = shard.get_mut(id) else { return };
            list.retain_mut(|queued| {
                queued.failures += u32::from(queued.token == sent.token);
                queued.token != sent.token || !has_taken
            });
            if list.is_empty() {
                shard.remove(id);
            }
        });
    }
}
