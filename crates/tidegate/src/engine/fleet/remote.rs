//! One limit's counters in Redis, and what this node can say of them without asking.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tidegate_core::{Micros, Outcome, Rule, State};

use crate::{
    engine::plan::{Planned, Role},
    policy::{
        limit::{Limit, Tier},
        spec::SyncMode,
    },
    store::redis::{
        RedisStore,
        naming::{CounterId, LimitDigest, digest},
        recall::Recalled,
        wire::Counter,
    },
};

pub(in crate::engine) struct Remote {
    digest: LimitDigest,
    /// In the order of [`Limit::rules`], the rule of each shard.
    rules: Vec<Vec<Arc<Rule>>>,
    is_leased: bool,
    next_shard: AtomicUsize,
}

impl Remote {
    pub(in crate::engine) fn new(limit: &Limit) -> Option<Self> {
        let shards = limit.sharing.shards;
        let rules = |(nth, tier): (usize, &Tier)| {
            let shards = if nth < limit.tiers.len() { shards } else { 1 };
            (0..shards).map(|shard| Arc::new(tier.quota.shard(shard, shards))).collect()
        };
        (limit.sharing.sync != SyncMode::Local).then(|| Self {
            digest: digest(&limit.identity),
            rules: limit.rules().enumerate().map(rules).collect(),
            is_leased: limit.sharing.sync == SyncMode::Lease,
            next_shard: 0.into(),
        })
    }

    pub(in crate::engine) fn owns(&self, id: &CounterId) -> bool {
        id.limit == self.digest
    }

    /// A counter that was charged earlier, under the rule that now holds for it.
    pub(in crate::engine) fn counter(&self, rule_index: usize, id: CounterId) -> Option<Counter> {
        Some(Counter { id, rule: self.rules.get(rule_index)?.get(usize::from(id.shard))?.clone() })
    }

    /// Every shard of a charge's counter.
    pub(in crate::engine) fn ids(&self, planned: &Planned) -> impl Iterator<Item = CounterId> {
        (0..self.shards())
            .map(|shard| CounterId::new(self.digest, planned.digest, shard, self.shards()))
    }

    pub(super) fn shards(&self) -> usize {
        self.rules.first().map_or(1, Vec::len)
    }

    pub(super) fn is_leased(&self) -> bool {
        self.is_leased
    }

    /// Whether the limit cannot work without this node remembering its counters.
    pub(super) fn needs_recall(&self) -> bool {
        self.is_leased || self.shards() > 1
    }

    /// Takes the shards in turn, passing over those that are known to refuse. If all do, it gives the
    /// one with the shortest wait.
    pub(super) fn choose(
        &self,
        redis: &RedisStore,
        limit: &Limit,
        planned: &Planned,
        now: Micros,
    ) -> (Counter, Recalled) {
        let rules = &self.rules[planned.rule_index(limit)];
        // A lease leaves the reserve alone, as any request may spend it.
        let is_leased = self.is_leased
            && planned.role == Role::Own
            && (planned.is_ordinary || limit.reserve.is_none());
        let first = if rules.len() > 1 { self.next_shard.fetch_add(1, Relaxed) } else { 0 };
        let consult = |turn: usize| {
            let shard = first.wrapping_add(turn) % rules.len();
            let counter = Counter {
                id: CounterId::new(self.digest, planned.digest, shard, rules.len()),
                rule: rules[shard].clone(),
            };
            let (fresh, keep) =
                (State::default(), planned.keep(limit, || counter.rule.most_at_once()));
            let needed = planned.cost.max(1).saturating_add(keep);
            let recalled = if !counter.rule.fits(&fresh, now, needed)
                && (redis.remembers_exhausted() || counter.rule.capacity() == 0)
            {
                Recalled::Refused(counter.rule.outcome(&fresh, now, Some(needed)))
            } else {
                redis.recall.consult(
                    &counter,
                    planned.cost,
                    keep,
                    now,
                    is_leased.then(|| redis.nodes()),
                )
            };
            (counter, recalled)
        };
        let wait = |(_, recalled): &(Counter, Recalled)| match recalled {
            Recalled::Refused(outcome) => Outcome::retry(outcome),
            _ => None,
        };

        let mut best = consult(0);
        for turn in 1..rules.len() {
            if wait(&best).is_none() {
                break;
            }
            best = std::cmp::min_by_key(best, consult(turn), wait);
        }
        best
    }
}
