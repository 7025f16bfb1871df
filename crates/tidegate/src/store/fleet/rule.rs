//! One rule's counters in the shared store.

use std::sync::{Arc, atomic::AtomicUsize};

use tidegate_core::Rule;

use super::{Counter, CounterId, KeyDigest, LimitDigest};
use crate::policy::spec::OnStoreError;

pub(crate) struct SharedRule {
    pub(crate) limit: LimitDigest,
    /// The rule of each shard. Most limits have one.
    pub(crate) shards: Vec<Arc<Rule>>,
    pub(crate) is_leased: bool,
    /// See [`Counter::is_long`].
    pub(crate) is_long: bool,
    /// Any request may spend a lease, so a request that may use the reserve takes none.
    pub(crate) has_reserve: bool,
    /// The limit has no key.
    pub(crate) is_for_everyone: bool,
    pub(crate) on_store_error: OnStoreError,
    /// The shards are taken in turn.
    pub(crate) next_shard: AtomicUsize,
}

impl SharedRule {
    pub(super) fn shard(&self, key: KeyDigest, shard: usize) -> Counter {
        let id = CounterId::new(self.limit, key, shard, self.shards.len());
        Counter { id, rule: self.shards[shard].clone(), is_long: self.is_long }
    }

    pub(crate) fn ids(&self, key: KeyDigest) -> impl Iterator<Item = CounterId> {
        (0..self.shards.len()).map(move |shard| self.shard(key, shard).id)
    }

    /// A counter that was charged earlier. `None` if there is no such shard.
    pub(crate) fn counter(&self, id: CounterId) -> Option<Counter> {
        Some(Counter {
            id,
            rule: self.shards.get(usize::from(id.shard))?.clone(),
            is_long: self.is_long,
        })
    }

    /// Whether it cannot work unless this node remembers its counters.
    pub(super) fn needs_cache(&self) -> bool {
        self.is_leased || self.shards.len() > 1
    }
}
