//! What a request wants of one counter.

use std::{borrow::Cow, sync::Arc};

use crate::{
    key::Parts,
    policy::limit::Limit,
    snapshot::{Binding, BoundLimit},
    store::{self, Holdback, StoreKey},
};

/// The number that follows a key to tell its other counters from its own. A tier's counter is marked with
/// the tier's position. The marks name keys in Redis and in the state file, so they are stored data.
pub(super) mod mark {
    pub(in crate::plan) const THROTTLE: u64 = 1 << 32;
    pub(in crate::plan) const BAN: u64 = THROTTLE + 1;
    pub(in crate::plan) const STRIKES: u64 = THROTTLE + 2;
    pub(in crate::plan) const PREFLIGHT: u64 = THROTTLE + 3;
}

#[derive(Clone)]
pub(crate) struct Charge<'a> {
    /// The rule, and the limit that it belongs to.
    pub(crate) binding: Cow<'a, Arc<Binding>>,
    pub(crate) key: StoreKey,
    /// Identifies the limit and the key. All of that key's counters share it.
    pub(crate) owner: u64,
    pub(crate) cost: u64,
    pub(crate) holdback: Holdback,
    /// In an Envoy call, the first descriptor to reach this counter.
    pub(crate) descriptor: u16,
    pub(crate) is_shadow: bool,
    /// It is for the key's throttle. Admission lowers its binding to the rate then in force, or drops it.
    pub(crate) awaits_scale: bool,
}

impl<'a> Charge<'a> {
    #[inline(always)]
    pub(crate) fn new(binding: Cow<'a, Arc<Binding>>, key: StoreKey, cost: u64) -> Self {
        Self {
            binding,
            key,
            owner: key.fingerprint.short(),
            cost,
            holdback: Holdback::default(),
            descriptor: 0,
            is_shadow: false,
            awaits_scale: false,
        }
    }

    #[inline]
    pub(crate) fn spec(&self) -> &Limit {
        &self.binding.limit.spec
    }

    /// Whether it is to the counter that its key is known by, and not to one that goes with that.
    pub(crate) fn is_to_main_counter(&self) -> bool {
        self.key.fingerprint.short() == self.owner
    }

    /// Its limit's position in the policy.
    #[inline]
    pub(crate) fn position(&self) -> u32 {
        self.binding.limit.position
    }

    #[inline(always)]
    pub(crate) fn for_store(&self) -> store::Charge<'_> {
        let Self { key, cost, holdback, is_shadow, .. } = *self;
        store::Charge {
            key,
            rule: &self.binding.rule,
            cost,
            holdback,
            is_shadow,
            is_offline: false,
        }
    }

    /// The same charge under `binding`, in a form that can outlive the snapshot.
    pub(crate) fn under(&self, binding: Arc<Binding>) -> Charge<'static> {
        let Self { key, owner, cost, holdback, descriptor, is_shadow, awaits_scale, .. } = *self;
        Charge {
            binding: Cow::Owned(binding),
            key,
            owner,
            cost,
            holdback,
            descriptor,
            is_shadow,
            awaits_scale,
        }
    }

    pub(crate) fn to_static(&self) -> Charge<'static> {
        self.under(Arc::clone(&self.binding))
    }

    /// A charge to another counter of the same key.
    pub(super) fn marked(&self, limit: &BoundLimit, key: &[u8], mark: u64) -> Self {
        let mut marked = Parts(key.into());
        marked.push_number(mark);
        Self { key: limit.store_key(&marked.0), ..self.clone() }
    }

    /// As [`marked`](Self::marked), for a counter that has a rule of its own.
    pub(super) fn apart(
        &self,
        binding: &'a Arc<Binding>,
        limit: &BoundLimit,
        key: &[u8],
        mark: u64,
    ) -> Self {
        Self {
            binding: Cow::Borrowed(binding),
            holdback: Holdback::default(),
            ..self.marked(limit, key, mark)
        }
    }

    /// Calls `take` with this charge to a key's own counter, and with the charges that go with it.
    pub(super) fn with_companions(
        self,
        limit: &'a BoundLimit,
        key: &[u8],
        mut take: impl FnMut(Self),
    ) {
        if self.spec().is_scaled() {
            take(Self { awaits_scale: true, ..self.marked(limit, key, mark::THROTTLE) });
        }
        if self.spec().counts_each_tier {
            take(self.marked(limit, key, self.binding.tier_index.into()));
        }
        let of_ban = limit.ban.as_ref().map(|[ban, strikes]| {
            let ban = Self { cost: 0, ..self.apart(ban, limit, key, mark::BAN) };
            [ban, Self { cost: 1, ..self.apart(strikes, limit, key, mark::STRIKES) }]
        });
        take(self);
        of_ban.into_iter().flatten().for_each(take);
    }

    /// Two readings of a request, or two descriptors, reach one counter. It is charged once, on the harder terms.
    #[cold]
    pub(super) fn tighten(&mut self, other: Self) {
        self.cost = self.cost.max(other.cost);
        self.holdback.reserved = self.holdback.reserved.max(other.holdback.reserved);
        self.holdback.reduction = self.holdback.reduction.max(other.holdback.reduction);
        if other.binding.tier.compare_generosity(&self.binding.tier).is_lt() {
            self.binding = other.binding;
        }
    }
}

/// Every counter that a key can have in a limit, each with a cost of nothing.
pub(crate) fn all_counters<'a>(limit: &'a BoundLimit, key: &[u8]) -> Vec<Charge<'a>> {
    let own = Charge::new(Cow::Borrowed(&limit.tiers[0]), limit.store_key(key), 0);
    let mut counters = Vec::new();
    if own.spec().counts_each_tier {
        // The position after the last tier is that of an operator's override.
        let later_tiers = 1..=limit.tiers.len() as u64;
        counters.extend(later_tiers.map(|tier| own.marked(limit, key, tier)));
    }
    if let Some(preflight) = &limit.preflight {
        counters.push(own.apart(preflight, limit, key, mark::PREFLIGHT));
    }
    own.with_companions(limit, key, |counter| counters.push(counter));
    counters
}
