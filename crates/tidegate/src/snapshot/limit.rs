//! All the bindings of one limit.

use std::{borrow::Cow, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;
use tidegate_core::{Quota, SECOND};

use super::{Binding, KeyControls, LimitState, MAX_CONTROLS, Numbers, Role};
use crate::{
    key::digest,
    policy::limit::{Kind, Tier},
    store::{
        StoreKey,
        memory::{Fingerprint, Fingerprinter, TooManyRates},
    },
};

/// What a limit gives one key.
#[derive(Clone)]
pub(crate) enum Allowance<'a> {
    Limited(Cow<'a, Arc<Binding>>),
    Unlimited,
}

pub(crate) struct BoundLimit {
    pub(crate) state: Arc<LimitState>,
    /// The limit's own numbers come first, so there is always one.
    pub(crate) tiers: Vec<Arc<Binding>>,
    /// The ban's counter, and then the one for strikes.
    pub(crate) ban: Option<[Arc<Binding>; 2]>,
    pub(crate) preflight: Option<Arc<Binding>>,
    /// [`Limit::needs_admission`](crate::policy::limit::Limit::needs_admission), which every request asks.
    pub(crate) needs_admission: bool,
    overrides: Mutex<HashMap<Arc<Numbers>, Option<Allowance<'static>>>>,
    fingerprinter: Fingerprinter,
    of_no_key: Fingerprint,
    /// The fleet names counters by their digest, and a request that waits for a permit looks for an override by it.
    needs_digest: bool,
}

impl BoundLimit {
    pub(super) fn new(state: LimitState, seed: &[u8; 32]) -> Result<Self, TooManyRates> {
        let state = Arc::new(state);
        let spec = &state.spec;
        let bind = |role, tier, index| Binding::new(&state, role, tier, index).map(Arc::new);
        let no_counter;
        let tiers = if let Kind::Breaker(_) = spec.kind {
            no_counter = Tier::of_valid(Quota::tally(1, SECOND));
            vec![bind(Role::Breaker, &no_counter, 0)?]
        } else {
            (0..)
                .zip(&spec.tiers)
                .map(|(index, tier)| bind(Role::Own, tier, index))
                .collect::<Result<_, _>>()?
        };
        let ban = match &spec.ban {
            Some(ban) => {
                Some([bind(Role::Ban, &ban.duration, 0)?, bind(Role::Strikes, &ban.strikes, 0)?])
            }
            None => None,
        };
        let preflight =
            spec.preflight.as_ref().map(|tier| bind(Role::Preflight, tier, 0)).transpose()?;

        // Saved counters are found by these fingerprints, so the way to them must never change.
        let seeds: [u8; 32] = digest(&[&seed[..], spec.identity_in_memory()].concat());
        let fingerprinter = Fingerprinter::new(std::array::from_fn(|nth| {
            u64::from_le_bytes(seeds.as_chunks().0[nth])
        }));
        Ok(Self {
            needs_digest: tiers[0].rule.shared.is_some() || spec.queue.is_some(),
            needs_admission: spec.needs_admission(),
            tiers,
            ban,
            preflight,
            overrides: Mutex::default(),
            of_no_key: fingerprinter.of(&[]),
            fingerprinter,
            state,
        })
    }

    pub(crate) fn fingerprint(&self, bytes: &[u8]) -> Fingerprint {
        self.fingerprinter.of(bytes)
    }

    /// What the stores call the counter of a key.
    #[inline(always)]
    pub(crate) fn store_key(&self, key: &[u8]) -> StoreKey {
        let fingerprint = if key.is_empty() { self.of_no_key } else { self.fingerprinter.of(key) };
        // The counter is on its way from memory while the rest is planned.
        self.state.memory.prefetch(fingerprint);
        StoreKey { fingerprint, digest: if self.needs_digest { digest(key) } else { [0; 16] } }
    }

    /// What the policy gives a key that falls under the override at this position, or under none.
    #[inline]
    pub(crate) fn allowance_from_policy(&self, by_override: Option<usize>) -> Allowance<'_> {
        match by_override.map_or(Some(0), |at| self.state.spec.overrides[at].tier) {
            Some(tier) => Allowance::Limited(Cow::Borrowed(&self.tiers[tier])),
            None => Allowance::Unlimited,
        }
    }

    /// What an operator has given a key in place of that, if anything.
    pub(crate) fn allowance_from_operator(
        &self,
        controls: &KeyControls,
    ) -> Option<Allowance<'static>> {
        self.bind_override(&controls.numbers.as_ref()?.0)
    }

    /// Binds each set of numbers once. `None` if they do not suit the limit, as may happen after a reload.
    fn bind_override(&self, numbers: &Arc<Numbers>) -> Option<Allowance<'static>> {
        let bind = || {
            let Some(tier) = self.state.spec.tier_for(numbers).ok()? else {
                return Some(Allowance::Unlimited);
            };
            let mut binding =
                Binding::new(&self.state, Role::Own, &tier, self.tiers.len() as u32).ok()?;
            binding.numbers = Some(numbers.clone());
            Some(Allowance::Limited(Cow::Owned(Arc::new(binding))))
        };
        let mut overrides = self.overrides.lock();
        if overrides.len() > MAX_CONTROLS {
            overrides.clear();
        }
        overrides.entry(numbers.clone()).or_insert_with(bind).clone()
    }

    /// The binding for a charge that was made earlier, perhaps under another policy.
    pub(crate) fn tier_or_first(
        &self,
        index: u32,
        numbers: Option<&Arc<Numbers>>,
    ) -> Cow<'_, Arc<Binding>> {
        match numbers.and_then(|numbers| self.bind_override(numbers)) {
            Some(Allowance::Limited(binding)) => binding,
            _ => Cow::Borrowed(self.tiers.get(index as usize).unwrap_or(&self.tiers[0])),
        }
    }
}
