//! A shared store in this process, whose calls the simulation delivers, delays and loses.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use parking_lot::Mutex;
use tidegate_core::Micros;

use super::counters::Counters;
use crate::{Clock, clock::micros, store::fleet::*};

#[derive(Default)]
pub(super) struct Data {
    /// It is another each time that the store restarts.
    pub(super) server: ServerId,
    pub(super) counters: Counters,
    news: Vec<(u64, Vec<u8>)>,
    controls: BTreeMap<String, Vec<u8>>,
    controls_version: Option<u64>,
    tickets: HashMap<u128, Vec<u8>>,
    inboxes: HashMap<String, Vec<Vec<u8>>>,
}

/// What becomes of one call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Delivery {
    Answered,
    /// It was never sent, as when the store is known to be down.
    Refused,
    /// It was sent, and reached the store too late to run.
    Lost,
    /// It ran, and was not answered in time.
    Unanswered,
}

/// Says what became of a call, or with `false` closes the connection.
type LateAnswer = Box<dyn FnOnce(bool) + Send>;

type Call = Box<dyn FnOnce(&mut Data, Delivery) + Send>;

#[derive(Default)]
pub(super) struct Server {
    pub(super) data: Data,
    /// Calls wait to be delivered. Otherwise they are answered at once.
    pub(super) is_slow: bool,
    pub(super) is_frozen: bool,
    pub(super) nodes: u64,
    /// How many times a counter has been written.
    pub(super) writes: u64,
    /// How much the calls that ran and were not answered in time had for the limit `meter`.
    pub(super) unanswered: Arc<AtomicU64>,
    versions: u64,
}

/// One node's connection. Its calls run in the order in which they were sent.
pub(super) struct Link {
    server: Arc<Mutex<Server>>,
    clock: Clock,
    id: String,
    is_cluster: bool,
    /// Its node has handed over to another, which hears none of its answers.
    pub(super) has_stopped: Arc<AtomicBool>,
    calls: Mutex<VecDeque<Call>>,
    late_answers: Arc<Mutex<VecDeque<LateAnswer>>>,
    pub(super) tasks: Mutex<Vec<Reply<'static, ()>>>,
}

impl Link {
    pub(super) fn new(
        server: &Arc<Mutex<Server>>,
        clock: Clock,
        id: String,
        is_cluster: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            server: server.clone(),
            clock,
            id,
            is_cluster,
            has_stopped: Arc::default(),
            calls: Mutex::default(),
            late_answers: Arc::default(),
            tasks: Mutex::default(),
        })
    }

    /// False if no call was waiting.
    pub(super) fn deliver(&self, delivery: Delivery) -> bool {
        let Some(call) = self.calls.lock().pop_front() else { return false };
        let mut server = self.server.lock();
        let delivery = if server.is_frozen { Delivery::Refused } else { delivery };
        call(&mut server.data, delivery);
        true
    }

    /// Runs each task as far as it goes.
    pub(super) fn run_tasks(&self) {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.retain_mut(|task| super::run::poll(task.as_mut()).is_pending());
        self.tasks.lock().append(&mut tasks);
    }

    /// Passes on the oldest answer that is overdue, or unless it `arrives`, loses it. False if there was none.
    pub(super) fn answer_late(&self, arrives: bool) -> bool {
        let answer = self.late_answers.lock().pop_front();
        answer.map(|answer| answer(arrives)).is_some()
    }

    fn send_call<T: Send + 'static>(
        &self,
        run: impl FnOnce(&mut Data, Delivery) -> T + Send + 'static,
    ) -> Reply<'static, T> {
        let (give, answer) = slot();
        self.calls.lock().push_back(Box::new(move |data, delivery| give(run(data, delivery))));
        if !self.server.lock().is_slow {
            while self.deliver(Delivery::Answered) {}
        }
        answer
    }

    fn call<T: Send + 'static>(
        &self,
        run: impl FnOnce(&mut Data) -> T + Send + 'static,
    ) -> Reply<'static, Result<T, Unavailable>> {
        self.send_call(|data, delivery| match delivery {
            Delivery::Answered => Ok(run(data)),
            Delivery::Unanswered => {
                run(data);
                Err(Unavailable)
            }
            Delivery::Refused | Delivery::Lost => Err(Unavailable),
        })
    }
}

/// A value to come. The simulation polls every task after each of its steps, so nothing has to be woken.
fn slot<T: Send + 'static>() -> (impl FnOnce(T) + Send, Reply<'static, T>) {
    let value = Arc::new(Mutex::new(None));
    let given = value.clone();
    let give = move |new| *given.lock() = Some(new);
    (give, Box::pin(poll_fn(move |_| value.lock().take().map_or(Poll::Pending, Poll::Ready))))
}

