//! What one key has used, and starting it afresh.

use std::time::Duration;

use super::{Admin, ControlError};
use crate::{
    plan::{Charge, CounterKey, all_counters},
    snapshot::{Allowance, BoundLimit, Effect, Role, Snapshot},
};

/// How much longer than its longest period a limit's counter can matter.
const RESET_MARGIN: Duration = Duration::from_secs(3_600);

/// What a key gets from a limit, and how much of that it has used.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KeyUsage {
    /// What it gets, in words.
    pub allowance: String,
    /// The most that is available at once. `None` if it is unlimited, or the limit is a breaker.
    pub capacity: Option<u64>,
    /// How much of that is in use. Debt counts, so it can be more than the capacity.
    pub used: u64,
    /// How long until none is in use.
    pub reset_after: Duration,
    /// By an operator, or by the limit's `ban`.
    pub banned_for: Option<Duration>,
}

fn limit_of<'a>(snapshot: &'a Snapshot, key: &CounterKey) -> Result<&'a BoundLimit, ControlError> {
    snapshot
        .with_identity(&key.limit.identity)
        .ok_or_else(|| ControlError::UnknownLimit(key.limit().into()))
}

impl Admin<'_> {
    /// Reads a key's counter, and changes nothing.
    pub async fn look_up(self, key: &CounterKey) -> Result<KeyUsage, ControlError> {
        let (node, now) = (&self.0.node, self.0.node.clock().now());
        let snapshot = node.snapshot.load_full();
        let limit = limit_of(&snapshot, key)?;
        let spec = &limit.state.spec;
        let controls = limit.state.controls.of_key(&key.bytes, now).unwrap_or_default();
        let banned_for = controls.banned_until.map(|until| Duration::from_micros(until - now));
        let mut usage = KeyUsage { banned_for, ..KeyUsage::default() };

        let by_override = key.by_override.filter(|&at| at < spec.overrides.len());
        let allowance = limit.allowance_from_operator(&controls);
        let Allowance::Limited(binding) =
            allowance.unwrap_or(limit.allowance_from_policy(by_override))
        else {
            return Ok(KeyUsage { allowance: "unlimited".into(), ..usage });
        };
        usage.allowance = spec.allowance(&binding.tier);
        if binding.role == Role::Breaker {
            return Ok(usage);
        }

        let own = Charge::new(binding.clone(), limit.store_key(&key.bytes), 0);
        for outcome in node.store.peek(own.for_store()).await? {
            usage.used += outcome.used();
            usage.reset_after = usage.reset_after.max(Duration::from_micros(outcome.reset_after()));
        }
        usage.capacity = Some(binding.tier.rule.capacity());
        if let Some(min) = spec.auto_min() {
            let mut auto = limit.state.controllers.copy_auto(own.key.fingerprint);
            usage.capacity = Some(auto.in_force(min, binding.tier.rule.capacity(), now));
        }
        let throttle =
            limit.state.controllers.scale(spec, now).and_then(|scale| binding.throttled(scale));
        for counter in all_counters(limit, &key.bytes) {
            if counter.binding.role == Role::Ban {
                for outcome in
                    node.store.peek(counter.for_store()).await?.iter().filter(|ban| ban.used() > 0)
                {
                    usage.banned_for =
                        usage.banned_for.max(Some(Duration::from_micros(outcome.reset_after())));
                }
            } else if let Some(throttle) = throttle.filter(|_| counter.awaits_scale) {
                usage.allowance += &throttle.lowering();
                for outcome in node.store.peek(counter.under(throttle.clone()).for_store()).await? {
                    let remaining = outcome
                        .remaining()
                        .min(binding.tier.rule.capacity().saturating_sub(usage.used));
                    usage.capacity = Some(outcome.capacity());
                    usage.used = outcome.capacity().saturating_sub(remaining);
                }
            }
        }
        Ok(usage)
    }

    /// Forgets what a key has used, and any ban that the limit itself gave it. An operator's ban stays.
    pub async fn reset(self, key: &CounterKey) -> Result<(), ControlError> {
        let snapshot = self.0.node.snapshot.load_full();
        let limit = limit_of(&snapshot, key)?;
        self.clear(all_counters(limit, &key.bytes)).await?;
        // The other nodes clear their own counters when they next see the key, for as long as those can last.
        if limit.state.counts_on_each_node() {
            let bindings = limit.tiers.iter().chain(limit.ban.iter().flatten());
            let longest =
                bindings.map(|binding| binding.tier.quota.rate.period()).max().unwrap_or(0);
            self.set_control(key, Effect::Reset, Duration::from_micros(longest) + RESET_MARGIN)
                .await?;
        }
        Ok(())
    }

    /// Ends a ban that the limit itself gave a key, and forgets its strikes. What it has used stays used,
    /// except under `sync: local`, where only a [reset](Self::reset) reaches the other nodes.
    pub async fn unban(self, key: &CounterKey) -> Result<(), ControlError> {
        let snapshot = self.0.node.snapshot.load_full();
        let limit = limit_of(&snapshot, key)?;
        if limit.state.counts_on_each_node() {
            return self.reset(key).await;
        }
        let mut counters = all_counters(limit, &key.bytes);
        counters.retain(|counter| matches!(counter.binding.role, Role::Ban | Role::Strikes));
        self.clear(counters).await
    }

    async fn clear(self, counters: Vec<Charge<'_>>) -> Result<(), ControlError> {
        for counter in counters {
            self.0.node.store.clear(counter.for_store()).await?;
            self.0.node.queues.wake_head(counter.key.fingerprint);
        }
        Ok(())
    }
}
