//! Attributes → charges → store → decision.
//!
//! A request is first *planned*, which reads only the policy and is the one step that can fail.
//! Then its charges go to the store together, and the outcomes become the [`Decision`].

mod builder;
mod call;
pub(crate) mod decision;
mod explain;
#[cfg(feature = "redis")]
mod fleet;
mod follow;
mod loaded;
pub(crate) mod operate;
mod pending;
mod plan;
mod recycled;
mod stores;
mod wait;
mod work;

use std::{fmt, sync::Arc};

use arc_swap::Guard;
use tidegate_core::Micros;

use crate::{
    MemoryUsage, Policy, Request, RequestError,
    policy::attributes::{Completion, Source},
};
pub use builder::{EngineBuilder, EngineError};
pub use call::{Call, CallDecision, Descriptor, DescriptorStatus};
pub use decision::Decision;
pub use explain::{Explanation, LimitExplanation};
use loaded::Loaded;
pub use pending::Pending;
use plan::{Denial, Plan};
use stores::Stores;
use work::{Admission, Desk};
pub use work::{Ending, Signals, Ticket, TicketError};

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
    /// First, so that its tickets are released while Redis is still there.
    desk: Arc<Desk>,
    stores: Arc<Stores>,
    observer: Option<Arc<dyn operate::Observer>>,
    #[cfg(feature = "redis")]
    membership: Option<crate::store::redis::Membership>,
}

impl Engine {
    /// An engine on the system clock, with up to 1 GiB of counters in memory.
    pub fn new(policy: Policy) -> Result<Self, EngineError> {
        Self::builder(policy).build()
    }

    /// As [`new`](Self::new), with the policy in a file that is [followed](EngineBuilder::reloading).
    pub fn from_file(path: impl AsRef<std::path::Path>) -> Result<Self, EngineError> {
        Self::builder(Policy::load(path)?).reloading().build()
    }

    /// For Redis, another memory cap or a test clock.
    pub fn builder(policy: Policy) -> EngineBuilder {
        EngineBuilder::new(policy)
    }

    /// Decides a request, and charges it if it is allowed. It may block this thread for Redis or
    /// in a queue for a permit, so in async code use [`submit`](Self::submit).
    pub fn check(&self, request: &Request<'_>) -> Result<Decision, RequestError> {
        self.submit_from(request).map(Pending::wait)
    }

    /// As [`check`](Self::check), but never blocks: `engine.submit(&request)?.await`.
    pub fn submit(&self, request: &Request<'_>) -> Result<Pending, RequestError> {
        self.submit_from(request)
    }

