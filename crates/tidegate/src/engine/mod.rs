//! The library's entry point. It plans a request, runs the plan, and returns the decision.

mod builder;
mod dispatch;
mod driver;
mod fleet_state;
mod follow;
mod journal;
mod observer;
mod pending;
mod saved_state;
mod wait;

use std::{fmt, sync::Arc};

use arc_swap::Guard;

use crate::{
    Decision, MemoryUsage, Policy, Request, RequestError, Signals, admission::Options, node::Node,
    plan::Plan, store::Access, ticket::TicketRegistry,
};
pub use builder::{EngineBuilder, EngineError};
pub use journal::Journal;
pub(crate) use observer::describe;
pub use observer::{Decided, Description, Observer};
pub use pending::Pending;
pub use saved_state::{SavedState, StateError};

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
    pub(crate) node: Arc<Node>,
    tickets: Arc<TicketRegistry>,
    observer: Option<Arc<dyn Observer>>,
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
    ///
    /// The decision holds the request's permits, so keep it for as long as the work lasts.
    pub fn check(&self, request: &Request<'_>) -> Result<Decision, RequestError> {
        self.start(request, Options::of(request)).map(Pending::wait)
    }

    /// As [`check`](Self::check), but never blocks: `engine.submit(&request)?.await`.
    pub fn submit(&self, request: &Request<'_>) -> Result<Pending, RequestError> {
        self.start(request, Options::of(request))
    }

    /// The decision that [`submit`](Self::submit) would give now. Nothing is charged, held or counted.
    ///
    /// ```
    /// # use tidegate::{Engine, Request};
    /// let engine = Engine::new("limits: [{name: exports, rate: 1/h}]".parse()?)?;
    /// assert!(engine.peek(&Request::new())?.wait().is_allowed());
    /// assert!(engine.check(&Request::new())?.is_allowed());
    /// assert!(!engine.peek(&Request::new())?.wait().is_allowed());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn peek(&self, request: &Request<'_>) -> Result<Pending, RequestError> {
        self.start(request, Options { access: Access::Peek, ..Options::of(request) })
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
        Ok(self.node.reload(policy)?)
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.node.snapshot.load().policy.clone()
    }

    /// Takes a backend's own readings, for `adapt`. Each is good for ten seconds.
    pub fn report(&self, signals: Signals) {
        self.take_report(signals, false);
    }

    fn take_report(&self, signals: Signals, is_own_machine: bool) {
        let now = self.node.clock().now();
        // Limits catch up with the time only when asked, so let them see the old readings first.
        for limit in &self.node.snapshot.load().limits {
            limit.state.controllers.scale(&limit.state.spec, now);
        }
        self.node.environment.reports.set(signals, is_own_machine, now);
    }
}

/// What `tidegate serve` needs beyond the library's interface. These may change in any release.
#[doc(hidden)]
impl Engine {
    /// Submits each request on its own, in order, or peeks at those that are paired with `true`. If one is
    /// malformed, none is charged, and the error comes with its position. None waits for a permit, which
    /// one before it may be holding.
    pub fn submit_each<'r>(
        &self,
        requests: impl IntoIterator<Item = (&'r Request<'r>, bool)>,
    ) -> Result<Vec<Pending>, (usize, RequestError)> {
        let (snapshot, now) = (self.node.snapshot.load_full(), self.node.clock().now());
        let mut plans = Vec::new();
        for (position, (request, is_peek)) in requests.into_iter().enumerate() {
            let mut plan = Plan::default();
            plan.request(&snapshot, request, now).map_err(|error| (position, error))?;
            let access = if is_peek { Access::Peek } else { Access::Write };
            plans.push((plan, Options { access, may_queue: false, ..Options::of(request) }));
        }
        let start = |(plan, options): &(Plan<'_>, Options)| {
            self.run(plan, &snapshot, *options, now).into_pending(
                Guard::from_inner(snapshot.clone()),
                *options,
                now,
            )
        };
        Ok(plans.iter().map(start).collect())
    }

    /// The tickets that callers in other processes hold as text.
    pub fn tickets(&self) -> &Arc<TicketRegistry> {
        &self.tickets
    }

    /// As [`report`](Self::report), for this machine's CPU and memory. The worse of the two counts.
    pub fn report_own_machine(&self, signals: Signals) {
        self.take_report(signals, true);
    }

    /// [`Policy::trusts_proxy`], without the cost of taking the policy.
    pub fn trusts_proxy(&self, ip: std::net::IpAddr) -> bool {
        self.node.snapshot.load().policy.trusts_proxy(ip)
    }

    /// Reclaims idle counters and lapsed tickets. Requests do this as they pass, so calling it ten
    /// times a second matters only while there are none, and to learn of tickets that other nodes finished.
    pub fn reclaim(&self) {
        self.tickets.maintain();
        let now = self.node.clock().now();
        self.node.queues.reclaim(now);
        self.node.store.memory.sweep_if_due(now);
    }

    /// How many counters are held, and in how much memory.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.node.store.memory.usage()
    }

    /// The last known number of live nodes in the fleet, this one included. `None` without Redis.
    #[inline]
    pub fn nodes(&self) -> Option<u64> {
        self.node.snapshot.load().nodes
    }

    /// Why Redis, or a part of a Cluster, cannot be used at the moment. `None` if all is well.
    pub fn store_error(&self) -> Option<String> {
        self.node.shared()?.health().error
    }

    /// Gives back unspent leases and stops counting as a node, as dropping the engine does. From then
    /// on, `on_store_error` decides. Blocks for up to a second.
    pub fn leave_fleet(&self) {
        if let Some(fleet) = &self.node.store.fleet {
            fleet.leave();
        }
    }

    /// Deletes every key under the engine's prefix, for the whole fleet. For cleaning up after tests.
    pub fn delete_redis_keys(&self) -> Result<(), String> {
        self.node.store.fleet.as_ref().map_or(Ok(()), |fleet| fleet.purge())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // The permits are released while the fleet can still be reached.
        self.tickets.release_all();
        self.leave_fleet();
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Engine").field("policy", &self.policy()).finish_non_exhaustive()
    }
}
