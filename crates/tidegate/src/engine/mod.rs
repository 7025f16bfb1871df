//! Attributes → charges → store → decision.
//!
//! A request is first *planned*, which reads only the policy and is the one step that can fail.
//! Then its charges go to the store together, and the outcomes become the [`Decision`].

pub(crate) mod decision;
mod explain;
mod plan;

use std::{
    fmt,
    hash::RandomState,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::{ArcSwap, Guard};
use tidegate_core::Micros;

use crate::{
    Clock, MemoryUsage, Policy, Request, RequestError, TooManyRates,
    policy::{attributes::Source, limit::Limit},
    store::memory::{Charge, DEFAULT_MAX_MEMORY, Fingerprinter, KnownRule, MemoryStore},
};
use decision::Applied;
pub use decision::Decision;
pub use explain::{Explanation, LimitExplanation};
use plan::Plan;

/// Enforces a [`Policy`]. A request is charged to every limit that applies, or to none.
///
/// ```
/// use tidegate::{Engine, Request};
///
/// let engine = Engine::new("
///     limits:
///       - {name: per-user, key: user, rate: 2/min}
///       - {name: total, rate: 1000/s}
/// ".parse()?)?;
///
/// let alice = Request::new().with("user", "alice");
/// assert_eq!(engine.check(&alice)?.remaining(), Some(1));
/// assert!(engine.check(&alice)?.is_allowed());
///
/// let refused = engine.check(&alice)?;
/// assert_eq!((refused.status(), refused.limit()), (429, Some("per-user")));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Share it between threads by reference or in an `Arc`.
pub struct Engine {
    loaded: ArcSwap<Loaded>,
    store: MemoryStore,
    secret: RandomState,
    clock: Clock,
}

/// A policy, tied to a store.
pub(crate) struct Loaded {
    pub(crate) policy: Arc<Policy>,
    /// One for each limit.
    counters: Vec<Counters>,
    #[cfg(feature = "http")]
    pub(crate) labels: Vec<crate::http::Labels>,
}

/// How one limit's counters are found in the store.
struct Counters {
    fingerprinter: Fingerprinter,
    /// One for each tier.
    rules: Vec<KnownRule>,
    shadow_refusals: AtomicU64,
}

impl Loaded {
    fn new(
        policy: Policy,
        store: &MemoryStore,
        secret: &RandomState,
    ) -> Result<Self, TooManyRates> {
        let counters = |limit: &Limit| {
            Ok(Counters {
                fingerprinter: Fingerprinter::new(secret, &limit.identity),
                rules: limit
                    .tiers
                    .iter()
                    .map(|tier| store.register(&tier.rule))
                    .collect::<Result<_, _>>()?,
                shadow_refusals: 0.into(),
            })
        };
        Ok(Self {
            counters: policy.limits.iter().map(counters).collect::<Result<_, _>>()?,
            #[cfg(feature = "http")]
            labels: policy.limits.iter().map(crate::http::Labels::new).collect(),
            policy: Arc::new(policy),
        })
    }
}

impl Engine {
    /// An engine on the system clock, with up to 1 GiB of counters in memory.
    pub fn new(policy: Policy) -> Result<Self, TooManyRates> {
        Self::builder(policy).build()
    }

    /// For another memory cap or a test clock.
    pub fn builder(policy: Policy) -> EngineBuilder {
        EngineBuilder { policy, max_memory: DEFAULT_MAX_MEMORY, clock: None }
    }

    /// Decides a request, and charges it if it is allowed.
    pub fn check(&self, request: &Request<'_>) -> Result<Decision, RequestError> {
        self.decide(request)
    }

    /// Decides each request on its own, in order. If one is malformed, none is charged, and the
    /// error comes with its position.
    pub fn check_each(
        &self,
        requests: &[Request<'_>],
    ) -> Result<Vec<Decision>, (usize, RequestError)> {
        let (loaded, now) = (self.loaded.load_full(), self.clock.now());
        let mut plans: Vec<Plan> = requests.iter().map(|_| Plan::default()).collect();
        for (position, (request, plan)) in requests.iter().zip(&mut plans).enumerate() {
            loaded.plan(request, now, plan).map_err(|error| (position, error))?;
        }
        Ok(plans
            .iter()
            .map(|plan| self.charge(Guard::from_inner(loaded.clone()), plan, now))
            .collect())
    }

    #[inline]
    pub(crate) fn decide(&self, source: &impl Source) -> Result<Decision, RequestError> {
        let (loaded, now) = (self.loaded.load(), self.clock.now());
        let mut plan = Plan::default();
        loaded.plan(source, now, &mut plan)?;
        Ok(self.charge(loaded, &plan, now))
    }

    fn charge(&self, loaded: Guard<Arc<Loaded>>, plan: &Plan, now: Micros) -> Decision {
        plan.charges.iter().for_each(|planned| self.store.prefetch(planned.key));
        let mut decision = Decision::new(loaded, now, plan.denial);
        let Loaded { policy, counters, .. } = &**decision.loaded;
        let is_shadow = |limit: u32| policy.limits[limit as usize].shadow;
        let charges = plan.charges.iter().map(|planned| Charge {
            key: planned.key,
            rule: &counters[planned.limit as usize].rules[planned.tier as usize],
            cost: planned.cost,
            shadow: is_shadow(planned.limit),
        });
        self.store.charge_all(charges, now, |position, outcome| {
            let plan::Planned { limit, tier, .. } = plan.charges[position];
            if !is_shadow(limit) {
                decision.applied.push(Applied { limit, tier, outcome });
            } else if !outcome.fits() {
                counters[limit as usize].shadow_refusals.fetch_add(1, Relaxed);
            }
        });
        decision.conclude();
        decision
    }

    /// Puts a new policy in force. Nothing is refilled: a key keeps what it has used for as long as
    /// the limit's name, key and algorithm, and a window's period, stay the same.
    ///
    /// ```
    /// # use tidegate::{Engine, Request};
    /// let engine = Engine::new("limits: [{name: exports, rate: 1/h}]".parse()?)?;
    /// assert!(engine.check(&Request::new())?.is_allowed());
    ///
    /// engine.reload("limits: [{name: exports, rate: 2/h}]".parse()?)?;
    /// assert!(engine.check(&Request::new())?.is_allowed());
    /// assert!(!engine.check(&Request::new())?.is_allowed());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn reload(&self, policy: Policy) -> Result<(), TooManyRates> {
        #[cfg(feature = "jwt")]
        if let (Some(new), Some(old)) =
            (&policy.attributes.verifier, &self.policy().attributes.verifier)
        {
            new.inherit(old);
        }
        self.loaded.store(Arc::new(Loaded::new(policy, &self.store, &self.secret)?));
        Ok(())
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.loaded.load().policy.clone()
    }

    /// How many requests each shadow limit would have refused since the last call or reload.
    pub fn take_shadow_refusals(&self) -> Vec<(String, u64)> {
        let loaded = self.loaded.load();
        let counts =
            loaded.counters.iter().map(|counters| counters.shadow_refusals.swap(0, Relaxed));
        let named = loaded.policy.limit_names().zip(counts).filter(|(_, count)| *count > 0);
        named.map(|(name, count)| (name.to_owned(), count)).collect()
    }

    /// Reclaims some idle counters. Requests do this as they pass, so calling it ten times a second
    /// matters only for getting memory back while there are none.
    pub fn reclaim(&self) {
        self.store.sweep_if_due(self.clock.now());
    }

    /// How many counters are held, and in how much memory.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.store.usage()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Engine").field("policy", &self.policy()).finish_non_exhaustive()
    }
}

/// The settings of an [`Engine`].
#[derive(Debug)]
#[must_use]
pub struct EngineBuilder {
    policy: Policy,
    max_memory: usize,
    clock: Option<Clock>,
}

impl EngineBuilder {
    /// The cap on the counters' memory, in bytes. Default: 1 GiB; at least 1 MiB. At the cap, the
    /// least used counters make way for new ones.
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.max_memory = bytes;
        self
    }

    /// Reads the time from a [`ManualClock`](crate::ManualClock).
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = Some(clock.into());
        self
    }

    /// Builds the engine.
    pub fn build(self) -> Result<Engine, TooManyRates> {
        let (store, secret) = (MemoryStore::new(self.max_memory), RandomState::new());
        let loaded = ArcSwap::from_pointee(Loaded::new(self.policy, &store, &secret)?);
        Ok(Engine { loaded, store, secret, clock: self.clock.unwrap_or_default() })
    }
}
