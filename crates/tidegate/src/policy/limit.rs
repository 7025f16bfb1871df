//! A limit, checked and ready to apply.

use std::sync::Arc;

use tidegate_core::{
    Micros, Quota, Rule,
    control::{BreakerSettings, Thresholds},
};

use super::{
    attributes::{Attributes, Read},
    identity::Identity,
    matching::{AnyOf, Index},
    spec::{OnMissing, OnStoreError, SyncMode},
};
use crate::key::Parts;

#[derive(Clone)]
pub(crate) struct Limit {
    pub(crate) name: String,
    pub(crate) kind: Kind,
    /// Empty: every request.
    pub(crate) selects: AnyOf,
    pub(crate) except: AnyOf,
    pub(crate) key: Vec<Read>,
    pub(crate) on_missing: OnMissing,
    /// Its key comes from a credential, and `on_missing` is `address`.
    pub(crate) counts_rejected_by_address: bool,
    /// A part of its key tells clients apart, and no client can invent that part.
    pub(crate) is_per_client: bool,
    /// What a client's CORS preflights get, on a counter of their own. Only a keyed limit has this.
    pub(crate) preflight: Option<Tier>,
    pub(crate) cost: Cost,
    /// The limit's own numbers, then those of each override that has some.
    pub(crate) tiers: Vec<Tier>,
    pub(crate) overrides: Vec<Override>,
    pub(crate) override_index: Index,
    /// A key's bucket is capped at the burst of each tier it moves to, and refills at that tier's
    /// rate. A client that can pick its tier, by path or header, could refill its bucket by going
    /// there and back. So such a limit also charges a counter that belongs to the tier alone.
    pub(crate) counts_each_tier: bool,
    pub(crate) shadow: bool,
    pub(crate) fallback: Option<Fallback>,
    pub(crate) sharing: Sharing,
    /// Everything that gives a counter its meaning. While it stays the same, so do the counters.
    /// Keys in Redis are named after it, so its bytes are stored data.
    pub(crate) identity: Arc<[u8]>,
    pub(super) identity_parts: Identity,
    /// Its identity under the algorithm in `formerly`, in parts and as bytes. Counters in memory keep that one, and
    /// are converted when next seen. Redis cannot convert a counter.
    pub(super) former_identity: Option<(Identity, Arc<[u8]>)>,
    pub(crate) reserve: Option<Reserve>,
    /// `None` if requests do not wait on this node. A bucket without `fair_by` books turns, and needs no such queue.
    pub(crate) queue: Option<QueueSettings>,
    /// The attributes that name a request's tenant. Empty without `fair_by`.
    pub(crate) fair_by: Vec<Read>,
    pub(crate) count: Option<Count>,
    /// The name of a response header.
    pub(crate) settle_from: Option<String>,
    pub(crate) ban: Option<Ban>,
    pub(crate) warm_up: Option<Micros>,
    pub(crate) adapt: Option<Adapt>,
    /// Positions of the limits that do not apply when this one does.
    pub(crate) replaces: Vec<u32>,
    pub(crate) quota_mode: bool,
    pub(crate) charge_refused: bool,
    /// `rate: unlimited`. It has one override, which holds for every request.
    pub(crate) is_unlimited: bool,
}

impl Limit {
    /// The name that its bans, overrides and shadow are stored under.
    pub(crate) fn stored_name(&self) -> &str {
        &self.identity_parts.stored_name
    }

    /// The identity that its counters in memory are found by.
    pub(crate) fn identity_in_memory(&self) -> &[u8] {
        self.former_identity.as_ref().map_or(&self.identity, |(_, bytes)| bytes)
    }

    /// Puts its names and its counters under a resource's prefix, where nothing outside that resource has any.
    pub(super) fn under_prefix(mut self, prefix: &str) -> Self {
        let former = self.former_identity.as_mut().map(|(parts, bytes)| (parts, bytes));
        for (parts, bytes) in
            former.into_iter().chain([(&mut self.identity_parts, &mut self.identity)])
        {
            // No limit of a file has an empty name.
            let mut prefixed = Parts::default();
            [&b""[..], prefix.as_bytes(), bytes].into_iter().for_each(|part| prefixed.push(part));
            *bytes = prefixed.0[..].into();
            parts.stored_name.insert_str(0, prefix);
        }
        self.name.insert_str(0, prefix);
        self
    }

    /// Whether a request with a rejected credential might have matched it, had that been accepted.
    pub(crate) fn is_matched_by_credential(&self, attributes: &Attributes) -> bool {
        let mut conditions = self.selects.matchers.iter().flat_map(|matcher| &matcher.0);
        self.counts_rejected_by_address
            && !self.singles_clients_out()
            && conditions.any(|condition| attributes.of(&condition.read).may_be_rejected)
    }

    /// Whether its `match` names particular clients, or it only refuses. A request with a rejected credential is
    /// not taken for one of those.
    pub(crate) fn singles_clients_out(&self) -> bool {
        let is_in_key = |read: &Read| self.key.iter().any(|part| part.position == read.position);
        let mut conditions = self.selects.matchers.iter().flat_map(|matcher| &matcher.0);
        conditions.any(|condition| is_in_key(&condition.read) && !condition.test.any_value)
            || self.tiers.first().is_some_and(|tier| tier.rule.capacity() == 0)
    }

