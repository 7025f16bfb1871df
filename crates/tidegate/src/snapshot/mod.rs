//! The policy in force, with each limit bound to its counters, controllers and metrics.
//!
//! A snapshot never changes. A reload, or a change in the size of the fleet, builds a new one.

mod binding;
mod controls;
mod key_ids;
mod limit;

use std::{borrow::Cow, sync::Arc};

use foldhash::HashMap;

use crate::{
    Clock, Policy,
    controller::{Controllers, Reports},
    store::memory::{MemoryStore, TooManyRates},
};
pub(crate) use binding::{Binding, LimitState, Role};
pub use controls::{Control, Effect};
pub(crate) use controls::{Controls, KeyControls, MAX_CONTROLS, Numbers};
pub(crate) use key_ids::KeyIds;
pub(crate) use limit::{Allowance, BoundLimit};

/// What all of an engine's snapshots share.
pub(crate) struct Environment {
    pub(crate) memory: Arc<MemoryStore>,
    pub(crate) clock: Clock,
    /// Of the fingerprints. It is saved with the counters.
    pub(crate) seed: [u8; 32],
    pub(crate) reports: Arc<Reports>,
    pub(crate) controls: Controls,
    pub(crate) key_ids: Arc<KeyIds>,
}

pub(crate) struct Snapshot {
    pub(crate) policy: Arc<Policy>,
    /// One for each of the policy's limits.
    pub(crate) limits: Vec<BoundLimit>,
    /// The limits that a request with a rejected credential might have matched, had it been accepted.
    pub(crate) matched_by_credential: Vec<u32>,
    pub(crate) key_ids: Arc<KeyIds>,
    /// The size of the fleet that this node's shares were worked out for. `None` without a fleet.
    pub(crate) nodes: Option<u64>,
    /// The names of the limits that have been renamed, by their former names.
    pub(crate) renamed: HashMap<String, String>,
    by_identity: HashMap<Arc<[u8]>, u32>,
}

impl Snapshot {
    pub(crate) fn new(
        policy: Arc<Policy>,
        environment: &Environment,
        nodes: Option<u64>,
        old: Option<&Self>,
    ) -> Result<Self, TooManyRates> {
        let written = policy.written_limits().len();
        // Descriptors' own limits are reported as one.
        let descriptors =
            old.and_then(|old| old.limits.last()).map(|last| last.state.tally.clone());
        let descriptors = descriptors.unwrap_or_default();
        let mut limits = Vec::with_capacity(policy.limits.len());
        for (position, spec) in (0..).zip(&policy.limits) {
            let is_descriptors_own = position as usize >= written;
            let tally = if is_descriptors_own {
                descriptors.clone()
            } else {
                let namesake = old.and_then(|old| old.named(&spec.name));
                namesake.map(|namesake| namesake.state.tally.clone()).unwrap_or_default()
            };
            let controllers = match old.and_then(|old| old.with_identity(&spec.identity)) {
                Some(earlier) => earlier.state.controllers.clone(),
                None => Arc::new(Controllers::new(
                    environment.clock.clone(),
                    environment.reports.clone(),
                )),
            };
            let state = LimitState {
                spec: spec.clone(),
                position,
                is_descriptors_own,
                tally,
                controllers,
                controls: if is_descriptors_own {
                    Arc::default()
                } else {
                    environment.controls.of_limit(spec.stored_name())
                },
                memory: environment.memory.clone(),
                nodes,
            };
            limits.push(BoundLimit::new(state, &environment.seed)?);
        }
        let positions = || (0..).zip(&policy.limits);
        Ok(Self {
            limits,
            renamed: (policy.limits.iter())
                .filter(|limit| limit.stored_name() != limit.name)
                .map(|limit| (limit.stored_name().into(), limit.name.clone()))
                .collect(),
            by_identity: positions().map(|(at, limit)| (limit.identity.clone(), at)).collect(),
            matched_by_credential: positions()
                .filter(|(_, limit)| limit.is_matched_by_credential(&policy.attributes))
                .map(|(at, _)| at)
                .collect(),
            key_ids: environment.key_ids.clone(),
            nodes,
            policy,
        })
    }

    #[inline]
    pub(crate) fn limit(&self, position: u32) -> &BoundLimit {
        &self.limits[position as usize]
    }

    pub(crate) fn named(&self, name: &str) -> Option<&BoundLimit> {
        Some(self.limit(*self.policy.position_of(name).ok()?))
    }

    /// The limit that counts on the same counters as one of an earlier policy did.
    pub(crate) fn with_identity(&self, identity: &[u8]) -> Option<&BoundLimit> {
        Some(self.limit(*self.by_identity.get(identity)?))
    }

    /// The binding that now holds for a counter that was charged under `old`. `None` if its limit is gone.
    pub(crate) fn rebind<'a>(&'a self, old: &'a Arc<Binding>) -> Option<Cow<'a, Arc<Binding>>> {
        let same_place = self.limits.get(old.limit.position as usize);
        if same_place.is_some_and(|limit| Arc::ptr_eq(&limit.state, &old.limit)) {
            return Some(Cow::Borrowed(old));
        }
        let limit = self.with_identity(&old.limit.spec.identity)?;
        let own = || limit.tier_or_first(old.tier_index, old.numbers.as_ref());
        let new = match old.role {
            Role::Own | Role::Breaker => Some(own()),
            Role::Throttle(scale) => Some(Cow::Owned(own().throttled(scale)?.clone())),
            Role::Ban => limit.ban.as_ref().map(|[ban, _]| Cow::Borrowed(ban)),
            Role::Strikes => limit.ban.as_ref().map(|[_, strikes]| Cow::Borrowed(strikes)),
            Role::Preflight => limit.preflight.as_ref().map(Cow::Borrowed),
        }?;
        // A counter on this node and one in the fleet are not the same, and a charge has the key for only one.
        (new.rule.shared.is_some() == old.rule.shared.is_some()).then_some(new)
    }
}
