//! One key of one limit: who it is, where it stands, and starting it afresh.

use std::{sync::Arc, time::Duration};

use tidegate_core::MAX_TIME;

use super::{ControlError, Effect, Imposed, KeyIds};
use crate::{
    Engine,
    engine::{
        Loaded,
        plan::{Keying, Planned, Role, first_override},
        stores::Stores,
    },
    key::{Parts, digest},
    policy::{
        attributes::View,
        limit::{Kind, Limit},
        spec::OnMissing,
    },
    store::memory::Amendment,
};

/// A longer key is not kept by whoever samples keys.
const LONGEST_KEPT: usize = 4 << 10;

/// One key of one limit. `Debug` and [`shown`](Self::shown) give away no credential.
#[derive(Clone)]
pub struct CounterKey {
    pub(super) limit: String,
    identity: Arc<[u8]>,
    pub(super) bytes: Box<[u8]>,
    /// The override of the policy that it fell under.
    special: Option<usize>,
    pub(super) shown: String,
    holds_permits: bool,
    ids: Arc<KeyIds>,
}

/// Where a key stands.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KeyStanding {
    /// What it gets, in words.
    pub allowance: String,
    /// The most that is available at once. `None` if it is unlimited, or the limit is a breaker.
    pub capacity: Option<u64>,
    /// How much of that is in use. Debt counts, so it can be more than all.
    pub used: u64,
    /// How much more it could be charged now, counting room in a queue.
    pub room: u64,
    /// Until it is whole again.
    pub reset_after: Duration,
    /// By an operator, or by the limit's `ban`.
    pub banned_for: Option<Duration>,
}

impl CounterKey {
    /// The limit's name.
    pub fn limit(&self) -> &str {
        &self.limit
    }

    /// For people: `user=ann`. Empty for a shared counter.
    pub fn shown(&self) -> &str {
        &self.shown
    }

    /// Names it on every node, without its text. Nobody can work the key out from it.
    pub fn id(&self) -> String {
        self.ids.of(self.digest())
    }

    /// What the stores know it by. A guess at the key can be checked against this, so it is never shown.
    pub(super) fn digest(&self) -> u128 {
        u128::from_be_bytes(digest(&self.bytes))
    }

    /// Whether what it has used is requests in flight, which a [reset](Engine::reset) would lose count of.
    pub fn holds_permits(&self) -> bool {
        self.holds_permits
    }

    /// Whether it is small enough to keep many of.
    pub fn is_small(&self) -> bool {
        self.bytes.len() <= LONGEST_KEPT
    }

    fn position(&self, loaded: &Loaded) -> Result<u32, ControlError> {
        loaded
            .by_identity
            .get(&self.identity)
            .copied()
            .ok_or_else(|| ControlError::UnknownLimit(self.limit.clone()))
    }
}

impl PartialEq for CounterKey {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes && self.identity == other.identity
    }
}

impl std::fmt::Debug for CounterKey {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("CounterKey").field(&self.limit).field(&self.shown).finish()
    }
}

impl Loaded {
    /// `None` if a part of the key is absent, and the limit does not count such requests.
    pub(in crate::engine) fn key_of(
        &self,
        position: u32,
        view: &View<'_>,
        keying: Keying,
    ) -> Option<CounterKey> {
        let limit = self.policy.written_limits().get(position as usize)?;
        let (mut key, mut shown) = (Parts::default(), String::new());
        match self.write_key(limit, view, keying, &mut key) {
            Ok(()) => shown = self.show_key(limit, view, keying, true),
            Err(_) if limit.on_missing == OnMissing::Shared => key.0.clear(),
            Err(_) => return None,
        }
        let mut key = CounterKey {
            limit: limit.name.clone(),
            identity: limit.identity.clone(),
            bytes: key.0[..].into(),
            special: first_override(limit, view),
            shown,
            holds_permits: matches!(limit.kind, Kind::Concurrency(_)),
            ids: self.key_ids.clone(),
        };
        // The start of the id tells apart keys that are cut short alike.
        if let Some(cut) = key.shown.rfind('…') {
            key.shown.insert_str(cut + '…'.len_utf8(), &key.id()[..4]);
        }
        Some(key)
    }

    pub(in crate::engine) fn show_key(
        &self,
        limit: &Limit,
        view: &View<'_>,
        keying: Keying,
        hides_secrets: bool,
    ) -> String {
        let attributes = &self.policy.attributes;
        let present = attributes.show_key(&limit.key, view, hides_secrets);
        let stand_in = match keying {
            _ if !limit.key.iter().any(|read| view.is_rejected(read)) => return present,
            Keying::ByAddress(Some(ip)) => {
                format!("ip={} with a rejected credential", attributes.show_address(ip))
            }
            _ => "all rejected credentials".to_owned(),
        };
        if present.is_empty() { stand_in } else { format!("{present}, {stand_in}") }
    }

    fn counts_on_each_node(&self, position: u32) -> bool {
        self.nodes.is_some()
            && self.policy.limits[position as usize].sharing.sync
                == crate::policy::spec::SyncMode::Local
    }

