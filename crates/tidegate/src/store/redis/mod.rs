//! Counters in Redis, shared by a fleet.
//!
//! All I/O happens on one thread that this module starts. Callers only queue work and wait on a
//! channel, so they can be on any async runtime or none, and their load is never mistaken for Redis
//! being slow.

mod dial;
mod discover;
mod flight;
mod link;
pub(crate) mod naming;
mod operate;
pub(crate) mod recall;
mod router;
mod settings;
#[cfg(test)]
mod tests;
mod tickets;
mod upkeep;
pub(crate) mod wire;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;
use tidegate_core::Outcome;
use tokio::{
    runtime::{Builder, Handle},
    sync::{Notify, oneshot},
};

use crate::{
    Clock,
    meter::{Counts, Timings},
    store::memory::Amendment,
};
use dial::Dialler;
use discover::Discovery;
use recall::Recall;
use router::Router;
pub(crate) use router::Undecided;
pub use settings::{RedisError, RedisSettings};
use wire::{Action, Counter, Operation, Operations, Readings};

/// How long stopping waits for Redis to take back leases.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

/// What every link needs.
struct Context {
    settings: RedisSettings,
    dialler: Dialler,
    clock: Clock,
    runtime: Handle,
    /// Told when a server fails, as another may have taken its place.
    rediscover: Notify,
    saw_unreadable: AtomicBool,
    /// For the log.
    last_trip: Mutex<Option<dial::Trouble>>,
    meters: Meters,
}

#[derive(Default)]
pub(crate) struct Meters {
    pub(crate) latency: Timings,
    /// By [`Event`].
    pub(crate) events: Counts<4>,
}

pub(crate) enum Event {
    Error,
    Asked,
    Local,
    Failed,
}

pub(crate) struct RedisStore {
    context: Arc<Context>,
    router: Router,
    pub(crate) recall: Recall,
    node_id: String,
    /// The last known count of live nodes.
    nodes: AtomicU64,
    /// Of the controls that were last fetched.
    controls_mark: tokio::sync::Mutex<Option<Vec<u8>>>,
}

/// Keeps the store's thread running. Dropping it leaves the fleet.
pub(crate) struct Membership(Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>);

impl RedisStore {
    /// Blocks for a first attempt to reach Redis. Fails only if trying again could not help.
    pub(crate) fn start(
        settings: RedisSettings,
        clock: Clock,
    ) -> Result<(Arc<Self>, Membership), RedisError> {
        let is_plain = |c: char| c.is_alphanumeric() || "-_.:/".contains(c);
        if settings.prefix.is_empty() || !settings.prefix.chars().all(is_plain) {
            return Err(RedisError(
                "the Redis prefix must be letters, digits and - _ . : /".into(),
            ));
        }
        let cannot_start =
            |error: std::io::Error| RedisError(format!("cannot start the Redis thread: {error}"));
        let dialler = Dialler::new(&settings)?;
        let runtime = Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
        let context = Arc::new(Context {
            settings,
            dialler,
            clock,
            runtime: runtime.handle().clone(),
            rediscover: Notify::new(),
            saw_unreadable: false.into(),
            last_trip: Mutex::default(),
            meters: Meters::default(),
        });
        let store = Arc::new(Self {
            router: Router::new(context.clone()),
            context,
            recall: Recall::default(),
            node_id: format!("{:016x}", crate::random::number()),
            nodes: 1.into(),
            controls_mark: Default::default(),
        });

        let ((stop, stopped), (report, first_contact)) = (oneshot::channel(), mpsc::channel());
        let running = store.clone();
        let thread = thread::Builder::new().name("redis".into()).spawn(move || {
            runtime.block_on(running.run(report, stopped));
            // Or it would wait for a name lookup that has hung.
            runtime.shutdown_background();
        });
        let membership = Membership(Mutex::new(Some((stop, thread.map_err(cannot_start)?))));
        first_contact.recv().unwrap_or(Ok(())).map(|()| (store, membership))
    }