impl SharedStore for Link {
    fn decide(
        &self,
        operations: Operations,
        _: Option<Duration>,
    ) -> Reply<'_, Result<(Operations, Readings), Undecided>> {
        let writes =
            operations.iter().filter(|operation| !matches!(operation.action, Action::Peek)).count();
        self.server.lock().writes += writes as u64;
        let (clock, late_answers) = (self.clock.clone(), self.late_answers.clone());
        let (unanswered, has_stopped) =
            (self.server.lock().unanswered.clone(), self.has_stopped.clone());
        self.send_call(move |data, delivery| {
            let server = data.server;
            if delivery == Delivery::Unanswered || has_stopped.load(Relaxed) {
                let is_metered = |operation: &&Operation| {
                    operation.counter.rule.capacity() == super::policies::METER
                };
                unanswered.fetch_add(
                    operations.iter().filter(is_metered).map(|operation| operation.amount).sum(),
                    Relaxed,
                );
            }
            let mut run = || data.counters.decide(&operations, clock.now(), server);
            let outcome = match delivery {
                Delivery::Answered => {
                    let readings = run();
                    return Ok((operations, readings));
                }
                Delivery::Refused => return Err(Undecided::NotRun),
                Delivery::Lost => Fate::NotRun,
                Delivery::Unanswered => Fate::Ran(run()),
            };
            let (give, fate) = slot();
            late_answers
                .lock()
                .push_back(Box::new(|arrives| give(if arrives { outcome } else { Fate::Unknown })));
            Err(Undecided::Unanswered(Box::new(Unanswered { operations, server, fate })))
        })
    }

    fn is_sharded(&self) -> bool {
        self.is_cluster
    }

    fn server(&self, _: Tag) -> Option<ServerId> {
        let server = self.server.lock();
        (!server.is_frozen).then_some(server.data.server)
    }

    fn health(&self) -> Health {
        Health { error: self.server.lock().is_frozen.then(|| "frozen".into()), ..Health::default() }
    }

    fn spawn(&self, work: Reply<'static, ()>) {
        self.tasks.lock().push(work);
    }

    fn sleep(&self, time: Duration) -> Reply<'static, ()> {
        let (clock, until) = (self.clock.clone(), self.clock.now() + micros(time));
        Box::pin(poll_fn(
            move |_| if clock.now() < until { Poll::Pending } else { Poll::Ready(()) },
        ))
    }

    fn leave(&self, last_work: Reply<'static, ()>) {
        self.spawn(last_work);
    }

    fn purge(&self) -> Result<(), String> {
        let data = &mut self.server.lock().data;
        *data = Data { server: ServerId(data.server.0 + 1), ..Data::default() };
        Ok(())
    }
}

fn version_bytes(version: Option<u64>) -> Vec<u8> {
    version.map(|version| version.to_string().into_bytes()).unwrap_or_default()
}

impl Coordination for Link {
    fn node_id(&self) -> &str {
        &self.id
    }

    fn nodes(&self) -> u64 {
        self.server.lock().nodes
    }

    fn assume_nodes(&self, _: u64) {}

    fn exchange_news(
        &self,
        cursor: u64,
        ours: Vec<u8>,
    ) -> Reply<'_, Result<Exchange, Unavailable>> {
        self.call(move |data| {
            let has_gap = cursor > 0 && data.news.iter().all(|(number, _)| *number != cursor);
            let unread = data.news.iter().filter(|(number, _)| *number > cursor);
            let news = unread.map(|(_, message)| message.clone()).collect();
            if !ours.is_empty() {
                data.news.push(((data.server.0 << 32) + data.news.len() as u64 + 1, ours));
            }
            Exchange { cursor: data.news.last().map_or(0, |(number, _)| *number), has_gap, news }
        })
    }

    /// A node that restarts takes its own place, so the number never changes.
    fn on_nodes_changed(&self, _: Box<dyn Fn() + Send + Sync>) {}

    fn share_secret(&self, ours: [u8; 32]) -> Reply<'_, Result<[u8; 32], Unavailable>> {
        Box::pin(async move { Ok(ours) })
    }

    fn controls(&self, known_version: Vec<u8>) -> Reply<'_, Result<StoredControls, Unavailable>> {
        self.call(move |data| match version_bytes(data.controls_version) {
            version if version.is_empty() => StoredControls::Missing,
            version if version == known_version => StoredControls::Unchanged,
            version => StoredControls::Changed {
                version,
                records: data.controls.values().cloned().collect(),
            },
        })
    }

    fn change_controls(
        &self,
        changes: Vec<ControlChange>,
        _: bool,
    ) -> Reply<'_, Result<[Vec<u8>; 2], Unavailable>> {
        let version = {
            let mut server = self.server.lock();
            server.versions += 1;
            server.versions
        };
        self.call(move |data| {
            for (id, record) in changes {
                match record {
                    Some((record, _)) => data.controls.insert(id, record),
                    None => data.controls.remove(&id),
                };
            }
            [data.controls_version.replace(version), Some(version)].map(version_bytes)
        })
    }

    fn ticket(
        &self,
        number: u128,
        command: TicketCommand,
    ) -> Reply<'_, Result<Option<Vec<u8>>, Unavailable>> {
        self.call(move |data| match command {
            TicketCommand::Put { record, .. } if !data.tickets.contains_key(&number) => {
                data.tickets.insert(number, record)
            }
            TicketCommand::Put { .. } | TicketCommand::Get => data.tickets.get(&number).cloned(),
            TicketCommand::Take => data.tickets.remove(&number),
            TicketCommand::Swap { old, new, .. } if data.tickets.get(&number) == Some(&old) => {
                data.tickets.insert(number, new)
            }
            TicketCommand::Swap { .. } => None,
        })
    }

    fn send(&self, node: String, message: Vec<u8>) -> Reply<'_, Result<(), Unavailable>> {
        self.call(move |data| data.inboxes.entry(node).or_default().push(message))
    }

    fn receive(&self) -> Reply<'_, Result<Vec<(Micros, Vec<u8>)>, Unavailable>> {
        let id = self.id.clone();
        self.call(move |data| {
            data.inboxes.remove(&id).into_iter().flatten().map(|message| (0, message)).collect()
        })
    }
}
