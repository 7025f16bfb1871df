//! What a request wants of one counter.

use tidegate_core::control::WHOLE;

#[cfg(feature = "redis")]
use crate::store::redis::naming;
use crate::{engine::work::Moved, policy::limit::Limit, store::memory::Fingerprint};

#[derive(Clone, Copy)]
pub(in crate::engine) struct Planned {
    pub(in crate::engine) limit: u32,
    pub(in crate::engine) tier: u32,
    pub(in crate::engine) key: Fingerprint,
    /// Set only if Redis has a part in the limit.
    #[cfg(feature = "redis")]
    pub(in crate::engine) digest: naming::KeyDigest,
    pub(in crate::engine) cost: u64,
    pub(in crate::engine) role: Role,
    /// It may not use its limit's reserve.
    pub(in crate::engine) is_ordinary: bool,
    /// How far `concurrency: auto`, or a descriptor's own limit, stands below its counter's capacity.
    pub(in crate::engine) cut: u64,
    /// In a call, the first descriptor to reach this counter.
    pub(in crate::engine) descriptor: u16,
    /// There is no time left to ask Redis.
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub(in crate::engine) is_offline: bool,
}

/// Which of a key's counters a charge is to.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::engine) enum Role {
    Own,
    /// On this node alone, while a rate is warming up or has adapted.
    Gate(Moved),
    Ban,
    /// Charged only after a refusal.
    Strikes,
    /// For CORS preflights, which spend nothing of the key's own counter.
    Preflight,
}

impl Planned {
    #[inline]
    pub(in crate::engine) fn new(
        limit: u32,
        tier: u32,
        role: Role,
        key: Fingerprint,
        cost: u64,
    ) -> Self {
        Self {
            limit,
            tier,
            key,
            #[cfg(feature = "redis")]
            digest: Default::default(),
            cost,
            role,
            is_ordinary: false,
            cut: 0,
            descriptor: 0,
            is_offline: false,
        }
    }

    /// Its rule's position in [`Limit::rules`].
    #[inline]
    pub(in crate::engine) fn rule_index(&self, limit: &Limit) -> usize {
        match self.role {
            Role::Own | Role::Gate(_) => self.tier as usize,
            Role::Ban => limit.tiers.len(),
            Role::Strikes => limit.tiers.len() + 1,
            Role::Preflight => limit.rules().count() - 1,
        }
    }

    /// How much of a counter that admits `most` at once this request must leave alone.
    #[inline]
    pub(in crate::engine) fn keep(&self, limit: &Limit, most: impl FnOnce() -> u64) -> u64 {
        let reserve = limit.reserve.as_ref().filter(|_| self.is_ordinary);
        if reserve.is_none() && self.cut == 0 {
            return 0;
        }
        let most = most();
        let cut = self.cut_from(limit, most);
        let Some(reserve) = reserve else { return cut };
        let all = most - cut;
        let reserved = (u128::from(all) * u128::from(reserve.share)).div_ceil(WHOLE.into()) as u64;
        // Rounding up must not shut everyone else out.
        cut + reserved.min(all.saturating_sub(u64::from(reserve.share < WHOLE)))
    }

    /// The cut, from a counter that may be only this node's share of the whole.
    pub(in crate::engine) fn cut_from(&self, limit: &Limit, most: u64) -> u64 {
        if self.cut == 0 {
            return 0;
        }
        let whole = limit.tiers[self.tier as usize].rule.most_at_once();
        let left = whole.saturating_sub(self.cut);
        let share = (u128::from(left) * u128::from(most)).div_ceil(whole.max(1).into()) as u64;
        most.saturating_sub(share)
    }

    /// Two readings, or two descriptors, reach one counter, which is charged once, on the harder terms.
    #[cold]
    pub(in crate::engine) fn tighten(&mut self, other: &Self, limit: &Limit) {
        let tier = |planned: &Self| &limit.tiers[planned.tier as usize];
        if other.tier != self.tier && tier(other).compare_generosity(tier(self)).is_lt() {
            self.tier = other.tier;
        }
        self.cost = self.cost.max(other.cost);
        self.is_ordinary |= other.is_ordinary;
        self.cut = self.cut.max(other.cut);
    }
}