    /// Submits each request on its own, in order. If one is malformed, none is charged, and the
    /// error comes with its position. None waits for a permit, which one before it may be holding.
    pub fn submit_each(
        &self,
        requests: &[Request<'_>],
    ) -> Result<Vec<Pending>, (usize, RequestError)> {
        let (loaded, now) = self.stores.current();
        let loaded = Guard::into_inner(loaded);
        let mut plans: Vec<Plan> = requests.iter().map(|_| Plan::default()).collect();
        for (position, (request, plan)) in requests.iter().zip(&mut plans).enumerate() {
            loaded.plan(request, now, plan).map_err(|error| (position, error))?;
        }
        let charge = |plan| {
            self.charge(Guard::from_inner(loaded.clone()), plan, now, Completion::ByTicket, false)
        };
        Ok(plans.iter().map(charge).collect())
    }

    #[inline]
    pub(crate) fn submit_from(&self, source: &impl Source) -> Result<Pending, RequestError> {
        let (loaded, now) = self.stores.current();
        let mut plan = Plan::default();
        loaded.plan(source, now, &mut plan)?;
        Ok(self.charge(loaded, &plan, now, source.completion(), true))
    }

    #[inline]
    fn charge(
        &self,
        loaded: Guard<Arc<Loaded>>,
        plan: &Plan,
        now: Micros,
        completion: Completion,
        may_queue: bool,
    ) -> Pending {
        let stores = &self.stores;
        plan.skipped.iter().for_each(|&(limit, event)| loaded.tally(limit).note(event));
        if plan.denial.is_some() {
            let decision = Decision::new(loaded, now, plan.denial);
            decision.count();
            return Pending::ready(decision);
        }
        if plan.is_work {
            if completion == Completion::ByTicket
                && plan.needs_ticket(&loaded)
                && self.desk.is_full(now)
            {
                return Pending::ready(Decision::new(loaded, now, Some(Denial::NoRoomForTicket)));
            }
            let caller = Arc::<pending::Caller>::default();
            let admission = Admission::new(
                stores.clone(),
                Guard::into_inner(loaded),
                caller.clone(),
                plan,
                now,
            );
            return Pending::start(
                stores,
                Some(caller),
                admission.run(completion != Completion::Never, may_queue),
            );
        }
        if loaded.nodes.is_some() && !plan.charges.is_empty() {
            let (shared, loaded, charges) = (
                stores.clone(),
                Guard::into_inner(loaded),
                plan.charges.iter().copied().collect::<recycled::Recycled<_>>(),
            );
            let caller = plan.patience.map(|_| Arc::<pending::Caller>::default());
            return Pending::start(stores, caller.clone(), async move {
                let charged = shared.charge(&loaded, &charges, true, caller.as_deref()).await;
                Decision::of_charges(Guard::from_inner(loaded), &charges, &charged, now)
            });
        }
        Pending::ready(Decision::in_memory(loaded, &plan.charges, now))
    }

    /// Takes a backend's own readings, for `adapt`. Each is good for ten seconds.
    pub fn report(&self, signals: Signals) {
        self.take_report(signals, false);
    }

    /// As [`report`](Self::report), for this machine's CPU and memory. The worse of the two counts.
    pub fn report_own_machine(&self, signals: Signals) {
        self.take_report(signals, true);
    }

    fn take_report(&self, signals: Signals, is_own_machine: bool) {
        let (Stores { loaded, reports, .. }, now) = (&*self.stores, self.stores.clock.now());
        // Limits catch up with the time only when asked, so let them hear the old readings first.
        let loaded = loaded.load();
        for (limit, counters) in loaded.policy.limits.iter().zip(&loaded.counters) {
            counters.live.moved(limit, reports, now);
        }
        reports.set(signals, is_own_machine, now);
    }

    /// The last known number of live nodes in the fleet, this one included. `None` without Redis.
    #[inline]
    pub fn nodes(&self) -> Option<u64> {
        self.stores.nodes()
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
        self.stores.reload(policy)
    }

    #[cfg(any(feature = "tower", feature = "macros"))]
    pub(crate) fn clock(&self) -> &crate::Clock {
        &self.stores.clock
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.stores.loaded.load().written.clone()
    }

    /// [`Policy::trusts_proxy`], without the cost of taking the policy.
    pub fn trusts_proxy(&self, ip: std::net::IpAddr) -> bool {
        self.stores.loaded.load().policy.trusts_proxy(ip)
    }

    /// Reclaims idle counters and lapsed tickets. Requests do this as they pass, so calling it ten
    /// times a second matters only while there are none, and for tickets handed out in a fleet.
    pub fn reclaim(&self) {
        self.tend_tickets();
        self.stores.memory.sweep_if_due(self.stores.clock.now());
    }

    /// How many counters are held, and in how much memory.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.stores.memory.usage()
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
        self.stores.redis.as_ref()?.trouble()
    }

    /// Gives back unspent leases and stops counting as a node, as dropping the engine does. From then
    /// on, `on_store_error` decides. Blocks for up to a second.
    pub fn leave_fleet(&self) {
        self.membership.iter().for_each(|membership| membership.leave());
    }

    /// Deletes every key under the engine's prefix, for the whole fleet. For cleaning up after tests.
    pub fn delete_redis_keys(&self) -> Result<(), crate::RedisError> {
        self.stores.redis.iter().try_for_each(|redis| redis.delete_everything())
    }
}
