//! A shared store in this process, whose calls the simulation delivers, delays and loses.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    future::poll_fn,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use parking_lot::Mutex;
use tidegate_core::{Adjustment, Micros, Rule, State};

use crate::{Clock, clock::micros, store::fleet::*};

#[derive(Default)]
pub(super) struct Data {
    pub(super) counters: HashMap<CounterId, (Arc<Rule>, State)>,
    controls: BTreeMap<String, Vec<u8>>,
    controls_version: Option<u64>,
    tickets: HashMap<u128, Vec<u8>>,
    inboxes: HashMap<String, Vec<Vec<u8>>>,
}

/// What becomes of one call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Answered,
    /// It never ran, as when the store is frozen or the network is down.
    Lost,
    /// It ran, and its answer came too late or never.
    Unanswered,
}

type Call = Box<dyn FnOnce(&mut Data, Fate) + Send>;

#[derive(Default)]
pub(super) struct Server {
    pub(super) data: Data,
    /// Calls wait to be delivered. Otherwise they are answered at once.
    pub(super) is_slow: bool,
    pub(super) is_frozen: bool,
    pub(super) nodes: u64,
    /// How many times a counter has been written.
    pub(super) writes: u64,
    versions: u64,
}

/// One node's connection. Its calls run in the order in which they were sent.
pub(super) struct Link {
    server: Arc<Mutex<Server>>,
    clock: Clock,
    id: String,
    is_cluster: bool,
    calls: Mutex<VecDeque<Call>>,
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
            calls: Mutex::default(),
            tasks: Mutex::default(),
        })
    }

    pub(super) fn is_idle(&self) -> bool {
        self.calls.lock().is_empty()
    }

    /// False if no call was waiting.
    pub(super) fn deliver(&self, fate: Fate) -> bool {
        let Some(call) = self.calls.lock().pop_front() else { return false };
        let mut server = self.server.lock();
        let fate = if server.is_frozen { Fate::Lost } else { fate };
        call(&mut server.data, fate);
        true
    }

    fn call<T: Send + 'static>(
        &self,
        run: impl FnOnce(&mut Data) -> T + Send + 'static,
    ) -> Reply<'static, Result<T, Unavailable>> {
        let answer = Arc::new(Mutex::new(None));
        let slot = answer.clone();
        self.calls.lock().push_back(Box::new(move |data, fate| {
            let result = (fate != Fate::Lost).then(|| run(data));
            *slot.lock() = Some(result.filter(|_| fate == Fate::Answered).ok_or(Unavailable));
        }));
        if !self.server.lock().is_slow {
            while self.deliver(Fate::Answered) {}
        }
        // The simulation polls every task after each of its steps, so nothing has to be woken.
        Box::pin(poll_fn(move |_| answer.lock().take().map_or(Poll::Pending, Poll::Ready)))
    }
}

/// Does what the script does, with the core's arithmetic.
fn decide(data: &mut Data, operations: &Operations, now: Micros) -> Readings {
    let read = |operation: &Operation| {
        let rule = &operation.counter.rule;
        let mut state = State::default();
        if let Some((written_by, stored)) = data.counters.get(&operation.counter.id) {
            assert_eq!(
                written_by.is_bucket(),
                rule.is_bucket(),
                "a counter is read under another counter's rule"
            );
            state = stored.clone();
            if written_by != rule {
                rule.adopt(written_by, &mut state, now);
            }
        }
        let is_asked = !matches!(
            operation.action,
            Action::Refund { .. } | Action::Withdraw { .. } | Action::Force
        );
        Reading {
            fits: !is_asked || rule.fits(&state, now, operation.needed()),
            leased: 0,
            state,
            now,
        }
    };
    let mut readings: Readings = operations.iter().map(read).collect();
    let all_fit =
        operations.iter().zip(&readings).all(|(operation, reading)| match operation.action {
            Action::Ask | Action::Peek => false,
            Action::Shadow => true,
            _ => reading.fits,
        });
    for (Operation { counter, amount, keep, action }, reading) in
        operations.iter().zip(&mut readings)
    {
        let (rule, state) = (&counter.rule, &mut reading.state);
        match *action {
            Action::Peek => continue,
            Action::Refund { receipt } => rule.refund(state, now, *amount, receipt),
            Action::Withdraw { turn, .. }
                if rule.outcome(state, now.max(turn), None).delay() > 0 => {}
            Action::Withdraw { receipt, .. } => rule.refund(state, now, *amount, receipt),
            Action::Force => rule.adjust(
                state,
                now,
                Adjustment::Force { amount: *amount, ceiling: *keep },
                |_| true,
            ),
            _ if !all_fit || !reading.fits => {}
            _ => {
                if let Action::Lease(Block { wanted, least, divisor }) = *action {
                    let spare =
                        rule.outcome(state, now, None).remaining().saturating_sub(amount + keep);
                    reading.leased = (spare / divisor).max(least).min(wanted).min(spare);
                }
                rule.charge(state, now, amount + reading.leased, |_| true);
            }
        }
        data.counters.insert(counter.id, (rule.clone(), state.clone()));
    }
    readings
}

impl SharedStore for Link {
    fn decide(
        &self,
        operations: Operations,
    ) -> Reply<'_, Result<(Operations, Readings), Undecided>> {
        let writes =
            operations.iter().filter(|operation| !matches!(operation.action, Action::Peek)).count();
        self.server.lock().writes += writes as u64;
        let clock = self.clock.clone();
        let reply = self.call(move |data| {
            let readings = decide(data, &operations, clock.now());
            (operations, readings)
        });
        Box::pin(async { reply.await.map_err(|_| Undecided::StoreError) })
    }

    fn clear(&self, id: CounterId) -> Reply<'_, Result<(), Unavailable>> {
        self.server.lock().writes += 1;
        self.call(move |data| drop(data.counters.remove(&id)))
    }

    fn is_cluster(&self) -> bool {
        self.is_cluster
    }

    fn is_up(&self, _: Tag) -> bool {
        !self.server.lock().is_frozen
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
        self.server.lock().data = Data::default();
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
            TicketCommand::Put { record, .. } => data.tickets.insert(number, record),
            TicketCommand::Get => data.tickets.get(&number).cloned(),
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
