//! Holds the shards of all of a request's counters at once.

use parking_lot::MutexGuard;
use smallvec::SmallVec;
use tidegate_core::Micros;

use super::{Padded, Shard};

#[derive(Default)]
pub(super) struct Locks<'a> {
    guards: SmallVec<[MutexGuard<'a, Shard>; 4]>,
    /// For each counter, the position of its shard's guard. Empty if that is the counter's own position.
    positions: Vec<usize>,
}

impl<'a> Locks<'a> {
    /// Nearly always the shards are different and free, so it first tries them as they come, without waiting.
    #[inline(always)]
    pub(super) fn take(
        &mut self,
        shards: &'a [Padded],
        wanted: impl Iterator<Item = usize> + Clone,
    ) {
        for shard in wanted.clone() {
            let Some(guard) = shards[shard].0.try_lock() else {
                return self.wait_for(shards, wanted);
            };
            self.guards.push(guard);
        }
    }

    /// Everyone waits for shards in the same order, so two requests cannot each wait for the other.
    #[cold]
    fn wait_for(&mut self, shards: &'a [Padded], wanted: impl Iterator<Item = usize> + Clone) {
        self.guards.clear();
        let mut sorted: SmallVec<[usize; 8]> = wanted.clone().collect();
        sorted.sort_unstable();
        sorted.dedup();
        self.positions.extend(wanted.map(|shard| sorted.partition_point(|&other| other < shard)));
        self.guards.extend(sorted.iter().map(|&shard| shards[shard].0.lock()));
    }

    /// The shard of the `nth` counter.
    #[inline(always)]
    pub(super) fn shard(&mut self, nth: usize, now: Micros) -> &mut Shard {
        let position = if self.positions.is_empty() { nth } else { self.positions[nth] };
        let shard = &mut *self.guards[position];
        shard.now = shard.now.max(now);
        shard
    }
}
