//! Setting up an engine.

use std::{sync::Arc, time::Duration};

use super::{Engine, Observer, SavedState};
use crate::{
    Clock, Policy,
    node::Node,
    snapshot::{Controls, Environment, KeyIds},
    store::{
        fleet::Fleet,
        memory::{DEFAULT_MAX_MEMORY, MemoryStore, TooManyRates},
    },
    ticket::TicketRegistry,
};

/// Connects to the store that a fleet shares.
pub(crate) type JoinFleet =
    Box<dyn FnOnce(&Clock) -> Result<Arc<Fleet>, EngineError> + Send + Sync>;

/// An engine cannot start, or cannot take a policy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// A counter names its rate by number, and the numbers have run out.
    #[error("{}", TooManyRates)]
    TooManyRates,
    /// The policy's file cannot be used.
    #[error(transparent)]
    Policy(#[from] crate::LoadError),
    /// The policy's file cannot be followed.
    #[error("cannot follow the policy's file: {0}")]
    Follow(std::io::Error),
    /// Redis's settings are wrong.
    #[cfg(feature = "redis")]
    #[error(transparent)]
    Redis(#[from] crate::RedisError),
}

impl From<TooManyRates> for EngineError {
    fn from(_: TooManyRates) -> Self {
        Self::TooManyRates
    }
}

/// The settings of an [`Engine`].
#[must_use]
pub struct EngineBuilder {
    policy: Policy,
    max_memory: usize,
    max_tickets: usize,
    clock: Option<Clock>,
    reloads: bool,
    sweep_every: Option<Duration>,
    observer: Option<Arc<dyn Observer>>,
    saved: Option<SavedState>,
    fleet: Option<JoinFleet>,
}

impl EngineBuilder {
    pub(super) fn new(policy: Policy) -> Self {
        Self {
            policy,
            max_memory: DEFAULT_MAX_MEMORY,
            max_tickets: 500_000,
            clock: None,
            reloads: false,
            sweep_every: None,
            observer: None,
            saved: None,
            fleet: None,
        }
    }

    /// As [`LimiterBuilder::max_memory`](crate::LimiterBuilder::max_memory), for all the limits together.
    pub fn max_memory(self, bytes: usize) -> Self {
        Self { max_memory: bytes, ..self }
    }

    /// How many tickets may be issued as text and unfinished; by default 500,000, of about a
    /// kilobyte each. At that many, a request that needs another is refused with 503.
    #[doc(hidden)]
    pub fn max_tickets(self, max_tickets: usize) -> Self {
        Self { max_tickets, ..self }
    }

    /// Reads the time from a [`ManualClock`](crate::ManualClock). So will Redis, if there is one.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: Some(clock.into()), ..self }
    }

    /// How often a part of the table is searched for idle counters; by default, ten times a second. Raise it
    /// for a clock that runs much faster than real time. A table that has to grow drops them in any case.
    #[doc(hidden)]
    pub fn sweep_every(self, interval: Duration) -> Self {
        Self { sweep_every: Some(interval), ..self }
    }

    /// Follows the file that the policy was [loaded](Policy::load) from, and the files that it names, on a
    /// thread that ends with the engine. A change is in force within a second, and on Linux not before its writer
    /// has closed the file. A bad file, or a table that has lost all its rows, is logged through `tracing`, and
    /// the old policy stays.
    pub fn reloading(self) -> Self {
        Self { reloads: true, ..self }
    }

    /// Has it show its decisions to `observer`.
    #[doc(hidden)]
    pub fn observer(self, observer: Arc<dyn Observer>) -> Self {
        Self { observer: Some(observer), ..self }
    }

    /// Starts from what an engine [saved](Engine::save_state). Its counters are kept as over a reload.
    #[doc(hidden)]
    pub fn restore(self, saved: SavedState) -> Self {
        Self { saved: Some(saved), ..self }
    }

    /// Shares the counters with every engine that uses the same Redis and prefix.
    ///
    /// [`build`](Self::build) then blocks for a first attempt to connect. It fails on a wrong password
    /// or certificate. If Redis is merely down, the engine starts under `on_store_error` and joins
    /// when it can.
    ///
    /// ```no_run
    /// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
    /// use tidegate::{Engine, Policy, Request};
    ///
    /// let engine = Engine::builder(Policy::load("policy.yaml")?).redis("redis://127.0.0.1".parse()?).build()?;
    /// let decision = engine.submit(&Request::new().with("user", "alice"))?.await;
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "redis")]
    pub fn redis(self, settings: crate::RedisSettings) -> Self {
        self.fleet(Box::new(|clock| {
            Ok(crate::store::redis::RedisStore::join_fleet(settings, clock)?)
        }))
    }

    #[cfg(any(test, feature = "redis"))]
    pub(crate) fn fleet(self, join: JoinFleet) -> Self {
        Self { fleet: Some(join), ..self }
    }

    /// Builds the engine.
    pub fn build(self) -> Result<Engine, EngineError> {
        let memory = MemoryStore::new(self.max_memory);
        let memory = Arc::new(match self.sweep_every {
            Some(interval) => memory.sweeping_every(crate::clock::micros(interval)),
            None => memory,
        });
        let seed = self.saved.as_ref().map_or_else(crate::random::bytes, |saved| saved.seed);
        let clock = self.clock.unwrap_or_default();
        let fleet = self.fleet.map(|join| join(&clock)).transpose()?;
        let key_ids = Arc::new(KeyIds::new(&seed));
        let environment = Environment {
            memory,
            clock,
            seed,
            reports: Arc::default(),
            controls: Controls::default(),
            key_ids,
        };
        let node = Node::new(self.policy, environment, fleet.clone());
        if let (Err(_), Some(fleet)) = (&node, fleet) {
            fleet.leave();
        }
        let node = node?;
        let tickets = Arc::new(TicketRegistry::new(node.clone(), self.max_tickets));
        let engine = Engine { node, tickets, observer: self.observer };
        if let Some(saved) = self.saved {
            saved.restore(&engine.node);
        }
        engine.node.follow_fleet();
        if self.reloads {
            super::follow::start(&engine.node).map_err(EngineError::Follow)?;
        }
        Ok(engine)
    }
}

impl std::fmt::Debug for EngineBuilder {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("EngineBuilder").field("policy", &self.policy).finish_non_exhaustive()
    }
}
