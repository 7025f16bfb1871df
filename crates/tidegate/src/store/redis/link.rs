//! The connection to one server, the decisions waiting for it, and the breaker in front of it.
//!
//! An idle link sends at once. While a batch is in the air, what arrives accumulates and leaves
//! together, so the busier a node is, the fewer calls each decision costs.

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use redis::{Cmd, Value, cmd};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep, sleep_until},
};

use super::{
    Context,
    batch::{Batch, Session},
    dial::{Connection, ConnectionError},
    settings::Address,
    wire::{self, Answer},
};
use crate::store::fleet::{Operations, Readings, Tag};

const MAX_FLIGHTS: usize = 2;
/// A second batch leaves when this many are waiting, or when the first is a long time coming back.
const WORTH_A_SECOND_FLIGHT: usize = 64;
const LONG_FLIGHT: Duration = Duration::from_millis(1);
/// About a third of a second of Redis's time. More than this is treated as a store error.
const MAX_WAITING: usize = 65_536;
const REDIAL_EVERY: Duration = Duration::from_millis(200);

/// How a decision is to travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// With others of this tag, or with any others if `None`.
    Shared(Option<Tag>),
    /// In a call of its own, as during a slot's migration.
    Alone,
    /// Alone, to the node that is importing its slot.
    Asking,
}

/// Why a decision came back undecided.
#[derive(Clone, Debug)]
pub(super) enum Redirect {
    /// One of its counters holds something that the script cannot read. Neither this nor any of the
    /// rest was charged.
    Unreadable,
    Again,
    Moved(Address),
    Ask(Address),
    Migrating,
}

pub(super) struct Waiting {
    pub(super) operations: Operations,
    pub(super) route: Route,
    /// Dropping it says that the decision may or may not have run, so it is never sent again.
    pub(super) reply: oneshot::Sender<(Operations, Result<Readings, Redirect>)>,
}

pub(super) struct Command {
    pub(super) command: Cmd,
    /// To a node that is importing its slot.
    pub(super) is_asking: bool,
    pub(super) reply: oneshot::Sender<redis::RedisResult<Value>>,
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) decisions: VecDeque<Waiting>,
    pub(super) commands: Vec<Command>,
    /// The breaker. While it is open, callers are answered at once.
    error: Option<ConnectionError>,
}

pub(super) struct Link {
    pub(super) address: Address,
    queue: Mutex<Queue>,
    wake: Notify,
}

impl Link {
    pub(super) fn new(address: Address) -> Arc<Self> {
        Arc::new(Self { address, queue: Mutex::default(), wake: Notify::new() })
    }

    pub(super) fn error(&self) -> Option<ConnectionError> {
        self.queue.lock().error.clone()
    }

    /// Queues the decision before it returns, so decisions reach Redis in the order they were made.
    pub(super) fn decide(
        &self,
        operations: Operations,
        route: Route,
    ) -> oneshot::Receiver<(Operations, Result<Readings, Redirect>)> {
        let (reply, receiver) = oneshot::channel();
        self.enqueue(|queue| queue.decisions.push_back(Waiting { operations, route, reply }));
        receiver
    }

    /// The outer error is the link's, and the inner one Redis's answer.
    pub(super) async fn send_errand(
        &self,
        command: Cmd,
        is_asking: bool,
    ) -> Result<redis::RedisResult<Value>, ConnectionError> {
        let (reply, receiver) = oneshot::channel();
        self.enqueue(|queue| queue.commands.push(Command { command, is_asking, reply }));
        receiver.await.map_err(|_| {
            self.error().unwrap_or_else(|| {
                ConnectionError::passing("it is slow to connect").at(&self.address)
            })
        })
    }

    pub(super) async fn run_command(&self, command: Cmd) -> Result<Value, ConnectionError> {
        self.send_errand(command, false)
            .await?
            .map_err(|error| ConnectionError::from(error).at(&self.address))
    }

    /// Where a MOVED or an ASK points.
    pub(super) fn redirection(&self, error: &redis::RedisError) -> Option<Address> {
        let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
        Some(super::discover::named_by(&self.address, host, port.parse().ok()?))
    }

    fn enqueue(&self, push: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue.lock();
        if queue.error.is_none() && queue.decisions.len() + queue.commands.len() < MAX_WAITING {
            push(&mut queue);
            drop(queue);
            self.wake.notify_one();
        }
    }