    async fn run(
        &self,
        report: mpsc::Sender<Result<(), RedisError>>,
        stopped: oneshot::Receiver<()>,
    ) {
        let mut discovery = Discovery::new(&self.context.settings, &self.context.dialler);
        match self.join(&mut discovery).await.err() {
            Some(trouble) if trouble.is_misconfiguration => {
                drop(report.send(Err(RedisError(trouble.text))))
            }
            _ => {
                let _ = report.send(Ok(()));
                tokio::select! {
                    () = self.keep_up(discovery) => {}
                    _ = stopped => drop(tokio::time::timeout(LEAVE_TIMEOUT, self.leave()).await),
                }
            }
        }
        self.router.close_all();
    }

    pub(crate) fn nodes(&self) -> u64 {
        self.nodes.load(Relaxed)
    }

    pub(crate) fn meters(&self) -> &Meters {
        &self.context.meters
    }

    pub(crate) fn remembers_exhausted(&self) -> bool {
        self.context.settings.remembers_exhausted
    }

    /// Whether counters of different tags have to be charged apart.
    pub(crate) fn is_cluster(&self) -> bool {
        self.router.is_cluster()
    }

    /// Why some counters cannot be reached, if any cannot.
    pub(crate) fn trouble(&self) -> Option<String> {
        self.router.trouble().map(|trouble| trouble.text)
    }

    /// Charges all or none. On a Cluster the counters must share a tag.
    pub(crate) async fn decide(
        &self,
        operations: Operations,
    ) -> Result<(Operations, Readings), Undecided> {
        self.router.decide(operations).await
    }

    /// `None` if Redis could not be reached.
    pub(crate) async fn amend(&self, counter: Counter, amendment: Amendment) -> Option<Outcome> {
        let (amount, action) = match amendment {
            Amendment::Refund { amount, receipt } => (amount, Action::Refund { receipt }),
            Amendment::Force(amount) => (amount, Action::Force),
            Amendment::Clear => (0, Action::Refund { receipt: 0 }),
        };
        self.apply(Operation { counter, amount, keep: 0, action }).await
    }

    /// Tries now, and then in the background until Redis is back. One that was sent and never answered
    /// may have been made, so it is sent again only if it `may_repeat`.
    pub(crate) async fn amend_eventually(
        self: &Arc<Self>,
        counter: Counter,
        amendment: Amendment,
        may_repeat: bool,
    ) {
        const PAUSE: std::time::Duration = std::time::Duration::from_millis(250);
        const TRIES_IN_TEN_MINUTES: u32 = 2_400;
        let store = self.clone();
        let is_over = move || {
            let (store, counter) = (store.clone(), counter.clone());
            async move {
                store.router.is_up(counter.id.tag)
                    && (store.amend(counter, amendment).await.is_some() || !may_repeat)
            }
        };
        if !is_over().await {
            self.detach(async move {
                for _ in 0..TRIES_IN_TEN_MINUTES {
                    tokio::time::sleep(PAUSE).await;
                    if is_over().await {
                        return;
                    }
                }
            });
        }
    }

    async fn apply(&self, operation: Operation) -> Option<Outcome> {
        let asked = self.context.clock.now();
        let (operations, readings) = self.decide(smallvec::smallvec![operation]).await.ok()?;
        let (operation, reading) = operations.first().zip(readings.first())?;
        self.recall.learn(operation, reading, asked, false);
        Some(reading.outcome(operation))
    }

    /// Finishes work that its caller no longer waits for.
    pub(crate) fn detach(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.context.runtime.spawn(work);
    }

    pub(crate) fn delete_everything(&self) -> Result<(), RedisError> {
        pollster::block_on(self.purge()).map_err(|trouble| RedisError(trouble.text))
    }
}

impl Membership {
    pub(crate) fn leave(&self) {
        if let Some((stop, thread)) = self.0.lock().take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
    }
}
