//! Tenants, an engine and a backend with so many workers, on virtual time.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
    time::{Duration, SystemTime},
};

use tidegate::{Decision, Ending, Engine, ManualClock, Pending, Request};

#[derive(Clone)]
pub(super) struct Tenant {
    pub(super) name: String,
    /// Requests a second, at random times.
    pub(super) rate: f64,
    /// How long the backend takes for each, give or take a tenth.
    pub(super) takes: Duration,
    /// What each is settled at. It is admitted at a cost of 1.
    pub(super) real_cost: u64,
    /// Its client leaves after this long. The backend finishes what it has begun.
    pub(super) timeout: Duration,
}

impl Tenant {
    pub(super) fn new(name: impl ToString, rate: f64, millis: u64) -> Self {
        let takes = Duration::from_millis(millis);
        Self {
            name: name.to_string(),
            rate,
            takes,
            real_cost: 1,
            timeout: Duration::from_secs(600),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Served {
    pub(super) lost: usize,
    /// Of the requests that were answered in time.
    pub(super) latencies: Vec<Duration>,
    /// The backend's time for those.
    pub(super) work: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Done(usize),
    Leaves(usize),
    Arrives { tenant: usize },
}

struct Call {
    tenant: Tenant,
    position: usize,
    sent: SystemTime,
    pending: Option<Pending>,
    decision: Option<Decision>,
}

struct Woken(usize, Arc<Mutex<Vec<usize>>>);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.1.lock().unwrap().push(self.0);
    }
}

pub(super) struct Traffic {
    pub(super) engine: Engine,
    clock: ManualClock,
    free_workers: usize,
    backlog: VecDeque<usize>,
    events: BinaryHeap<Reverse<(SystemTime, Event)>>,
    calls: BTreeMap<usize, Call>,
    sent: usize,
    woken: Arc<Mutex<Vec<usize>>>,
    random: fastrand::Rng,
    served: Vec<Served>,
}

impl Traffic {
    /// `settings` are those of the one limit.
    pub(super) fn new(settings: &str, workers: usize) -> Self {
        let (engine, clock) = crate::engine(&format!("limits: [{{name: l, {settings}}}]"));
        Self {
            engine,
            clock,
            free_workers: workers,
            backlog: VecDeque::new(),
            events: BinaryHeap::new(),
            calls: BTreeMap::new(),
            sent: 0,
            woken: Arc::default(),
            random: fastrand::Rng::with_seed(1),
            served: Vec::new(),
        }
    }

    fn after(&mut self, wait: Duration, event: Event) {
        self.events.push(Reverse((self.clock.now() + wait, event)));
    }

    fn schedule(&mut self, tenants: &[Tenant], tenant: usize) {
        let micros = -(1.0 - self.random.f64()).ln() * 1e6 / tenants[tenant].rate;
        self.after(Duration::from_micros(micros as u64), Event::Arrives { tenant });
    }

    /// Returns how each tenant fared. Requests that are still under way count in the next run.
    pub(super) fn run(&mut self, tenants: &[Tenant], seconds: u64) -> Vec<Served> {
        let end = self.clock.now() + Duration::from_secs(seconds);
        self.served = vec![Served::default(); tenants.len()];
        self.events.retain(|Reverse((_, event))| !matches!(event, Event::Arrives { .. }));
        (0..tenants.len()).for_each(|tenant| self.schedule(tenants, tenant));
        while let Some(&Reverse((at, event))) = self.events.peek()
            && at < end
        {
            if let Some(alarm) = self.clock.next_alarm().filter(|alarm| *alarm < at) {
                self.clock.advance_to(alarm);
            } else {
                self.events.pop();
                self.clock.advance_to(at);
                self.handle(event, tenants);
            }
            while let Some(id) = { self.woken.lock().unwrap().pop() } {
                self.poll(id);
            }
            while self.free_workers > 0
                && let Some(id) = self.backlog.pop_front()
            {
                self.free_workers -= 1;
                self.after(self.calls[&id].tenant.takes, Event::Done(id));
            }
        }
        std::mem::take(&mut self.served)
    }

    fn handle(&mut self, event: Event, tenants: &[Tenant]) {
        match event {
            Event::Arrives { tenant: position } => {
                let (mut tenant, id) = (tenants[position].clone(), self.sent);
                tenant.takes = tenant.takes.mul_f64(0.9 + 0.2 * self.random.f64());
                let pending =
                    self.engine.submit(&Request::new().with("tenant", &*tenant.name).settle()).ok();
                self.sent += 1;
                self.after(tenant.timeout, Event::Leaves(id));
                self.calls.insert(
                    id,
                    Call { tenant, position, sent: self.clock.now(), pending, decision: None },
                );
                self.poll(id);
                self.schedule(tenants, position);
            }
            Event::Leaves(id) => {
                if self.calls.get(&id).is_some_and(|call| call.pending.is_some()) {
                    self.lose(id);
                }
            }
            Event::Done(id) => {
                self.free_workers += 1;
                let Call { tenant, position, sent, decision, .. } = self.calls.remove(&id).unwrap();
                decision
                    .unwrap()
                    .ticket()
                    .unwrap()
                    .finish(Ending::success().with_cost(tenant.real_cost));
                let (latency, served) =
                    (self.clock.now().duration_since(sent).unwrap(), &mut self.served[position]);
                if latency > tenant.timeout {
                    served.lost += 1;
                } else {
                    served.latencies.push(latency);
                    served.work += tenant.takes;
                }
            }
        }
    }

    fn lose(&mut self, id: usize) {
        self.served[self.calls.remove(&id).unwrap().position].lost += 1;
    }

    fn poll(&mut self, id: usize) {
        let Some(Call { pending: slot @ Some(_), decision, .. }) = self.calls.get_mut(&id) else {
            return;
        };
        let waker = Waker::from(Arc::new(Woken(id, self.woken.clone())));
        let Poll::Ready(decided) =
            Pin::new(slot.as_mut().unwrap()).poll(&mut Context::from_waker(&waker))
        else {
            return;
        };
        *slot = None;
        if decision.insert(decided).is_allowed() {
            self.backlog.push_back(id);
        } else {
            self.lose(id);
        }
    }
}