    /// Opens the breaker, and fails everything that is waiting.
    pub(super) fn trip(&self, error: ConnectionError) {
        let error = Some(error.at(&self.address));
        let failed =
            std::mem::replace(&mut *self.queue.lock(), Queue { error, ..Queue::default() });
        drop(failed);
    }

    /// Connects, serves and reconnects for as long as it is polled.
    pub(super) async fn run(self: Arc<Self>, context: Arc<Context>) {
        loop {
            let started = Instant::now();
            let error = match self.connect(&context).await {
                Ok((connection, session)) => {
                    self.queue.lock().error = None;
                    self.serve(connection, &session, &context).await
                }
                Err(error) => Some(error),
            };
            // A connection that was merely closed, as idle ones are, is no outage: callers wait for
            // the next one.
            if let Some(error) = error {
                context.failed_connections.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                *context.last_trip.lock() = Some(error.clone().at(&self.address));
                self.trip(error);
                context.rediscover.notify_one();
                sleep_until(started + REDIAL_EVERY).await;
            }
        }
    }

    async fn connect(&self, context: &Context) -> Result<(Connection, Session), ConnectionError> {
        let mut connecting = pin!(async {
            let mut connection =
                context.dialler.dial(&self.address, &context.settings.login).await?;
            connection.ask::<String>(&load_script()).await??;
            // A call with no decisions tells the time, and fails on a replica or a full server.
            let (session, sent) = (Session::default(), Instant::now());
            let probe = wire::encode([].into_iter(), "", &session.timing(context, sent));
            let answer: Vec<u8> = connection.ask(&probe).await??;
            if sent.elapsed() > context.settings.timeout {
                return Err(ConnectionError::passing("it answers more slowly than the timeout"));
            }
            session.set_time(
                Answer::new(&answer)
                    .ok_or(ConnectionError::passing("its answer made no sense"))?
                    .now,
                sent,
            );
            Ok((connection, session))
        });
        loop {
            tokio::select! {
                biased;
                connected = &mut connecting => return connected,
                () = silence(context.settings.timeout) => {
                    let mut queue = self.queue.lock();
                    if !std::mem::take(&mut queue.decisions).is_empty() {
                        queue.commands.clear();
                        queue.error = Some(ConnectionError::passing("it is slow to connect").at(&self.address));
                    }
                }
            }
        }
    }

    /// Returns `None` if the connection was closed, and the error if it has to be given up.
    async fn serve(
        &self,
        mut connection: Connection,
        session: &Session,
        context: &Context,
    ) -> Option<ConnectionError> {
        let mut batches = FuturesUnordered::new();
        let (mut overdue, mut is_overdue) = (pin!(sleep(LONG_FLIGHT)), false);
        let error = loop {
            while batches.len() < MAX_FLIGHTS {
                let mut queue = self.queue.lock();
                let may_leave = batches.is_empty()
                    || is_overdue
                    || queue.decisions.len() >= WORTH_A_SECOND_FLIGHT;
                let Some(batch) = may_leave.then(|| Batch::fill(&mut queue)).flatten() else {
                    break;
                };
                batches.push(batch.send(connection.commands.clone(), self, session, context));
                overdue.as_mut().reset(Instant::now() + LONG_FLIGHT);
                is_overdue = false;
            }
            // Answers that have arrived are read before any timer is looked at. So a pause in this
            // process is not taken for silence from Redis.
            tokio::select! {
                biased;
                () = &mut connection.traffic => break None,
                Some(landed) = batches.next() => {
                    if let Err(error) = landed {
                        self.trip(error.clone());
                        break Some(error);
                    }
                }
                () = self.wake.notified(), if batches.is_empty() || is_overdue && batches.len() < MAX_FLIGHTS => {}
                () = &mut overdue, if !batches.is_empty() && !is_overdue => is_overdue = true,
            }
        };
        // A batch that is still in the air may yet be charged, so it is waited for until its own
        // deadline. And some may have been answered just before the connection closed.
        let mut landing = pin!(batches.for_each(async |_| ()));
        if error.is_some() {
            tokio::select! {
                () = &mut landing => return error,
                () = &mut connection.traffic => {}
            }
        }
        drop(connection);
        landing.await;
        error
    }
}

pub(super) fn load_script() -> Cmd {
    cmd("SCRIPT").arg("LOAD").arg(wire::SOURCE).take()
}

/// Waits for `timeout`, in two parts, so that however long this process is paused, some of the wait
/// is left when it runs again.
pub(super) async fn silence(timeout: Duration) {
    sleep(timeout - timeout / 8).await;
    sleep(timeout / 8).await;
}
