//! One rule of one limit, in the form that the stores take. A charge carries its binding.

use std::sync::{Arc, OnceLock};

use tidegate_core::Micros;

use super::{Numbers, controls::LimitControls};
use crate::{
    controller::{Controllers, RateScale},
    key::digest,
    policy::{
        limit::{Limit, Tier},
        spec::SyncMode,
    },
    store::{
        CounterRule,
        fleet::{BLIND_PARTS, SharedRule},
        memory::{MemoryStore, TooManyRates},
    },
    tally::Tally,
};

const HOUR: Micros = 3_600 * tidegate_core::SECOND;

/// What all of a limit's bindings share.
pub(crate) struct LimitState {
    pub(crate) spec: Arc<Limit>,
    pub(crate) position: u32,
    /// Its count comes with an Envoy descriptor, and not from the policy.
    pub(crate) is_descriptors_own: bool,
    pub(crate) tally: Arc<Tally>,
    pub(crate) controllers: Arc<Controllers>,
    pub(crate) controls: Arc<LimitControls>,
    pub(crate) memory: Arc<MemoryStore>,
    pub(super) nodes: Option<u64>,
}

impl LimitState {
    /// By the policy, or by an operator.
    #[inline]
    pub(crate) fn is_shadow(&self, now: Micros) -> bool {
        self.spec.shadow || self.controls.is_shadow(now)
    }

    /// Whether it is in a fleet whose nodes each keep their own counters for it.
    pub(crate) fn counts_on_each_node(&self) -> bool {
        self.nodes.is_some() && self.spec.sharing.sync == SyncMode::Local
    }
}

/// Which of a key's counters a binding is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// The rate or the permits that the limit gives the key.
    Own,
    /// A lower rate, kept on this node alone, while the limit warms up or has adapted.
    Throttle(RateScale),
    /// It is full while the key is banned.
    Ban,
    /// It counts the refusals that lead to a ban.
    Strikes,
    /// For CORS preflights, which spend nothing of the key's own counter.
    Preflight,
    /// A breaker has no counter, and its rule is never given to a store.
    Breaker,
}

pub(crate) struct Binding {
    pub(crate) limit: Arc<LimitState>,
    pub(crate) role: Role,
    pub(crate) rule: CounterRule,
    pub(crate) tier: Tier,
    /// Its position among the limit's tiers. An operator's override comes after them all.
    pub(crate) tier_index: u32,
    /// What an operator wrote, if it is their override.
    pub(crate) numbers: Option<Arc<Numbers>>,
    /// Whether a request that it admits may have to wait for its turn.
    pub(crate) may_delay: bool,
    /// The parts of the `RateLimit` headers that never change: the name, and the policy.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) header_labels: OnceLock<[String; 2]>,
    /// One for each [`RateScale`], made when first needed.
    throttles: Box<[OnceLock<Option<Arc<Binding>>>]>,
}

impl Binding {
    pub(super) fn new(
        limit: &Arc<LimitState>,
        role: Role,
        tier: &Tier,
        tier_index: u32,
    ) -> Result<Self, TooManyRates> {
        let (spec, nodes) = (&limit.spec, limit.nodes.unwrap_or(1));
        let is_shared = limit.nodes.is_some()
            && spec.sharing.sync != SyncMode::Local
            && !matches!(role, Role::Throttle(_) | Role::Breaker);
        let shared = is_shared.then(|| shared_rule(spec, role, tier));
        let local = match role {
            // This decides only if an outage has more keys than a node can keep track of.
            Role::Own if shared.as_ref().is_some_and(|shared| shared.is_long) => {
                tier.quota.node_share(nodes * BLIND_PARTS, 0)
            }
            // Each node finds its own limit under `auto`, so that is not divided.
            Role::Own if spec.auto_min().is_some() => {
                tier.quota.node_share(1, spec.sharing.headroom)
            }
            Role::Own => tier.quota.node_share(nodes, spec.sharing.headroom),
            Role::Throttle(scale) => {
                let (times, over) = scale.fraction(spec);
                // The nodes' throttles add up to the lowered rate. One client may well stay on one node.
                let sharers = if spec.key.is_empty() { nodes } else { 1 };
                tier.quota.throttle(times, over * sharers)
            }
            _ => tier.rule.clone(),
        };
        let throttles = if role == Role::Own && spec.is_scaled() { RateScale::COUNT } else { 0 };
        Ok(Self {
            limit: limit.clone(),
            role,
            rule: CounterRule {
                whole: tier.rule.clone(),
                local: limit.memory.register(&local)?.journaled(is_long_lived(role, tier)),
                shared,
            },
            tier: tier.clone(),
            tier_index,
            numbers: None,
            may_delay: tier.may_delay(),
            header_labels: OnceLock::new(),
            throttles: (0..throttles).map(|_| OnceLock::new()).collect(),
        })
    }

    /// The binding for this one's throttle. `None` if the limit has none.
    pub(crate) fn throttled(&self, scale: RateScale) -> Option<&Arc<Self>> {
        let make = || {
            let throttle =
                Self::new(&self.limit, Role::Throttle(scale), &self.tier, self.tier_index).ok()?;
            Some(Arc::new(Self { numbers: self.numbers.clone(), ..throttle }))
        };
        self.throttles.get(scale.index())?.get_or_init(make).as_ref()
    }

    /// For a throttle, the words that follow its limit's allowance.
    pub(crate) fn lowering(&self) -> String {
        let Role::Throttle(scale) = self.role else { return String::new() };
        let (times, over) = scale.fraction(&self.limit.spec);
        let cause = if let RateScale::WarmingUp(_) = scale { "warm_up" } else { "adapt" };
        format!(", lowered to {}% by `{cause}`", 100 * times / over)
    }

    /// Whether a request that it has no room for waits on this node, if the limit has a queue.
    pub(crate) fn is_queued_for(&self) -> bool {
        self.holds_permits()
            || self.limit.spec.is_fair() && matches!(self.role, Role::Own | Role::Throttle(_))
    }

    pub(crate) fn holds_permits(&self) -> bool {
        self.role == Role::Own && self.limit.spec.concurrency().is_some()
    }
}

/// Whether a crash must not forget the counter: it is part of a ban, or its usage can last an hour.
fn is_long_lived(role: Role, Tier { quota, rule }: &Tier) -> bool {
    let (count, period) = (u128::from(quota.rate.count()), u128::from(quota.rate.period()));
    let refills_slowly = u128::from(rule.capacity()) * period >= u128::from(HOUR) * count;
    let is_long = period >= HOUR.into() || rule.is_bucket() && refills_slowly;
    matches!(role, Role::Ban | Role::Strikes) || is_long && !rule.holds_permits()
}

fn shared_rule(limit: &Limit, role: Role, tier: &Tier) -> SharedRule {
    let shards = if role == Role::Own { limit.sharing.shards } else { 1 };
    SharedRule {
        limit: digest(&limit.identity),
        shards: (0..shards).map(|shard| Arc::new(tier.quota.shard(shard, shards))).collect(),
        is_leased: role == Role::Own && limit.sharing.sync == SyncMode::Lease,
        is_long: role == Role::Own
            && tier.quota.rate.period() >= HOUR
            && !tier.rule.holds_permits(),
        has_reserve: limit.reserve.is_some(),
        is_for_everyone: limit.key.is_empty(),
        on_store_error: limit.sharing.on_store_error,
        next_shard: 0.into(),
    }
}