    /// Every counter that a key has in a limit, in any tier.
    pub(in crate::engine) fn counters_of(&self, position: u32, own_key: &[u8]) -> Vec<Planned> {
        let (mut counters, mut key) = (Vec::new(), Parts(own_key.into()));
        for tier in 0..self.policy.limits[position as usize].tiers.len() {
            self.each_counter(position, tier, &mut key, 0, |planned| counters.push(planned));
        }
        if self.policy.limits[position as usize].preflight.is_some() {
            counters.push(self.preflight_counter(position, own_key));
        }
        counters
    }
}

impl Engine {
    /// Reads a key's counter, and changes nothing.
    pub async fn look_up(&self, key: &CounterKey) -> Result<KeyStanding, ControlError> {
        let (loaded, now) = self.stores.current();
        let (loaded, stores): (Arc<Loaded>, &Stores) =
            (arc_swap::Guard::into_inner(loaded), &self.stores);
        let position = key.position(&loaded)?;
        let limit = &loaded.policy.limits[position as usize];
        let mut tier = key
            .special
            .and_then(|at| limit.overrides.get(at))
            .map_or(Some(0), |special| special.tier);
        let mut standing = KeyStanding::default();
        let imposed = loaded.counters[position as usize].imposed.get(&digest(&key.bytes));
        if let Some(Imposed { banned_until, tier: special, .. }) = imposed {
            standing.banned_for =
                banned_until.map(|until| Duration::from_micros(until.saturating_sub(now)));
            tier = special.unwrap_or(tier);
        }
        let Some(tier) = tier else {
            return Ok(KeyStanding { allowance: "unlimited".into(), room: u64::MAX, ..standing });
        };
        standing.allowance = limit.allowance(tier);
        let own = loaded.planned(position, tier, Role::Own, &key.bytes, 0);
        if let Kind::Breaker(_) = limit.kind {
            let is_open = loaded.live(&own).open_breakers(Some(own.key)) > 0;
            return Ok(KeyStanding { room: if is_open { 0 } else { u64::MAX }, ..standing });
        }

        let ban = loaded
            .counters_of(position, &key.bytes)
            .into_iter()
            .find(|counter| counter.role == Role::Ban);
        for planned in std::iter::once(own).chain(ban) {
            let homes = loaded.homes(&planned);
            for &home in &homes[..if planned.role == Role::Ban { 1 } else { homes.len() }] {
                let nothing = Amendment::Refund { amount: 0, receipt: MAX_TIME };
                let outcome = stores
                    .amend(&loaded, &planned, home, nothing)
                    .await
                    .ok_or(ControlError::StoreFailed)?;
                let reset_after = Duration::from_micros(outcome.reset_after());
                if planned.role == Role::Own {
                    standing.used += outcome.used();
                    standing.reset_after = standing.reset_after.max(reset_after);
                } else if outcome.used() > 0 {
                    standing.banned_for = standing.banned_for.max(Some(reset_after));
                }
            }
        }
        let rule = &limit.tiers[tier].rule;
        Ok(KeyStanding {
            capacity: Some(rule.capacity()),
            room: rule.most_at_once().saturating_sub(standing.used),
            ..standing
        })
    }

    /// Forgets what a key has used, and any ban that the limit itself gave it. An operator's ban stays.
    pub async fn reset(&self, key: &CounterKey) -> Result<(), ControlError> {
        let loaded = arc_swap::Guard::into_inner(self.stores.current().0);
        let position = key.position(&loaded)?;
        self.clear(&loaded, loaded.counters_of(position, &key.bytes)).await?;
        // The other nodes' own counters are cleared when they next see the key, for as long as those can last.
        let limit = &loaded.policy.limits[position as usize];
        if loaded.counts_on_each_node(position) {
            let lasts = limit.rules().map(|tier| tier.quota.rate.period()).max().unwrap_or(0);
            self.impose(
                key,
                Effect::Reset,
                Duration::from_micros(lasts) + Duration::from_secs(3_600),
            )
            .await?;
        }
        Ok(())
    }

    /// Ends a ban that the limit itself gave a key, and forgets its strikes. What it has used stays used,
    /// except under `sync: local`, where only a [reset](Self::reset) reaches the other nodes.
    pub async fn pardon(&self, key: &CounterKey) -> Result<(), ControlError> {
        let loaded = arc_swap::Guard::into_inner(self.stores.current().0);
        let position = key.position(&loaded)?;
        if loaded.counts_on_each_node(position) {
            return self.reset(key).await;
        }
        let mut counters = loaded.counters_of(position, &key.bytes);
        counters.retain(|counter| matches!(counter.role, Role::Ban | Role::Strikes));
        self.clear(&loaded, counters).await
    }

    async fn clear(&self, loaded: &Loaded, counters: Vec<Planned>) -> Result<(), ControlError> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.stores.redis {
            for home in counters.iter().flat_map(|planned| loaded.homes(planned)) {
                if let crate::engine::stores::Home::Redis(id) = home {
                    redis.delete_counter(id).await.map_err(|_| ControlError::StoreFailed)?;
                }
            }
        }
        loaded.clear_here(counters, self.stores.clock.now());
        Ok(())
    }
}
