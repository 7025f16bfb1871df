//! Attributes → charges → store → decision.
//!
//! A request is first *planned*, which reads only the policy and is the one step that can fail.
//! Then its charges go to the store together, and the outcomes become the [`Decision`].

mod builder;
pub(crate) mod decision;
mod explain;
#[cfg(feature = "redis")]
mod fleet;
mod loaded;
mod pending;
mod plan;

use std::{
    fmt,
    hash::RandomState,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tidegate_core::Micros;

use crate::{
    Clock, MemoryUsage, Policy, Request, RequestError, policy::attributes::Source,
    store::memory::MemoryStore,
};
pub use builder::{EngineBuilder, EngineError};
pub use decision::Decision;
pub use explain::{Explanation, LimitExplanation};
use loaded::Loaded;
pub use pending::Pending;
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
    /// Held while `loaded` is replaced, so that a change of the fleet cannot undo a reload.
    reloading: Mutex<()>,
    memory: Arc<MemoryStore>,
    secret: RandomState,
    clock: Clock,
    #[cfg(feature = "redis")]
    fleet: Option<(Arc<fleet::Fleet>, crate::store::redis::Membership)>,
}

impl Engine {
    /// An engine on the system clock, with up to 1 GiB of counters in memory.
    pub fn new(policy: Policy) -> Result<Self, EngineError> {
        Self::builder(policy).build()
    }

    /// For Redis, another memory cap or a test clock.
    pub fn builder(policy: Policy) -> EngineBuilder {
        EngineBuilder::new(policy)
    }

    /// Decides a request, and charges it if it is allowed. With Redis it may block this thread for a
    /// round trip, so in async code use [`submit`](Self::submit).
    pub fn check(&self, request: &Request<'_>) -> Result<Decision, RequestError> {
        self.submit_from(request).map(Pending::wait)
    }

    /// As [`check`](Self::check), but never blocks: `engine.submit(&request)?.await`.
    pub fn submit(&self, request: &Request<'_>) -> Result<Pending, RequestError> {
        self.submit_from(request)
    }

    /// Submits each request on its own, in order. If one is malformed, none is charged, and the
    /// error comes with its position.
    pub fn submit_each(
        &self,
        requests: &[Request<'_>],
    ) -> Result<Vec<Pending>, (usize, RequestError)> {
        let (loaded, now) = (Guard::into_inner(self.current()), self.clock.now());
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
    pub(crate) fn submit_from(&self, source: &impl Source) -> Result<Pending, RequestError> {
        let (loaded, now) = (self.current(), self.clock.now());
        let mut plan = Plan::default();
        loaded.plan(source, now, &mut plan)?;
        Ok(self.charge(loaded, &plan, now))
    }

    #[inline]
    fn charge(&self, loaded: Guard<Arc<Loaded>>, plan: &Plan, now: Micros) -> Pending {
        #[cfg(feature = "redis")]
        if let Some((fleet, _)) = &self.fleet {
            return fleet.submit(Guard::into_inner(loaded), plan, now);
        }
        plan.charges.iter().for_each(|planned| self.memory.prefetch(planned.key));
        let mut outcomes = smallvec::SmallVec::<[_; 4]>::new();
        let charges = plan.charges.iter().map(|planned| loaded.charge(planned));
        self.memory.decide_all(charges, now, true, |_, outcome| outcomes.push(outcome));

        let mut decision = Decision::new(loaded, now, plan.denial);
        plan.charges
            .iter()
            .zip(&outcomes)
            .for_each(|(planned, outcome)| decision.record(planned, *outcome));
        decision.conclude();
        Pending::ready(decision)
    }

    /// The policy in force, with each node's share worked out for the fleet as it now is.
    #[inline]
    fn current(&self) -> Guard<Arc<Loaded>> {
        let loaded = self.loaded.load();
        if loaded.nodes != self.nodes()
            && let Some(_alone) = self.reloading.try_lock()
        {
            // If there is no room for more rates, the old shares stay.
            let _ = self.install(self.policy());
            return self.loaded.load();
        }
        loaded
    }

    fn install(&self, policy: Arc<Policy>) -> Result<(), EngineError> {
        self.loaded.store(Arc::new(Loaded::new(policy, &self.memory, &self.secret, self.nodes())?));
        Ok(())
    }

    /// The last known number of live nodes in the fleet, this one included. `None` without Redis.
    #[inline]
    pub fn nodes(&self) -> Option<u64> {
        #[cfg(feature = "redis")]
        return self.fleet.as_ref().map(|(fleet, _)| fleet.redis.nodes());
        #[cfg(not(feature = "redis"))]
        None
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
    pub fn reload(&self, policy: Policy) -> Result<(), EngineError> {
        let _alone = self.reloading.lock();
        #[cfg(feature = "jwt")]
        if let (Some(new), Some(old)) =
            (&policy.attributes.verifier, &self.policy().attributes.verifier)
        {
            new.inherit(old);
        }
        self.install(Arc::new(policy))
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
        self.memory.sweep_if_due(self.clock.now());
    }

    /// How many counters are held, and in how much memory.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.memory.usage()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Engine").field("policy", &self.policy()).finish_non_exhaustive()
    }
}

#[cfg(feature = "redis")]
impl Engine {
    /// Why Redis, or a part of a Cluster, cannot be used at the moment. `None` if all is well.
    pub fn redis_trouble(&self) -> Option<String> {
        self.fleet.as_ref()?.0.redis.trouble()
    }

    /// Gives back unspent leases and stops counting as a node, as dropping the engine does. From then
    /// on, `on_store_error` decides. Blocks for up to a second.
    pub fn leave_fleet(&self) {
        self.fleet.iter().for_each(|(_, membership)| membership.leave());
    }

    /// Deletes every key under the engine's prefix, for the whole fleet. For cleaning up after tests.
    pub fn delete_redis_keys(&self) -> Result<(), crate::RedisError> {
        self.fleet.iter().try_for_each(|(fleet, _)| fleet.redis.delete_everything())
    }
}
