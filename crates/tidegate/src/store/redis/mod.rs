//! Counters in Redis, shared by a fleet.
//!
//! All I/O happens on one thread that this module starts. Callers only queue work and wait on a
//! channel, so they can be on any async runtime or none, and their load is never mistaken for Redis
//! being slow.

mod batch;
mod coordination;
mod credentials;
mod dial;
mod discover;
mod link;
mod race;
mod router;
mod session;
mod settings;
#[cfg(test)]
mod tests;
mod upkeep;
mod verify;
mod waiting;
mod wire;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle},
    sync::{Notify, oneshot},
};

use super::fleet::{
    Fleet, Health, Operations, Readings, Reply, ServerId, SharedStore, Tag, Undecided,
};
use crate::{Clock, meter::Timings};
use dial::Dialler;
use discover::Discovery;
use router::Router;
pub use settings::{RedisError, RedisSettings};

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
    last_trip: Mutex<Option<dial::ConnectionError>>,
    latency: Timings,
    failed_connections: AtomicU64,
}

pub(crate) struct RedisStore {
    context: Arc<Context>,
    router: Router,
    node_id: String,
    /// The last known count of live nodes, or 0 if none is known.
    nodes: AtomicU64,
    nodes_listener: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// It is taken when the node leaves the fleet.
    thread: Mutex<Option<IoThread>>,
}

struct IoThread {
    /// Takes the last work to do before the thread ends.
    stop: oneshot::Sender<Reply<'static, ()>>,
    handle: JoinHandle<()>,
}

impl RedisStore {
    /// Blocks for a first attempt to reach Redis. Fails only if trying again could not help.
    pub(crate) fn join_fleet(
        settings: RedisSettings,
        clock: &Clock,
    ) -> Result<Arc<Fleet>, RedisError> {
        let caches_exhausted = settings.caches_exhausted;
        Ok(Fleet::join(Self::start(settings, clock.clone())?, clock.clone(), caches_exhausted))
    }

    fn start(settings: RedisSettings, clock: Clock) -> Result<Arc<Self>, RedisError> {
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
            latency: Timings::default(),
            failed_connections: 0.into(),
        });
        let store = Arc::new(Self {
            router: Router::new(context.clone()),
            context,
            node_id: format!("{:016x}", crate::random::number()),
            nodes: 0.into(),
            nodes_listener: OnceLock::new(),
            thread: Mutex::default(),
        });

        let ((stop, stopped), (report, first_contact)) = (oneshot::channel(), mpsc::channel());
        let running = store.clone();
        let thread = thread::Builder::new().name("redis".into()).spawn(move || {
            runtime.block_on(running.run(report, stopped));
            // Or it would wait for a name lookup that has hung.
            runtime.shutdown_background();
        });
        *store.thread.lock() = Some(IoThread { stop, handle: thread.map_err(cannot_start)? });
        first_contact.recv().unwrap_or(Ok(())).map(|()| store)
    }

    async fn run(
        &self,
        report: mpsc::Sender<Result<(), RedisError>>,
        stopped: oneshot::Receiver<Reply<'static, ()>>,
    ) {
        let mut discovery = Discovery::new(&self.context.settings, &self.context.dialler);
        match self.join(&mut discovery).await.err() {
            Some(error) if error.is_misconfiguration => {
                drop(report.send(Err(RedisError(error.text))))
            }
            _ => {
                let _ = report.send(Ok(()));
                tokio::select! {
                    () = self.keep_up(discovery) => {}
                    Ok(last_work) = stopped => {
                        let leaving = async {
                            last_work.await;
                            self.heartbeat(0).await
                        };
                        let _ = tokio::time::timeout(LEAVE_TIMEOUT, leaving).await;
                    }
                }
            }
        }
        self.router.close_all();
    }
}

impl SharedStore for RedisStore {
    fn decide(
        &self,
        operations: Operations,
        waited: Option<Duration>,
    ) -> Reply<'_, Result<(Operations, Readings), Undecided>> {
        Box::pin(self.router.decide(operations, waited))
    }

    fn is_sharded(&self) -> bool {
        self.router.is_sharded()
    }

    fn server(&self, tag: Tag) -> Option<ServerId> {
        Some(self.router.session(tag)?.server)
    }

    fn health(&self) -> Health {
        Health {
            error: self.router.error().map(|error| error.text),
            failed_connections: self.context.failed_connections.load(Relaxed),
            latency: self.context.latency.read(),
        }
    }

    fn spawn(&self, work: Reply<'static, ()>) {
        self.context.runtime.spawn(work);
    }

    fn sleep(&self, time: Duration) -> Reply<'static, ()> {
        Box::pin(tokio::time::sleep(time))
    }

    fn leave(&self, last_work: Reply<'static, ()>) {
        let Some(IoThread { stop, handle }) = self.thread.lock().take() else { return };
        drop(stop.send(last_work));
        let _ = handle.join();
    }

    fn purge(&self) -> Result<(), String> {
        pollster::block_on(self.delete_all()).map_err(|error| error.text)
    }
}
