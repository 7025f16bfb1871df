//! The connection to one server, the decisions waiting for it, and the breaker in front of it.
//!
//! An idle link sends at once. While a batch is in the air, what arrives accumulates and leaves
//! together, so the busier a node is, the fewer calls each decision costs.

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use redis::{Cmd, Value};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    Context,
    batch::{Batch, Destination},
    dial::{Connection, ConnectionError},
    session::Session,
    settings::Address,
    waiting::{Reply, Route, Waiting},
};
use crate::store::fleet::{Operations, Tag};

const MAX_BATCHES: usize = 2;
/// A second batch leaves when this many are waiting, or when the first is a long time coming back.
const WORTH_A_SECOND_BATCH: usize = 64;
const SLOW_BATCH: Duration = Duration::from_millis(1);
/// About a third of a second of Redis's time. More than this is treated as a store error.
const MAX_WAITING: usize = 65_536;
const REDIAL_EVERY: Duration = Duration::from_millis(200);
/// How long a connection that was given up stays open for the answers that it still owes.
const AWAIT_LATE_ANSWERS: Duration = Duration::from_secs(600);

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
    /// `None` until it has connected, and while the breaker is open.
    session: Option<Arc<Session>>,
}

pub(super) struct Link {
    pub(super) address: Address,
    /// A tag that the server was last said to hold.
    pub(super) tag: Mutex<Tag>,
    queue: Mutex<Queue>,
    wake: Notify,
}

impl Link {
    pub(super) fn new(address: Address) -> Arc<Self> {
        Arc::new(Self {
            address,
            tag: Mutex::default(),
            queue: Mutex::default(),
            wake: Notify::new(),
        })
    }

    pub(super) fn error(&self) -> Option<ConnectionError> {
        self.queue.lock().error.clone()
    }

    pub(super) fn session(&self) -> Option<Arc<Session>> {
        self.queue.lock().session.clone()
    }

    /// Queues the decision before it returns, so decisions reach Redis in the order they were made.
    pub(super) fn decide(
        &self,
        operations: Operations,
        route: Route,
        deadline: Option<Instant>,
    ) -> oneshot::Receiver<(Operations, Reply)> {
        let (reply, receiver) = oneshot::channel();
        self.enqueue(|queue| {
            queue.decisions.push_back(Waiting { operations, route, deadline, reply })
        });
        receiver
    }

    /// The outer error is the link's, and the inner one Redis's answer.
    pub(super) async fn send_command(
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
        self.send_command(command, false)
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
                    let session = Arc::new(session);
                    {
                        let mut queue = self.queue.lock();
                        (queue.error, queue.session) = (None, Some(session.clone()));
                    }
                    let to = Destination { link: self.clone(), session, context: context.clone() };
                    self.serve(connection, to.into()).await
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
            let tag = *self.tag.lock();
            let session = Session::start(&mut connection, tag, context).await?;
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
                        queue.session = None;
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
        to: Arc<Destination>,
    ) -> Option<ConnectionError> {
        let mut batches = FuturesUnordered::new();
        let (mut overdue, mut is_overdue) = (pin!(sleep(SLOW_BATCH)), false);
        let error = loop {
            while batches.len() < MAX_BATCHES {
                let mut queue = self.queue.lock();
                let may_leave = batches.is_empty()
                    || is_overdue
                    || queue.decisions.len() >= WORTH_A_SECOND_BATCH;
                let Some(batch) =
                    may_leave.then(|| Batch::fill(&mut queue, to.session.server)).flatten()
                else {
                    break;
                };
                batches.push(batch.send(connection.commands.clone(), to.clone()));
                overdue.as_mut().reset(Instant::now() + SLOW_BATCH);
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
                () = self.wake.notified(), if batches.is_empty() || is_overdue && batches.len() < MAX_BATCHES => {}
                () = &mut overdue, if !batches.is_empty() && !is_overdue => is_overdue = true,
            }
        };
        if error.is_some() {
            // An answer that comes late still says what was charged. The connection ends when it owes none.
            to.context.runtime.spawn(timeout(AWAIT_LATE_ANSWERS, connection.traffic));
        } else {
            // Until the next connection is made, nobody knows whether the same server is still there.
            self.queue.lock().session = None;
            drop(connection);
        }
        // Some may have been answered just before the connection closed.
        batches.for_each(async |_| ()).await;
        error
    }
}

/// Waits for `timeout`, in two parts, so that however long this process is paused, some of the wait
/// is left when it runs again.
async fn silence(timeout: Duration) {
    sleep(timeout - timeout / 8).await;
    sleep(timeout / 8).await;
}
