//! What the store has yet to be told: debts, refunds and what it has lost. Each is tried until it is answered.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use smallvec::smallvec;
use tidegate_core::{Micros, Quota, Rule, SECOND};

use super::table::{ENTRIES_PER_SHARD, Table};
use crate::store::fleet::{Action, Counter, CounterId, Operation, Operations, Tag};

const DAY: Micros = 86_400 * SECOND;
const MAX_PER_COUNTER: usize = 2_048;
/// Enough for every overdraft beside every counter that is known.
const MAX_PER_SHARD: usize = 2 * ENTRIES_PER_SHARD;

/// A guard fits once, and is remembered for a day.
static GUARD: LazyLock<Arc<Rule>> = LazyLock::new(|| Quota::tally(1, DAY).fraction(1, 1).into());

#[derive(Clone)]
pub(in crate::store::fleet) struct Queued {
    pub(super) operation: Operation,
    /// Names its guard.
    pub(super) token: u128,
    /// By our clock. After this it would change nothing, or the wrong window.
    pub(super) expires: Micros,
    /// When the latest usage that it is about took place.
    pub(super) dated: Micros,
}

impl Queued {
    pub(super) fn new(operation: Operation, now: Micros) -> Self {
        let expires = operation.counter.rule.window_end(now).unwrap_or(now + DAY);
        let dated = if let Action::Restore(loss) = operation.action { loss.known_at } else { now };
        Self { operation, token: u128::from_le_bytes(crate::random::bytes()), expires, dated }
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
        // A refund that is dropped only admits less, so refunds leave half of the room to charges.
        let parts = if queued.operation.action.is_refund() { 2 } else { 1 };
        self.table.with(&id, |shard| {
            let has_room = match shard.get(&id) {
                Some(list) => list.len() < MAX_PER_COUNTER / parts,
                None => shard.len() < MAX_PER_SHARD / parts,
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
            let (mut to_restore, mut owed) = (0, 0u64);
            for Queued { operation, .. } in list {
                match operation.action {
                    Action::Restore(_) => to_restore = operation.amount.max(to_restore),
                    Action::Force | Action::Debt { .. } => {
                        owed = owed.saturating_add(operation.amount).min(tidegate_core::MAX_COUNT)
                    }
                    _ => {}
                }
            }
            (to_restore, owed)
        };
        self.table.read(id, sum).unwrap_or_default()
    }

    fn retain_of(&self, id: &CounterId, keeps: impl Fn(&Queued) -> bool) {
        self.table.with(id, |shard| {
            let Some(list) = shard.get_mut(id) else { return };
            list.retain(keeps);
            if list.is_empty() {
                shard.remove(id);
            }
        });
    }

    /// The counter was cleared at `time`.
    pub(super) fn cancel_until(&self, id: &CounterId, time: Micros) {
        self.retain_of(id, |queued| queued.dated > time);
    }

    /// Copies of a tag's operations, in a list for each counter.
    pub(super) fn due(&self, tag: Tag, now: Micros) -> Vec<Vec<Queued>> {
        let mut due = Vec::new();
        self.table.retain_in(tag, |_, list| {
            list.retain(|queued| now < queued.expires);
            due.push(list.clone());
            !list.is_empty()
        });
        due
    }

    pub(in crate::store::fleet) fn remove(&self, paid: &Queued) {
        self.retain_of(&paid.operation.counter.id, |queued| queued.token != paid.token);
    }
}
