//! A bounded map by counter, in shards that lock apart.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::store::fleet::{CounterId, Tag};

/// Two for each tag, so that the counters of a server that is down can be passed over.
const SHARDS: usize = 2 * Tag::COUNT;
/// Whoever adds an entry checks this. It makes 262,144 in all.
pub(super) const ENTRIES_PER_SHARD: usize = 4_096;

#[cfg(not(test))]
pub(super) type Shard<T> = foldhash::HashMap<CounterId, T>;
/// The order of a shard decides that of a node's calls, which a seed of the simulation has to replay.
#[cfg(test)]
pub(super) type Shard<T> = std::collections::HashMap<CounterId, T, foldhash::fast::FixedState>;

pub(super) struct Table<T> {
    shards: Box<[Mutex<Shard<T>>]>,
    /// Lets a healthy decision see that there is nothing here without taking a lock.
    len: AtomicUsize,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { shards: (0..SHARDS).map(|_| Mutex::default()).collect(), len: 0.into() }
    }
}

impl<T> Table<T> {
    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Runs `act` on the shard that has this counter, or would have it.
    #[inline]
    pub(super) fn with<R>(&self, id: &CounterId, act: impl FnOnce(&mut Shard<T>) -> R) -> R {
        self.with_nth(2 * id.tag.index() + usize::from(id.spread() % 2), act)
    }

    #[inline]
    pub(super) fn with_nth<R>(&self, nth: usize, act: impl FnOnce(&mut Shard<T>) -> R) -> R {
        let mut shard = self.shards[nth % SHARDS].lock();
        let before = shard.len();
        let result = act(&mut shard);
        if shard.len() != before {
            self.len.fetch_add(shard.len().wrapping_sub(before), Relaxed);
        }
        result
    }

    #[inline]
    pub(super) fn read<R>(&self, id: &CounterId, look: impl FnOnce(&T) -> R) -> Option<R> {
        if self.len() == 0 {
            return None;
        }
        self.with(id, |shard| shard.get(id).map(look))
    }

    pub(super) fn retain(&self, mut keeps: impl FnMut(&CounterId, &mut T) -> bool) {
        Tag::all().for_each(|tag| self.retain_in(tag, &mut keeps));
    }

    pub(super) fn retain_in(&self, tag: Tag, mut keeps: impl FnMut(&CounterId, &mut T) -> bool) {
        if self.len() == 0 {
            return;
        }
        for nth in [2 * tag.index(), 2 * tag.index() + 1] {
            self.with_nth(nth, |shard| {
                shard.retain(&mut keeps);
                if shard.is_empty() {
                    shard.shrink_to_fit();
                }
            });
        }
    }

    pub(super) fn for_each(&self, mut visit: impl FnMut(&CounterId, &T)) {
        self.retain(|id, entry| {
            visit(id, entry);
            true
        });
    }
}