    /// Whether it cannot work unless it is told how requests complete.
    #[inline]
    pub(crate) fn needs_completion(&self) -> bool {
        !matches!(self.kind, Kind::Rate) || self.count.is_some()
    }

    /// Whether a charge to it may have to be adjusted when its request completes.
    #[inline]
    pub(crate) fn is_settled_on_completion(&self) -> bool {
        self.needs_completion() || self.settle_from.is_some()
    }

    /// Whether charging its counters along with the others is not all there is to it.
    #[inline]
    pub(crate) fn needs_admission(&self) -> bool {
        self.is_settled_on_completion()
            || self.is_scaled()
            || self.ban.is_some()
            || self.is_fair()
            || self.quota_mode
            || self.charge_refused
    }

    #[inline]
    pub(crate) fn is_scaled(&self) -> bool {
        self.warm_up.is_some() || self.adapt.is_some()
    }

    #[inline]
    pub(crate) fn is_fair(&self) -> bool {
        !self.fair_by.is_empty()
    }

    pub(crate) fn may_delay(&self) -> bool {
        !self.shadow && self.tiers.iter().any(Tier::may_delay)
    }

    #[inline]
    pub(crate) fn concurrency(&self) -> Option<&Concurrency> {
        match &self.kind {
            Kind::Concurrency(concurrency) => Some(concurrency),
            _ => None,
        }
    }

    /// For `concurrency: auto`, the least that its limit can be.
    pub(crate) fn auto_min(&self) -> Option<u64> {
        self.concurrency()?.auto_min
    }

    /// How long a permit lasts. Zero for a limit that has none.
    pub(crate) fn hold(&self) -> Micros {
        self.concurrency().map_or(0, |concurrency| concurrency.hold)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Rate,
    Concurrency(Concurrency),
    /// It has no tiers, and no counters.
    Breaker(BreakerSettings),
}

#[derive(Clone, Copy)]
pub(crate) struct Concurrency {
    pub(crate) hold: Micros,
    /// For `auto`. Its tier holds the maximum.
    pub(crate) auto_min: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct QueueSettings {
    /// How much cost may wait, if the policy says.
    pub(crate) size: Option<u64>,
    pub(crate) max_wait: Micros,
    /// The policy has `fair_by`, and says nothing of the queue.
    pub(crate) is_implied: bool,
}

#[derive(Clone)]
pub(crate) struct Reserve {
    pub(crate) selects: AnyOf,
    /// In millionths.
    pub(crate) share: u64,
}

#[derive(Clone)]
pub(crate) enum Count {
    Errors,
    Statuses(Vec<u16>),
}

/// Two more counters for each key. While `duration` is full, the key is banned.
#[derive(Clone)]
pub(crate) struct Ban {
    pub(crate) duration: Tier,
    pub(crate) strikes: Tier,
}

#[derive(Clone)]
pub(crate) struct Adapt {
    /// As a fraction of the rate.
    pub(crate) floor: (u64, u64),
    pub(crate) thresholds: Thresholds,
}

/// How a fleet shares the limit.
#[derive(Clone)]
pub(crate) struct Sharing {
    pub(crate) sync: SyncMode,
    /// In millionths.
    pub(crate) headroom: u64,
    pub(crate) shards: u64,
    pub(crate) on_store_error: OnStoreError,
}

#[derive(Clone)]
pub(crate) enum Cost {
    OfRequest,
    Fixed(u64),
    Attribute(Read),
}

#[derive(Clone)]
pub(crate) struct Tier {
    pub(crate) quota: Quota,
    pub(crate) rule: Rule,
}

impl Tier {
    pub(crate) fn of_valid(quota: Quota) -> Self {
        Self { rule: quota.fraction(1, 1), quota }
    }

    pub(crate) fn may_delay(&self) -> bool {
        self.quota.queue.or(self.quota.max_wait()).is_some()
    }

    /// Orders tiers by their rate, and then by what they admit at once.
    pub(crate) fn compare_generosity(&self, other: &Self) -> std::cmp::Ordering {
        let per_second = |tier: &Self| {
            let (count, seconds) = tier.quota.rate.per_whole_seconds();
            count as f64 / seconds as f64
        };
        let by_rate = per_second(self).total_cmp(&per_second(other));
        by_rate.then(self.rule.capacity().cmp(&other.rule.capacity()))
    }
}

#[derive(Clone)]
pub(crate) struct Override {
    pub(crate) selects: AnyOf,
    /// A position in [`Limit::tiers`], or `None` for unlimited.
    pub(crate) tier: Option<usize>,
    /// In thousandths.
    pub(crate) weight: Option<u32>,
}

#[derive(Clone)]
#[cfg_attr(not(feature = "http"), allow(dead_code))]
pub(crate) struct Fallback {
    pub(crate) status: Option<u16>,
    pub(crate) headers: Vec<(String, String)>,
    /// With its media type.
    pub(crate) body: Option<(std::sync::Arc<[u8]>, &'static str)>,
}
