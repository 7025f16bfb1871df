//! A policy, tied to the stores that hold its counters.

use std::{
    hash::RandomState,
    sync::{Arc, atomic::AtomicU64},
};

use super::plan::Planned;
use crate::{
    Policy,
    policy::limit::{Limit, Tier},
    store::memory::{Charge, Fingerprinter, KnownRule, MemoryStore, TooManyRates},
};

pub(crate) struct Loaded {
    pub(crate) policy: Arc<Policy>,
    /// One for each limit.
    pub(super) counters: Vec<Counters>,
    /// The size of the fleet that the shares were worked out for. `None` without Redis.
    pub(super) nodes: Option<u64>,
    #[cfg(feature = "http")]
    pub(crate) labels: Vec<crate::http::Labels>,
}

/// How one limit's counters are found.
pub(super) struct Counters {
    pub(super) fingerprinter: Fingerprinter,
    /// For each tier, what this node enforces by itself: everything, or in a fleet, its share.
    pub(super) rules: Vec<KnownRule>,
    pub(super) shadow_refusals: AtomicU64,
    /// `None` if Redis has no part in this limit.
    #[cfg(feature = "redis")]
    pub(super) remote: Option<super::fleet::Remote>,
}

impl Loaded {
    /// A planned charge, as this node would make it by itself.
    #[inline]
    pub(super) fn charge(&self, planned: &Planned) -> Charge<'_> {
        Charge {
            key: planned.key,
            rule: &self.counters[planned.limit as usize].rules[planned.tier as usize],
            cost: planned.cost,
            shadow: self.policy.limits[planned.limit as usize].shadow,
        }
    }

    pub(super) fn new(
        policy: Arc<Policy>,
        memory: &MemoryStore,
        secret: &RandomState,
        nodes: Option<u64>,
    ) -> Result<Self, TooManyRates> {
        let counters = |limit: &Limit| {
            let share = |tier: &Tier| {
                memory.register(&tier.quota.node_share(nodes.unwrap_or(1), limit.sharing.headroom))
            };
            Ok(Counters {
                fingerprinter: Fingerprinter::new(secret, &limit.identity),
                rules: limit.tiers.iter().map(share).collect::<Result<_, _>>()?,
                shadow_refusals: 0.into(),
                #[cfg(feature = "redis")]
                remote: nodes.and_then(|_| super::fleet::Remote::new(limit)),
            })
        };
        Ok(Self {
            counters: policy.limits.iter().map(counters).collect::<Result<_, _>>()?,
            nodes,
            #[cfg(feature = "http")]
            labels: policy.limits.iter().map(crate::http::Labels::new).collect(),
            policy,
        })
    }
}
