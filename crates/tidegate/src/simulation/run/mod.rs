//! One run: a fleet, its callers, its operators and its faults.

mod changes;

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tidegate_core::Micros;

use super::{
    Dice,
    audit::{Audit, Order, USERS},
    policies::policy,
    store::{Delivery, Link, Server},
};
use crate::{
    Clock, Decision, Ending, Engine, ManualClock, Pending, Request, Ticket,
    admission::Options,
    operate::SavedState,
    policy::{limit::Limit, spec::SyncMode},
    store::fleet::Fleet,
};

const STEPS: usize = 120;
/// 2026-02-01T00:00:00Z
const START: Duration = Duration::from_secs(1_769_904_000);

pub(super) fn poll<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// A caller that waits for its decision.
struct Asking {
    order: Order,
    pending: Pending,
    submitted: Micros,
}

enum Held {
    Ticket(Ticket),
    Text(String),
}

struct Run {
    dice: Dice,
    clock: ManualClock,
    /// `None` if there is one engine, with its counters in memory.
    server: Option<Arc<Mutex<Server>>>,
    is_cluster: bool,
    has_faults: bool,
    engines: Vec<Arc<Engine>>,
    /// Every link there has been. A node that stops still finishes what it had begun.
    links: Vec<Arc<Link>>,
    asking: Vec<Asking>,
    running: Vec<(Order, Held)>,
    audit: Audit,
    /// What has happened, to be shown on a failure.
    story: Vec<String>,
}

pub(super) fn run(seed: u64) {
    let mut dice = Dice(seed);
    let nodes = dice.below(4);
    let server = (nodes > 0).then(|| Arc::new(Mutex::new(Server::default())));
    let mut run = Run {
        is_cluster: dice.one_in(2),
        has_faults: nodes > 0 && dice.one_in(3),
        audit: Audit::default(),
        clock: ManualClock::new(SystemTime::UNIX_EPOCH + START),
        dice,
        server,
        engines: Vec::new(),
        links: Vec::new(),
        asking: Vec::new(),
        running: Vec::new(),
        story: Vec::new(),
    };
    run.audit.is_slow = run.has_faults || nodes > 0 && run.dice.one_in(2);
    run.with_server(|server| server.nodes = nodes);
    for _ in 0..nodes.max(1) {
        let engine = run.start_engine(None);
        run.engines.push(engine);
    }
    for _ in 0..STEPS {
        run.step();
        run.poll_all();
    }
    run.wind_down();
}

impl Run {
    fn with_server(&self, change: impl FnOnce(&mut Server)) {
        if let Some(server) = &self.server {
            change(&mut server.lock());
        }
    }

    fn now(&self) -> Micros {
        Clock::from(&self.clock).now()
    }

    fn any_engine(&mut self) -> Arc<Engine> {
        let nth = self.dice.below(self.engines.len() as u64);
        self.engines[nth as usize].clone()
    }

    fn start_engine(&mut self, saved: Option<SavedState>) -> Arc<Engine> {
        let (text, policy) = policy(&mut self.dice);
        self.story.push(format!("a node starts with {text}"));
        let mut builder = Engine::builder(policy).clock(&self.clock).max_memory(1 << 20);
        if let Some(server) = &self.server {
            let link = Link::new(
                server,
                (&self.clock).into(),
                self.links.len().to_string(),
                self.is_cluster,
            );
            self.links.push(link.clone());
            builder = builder.fleet(Box::new(|clock| Ok(Fleet::join(link, clock.clone(), true))));
        }
        if let Some(saved) = saved {
            builder = builder.restore(saved);
        }
        // Building blocks on the store.
        self.with_server(|server| server.is_slow = false);
        let engine = builder.build().unwrap();
        self.with_server(|server| server.is_slow = self.audit.is_slow);
        Arc::new(engine)
    }

    fn step(&mut self) {
        match self.dice.below(100) {
            0..36 => self.submit(),
            36..52 => self.complete(),
            52..58 => self.cancel(),
            58..70 => {
                let millis = self.dice.pick(&[1, 20, 150, 700]);
                self.advance(Duration::from_millis(millis));
            }
            70..73 => self.operate(),
            73 => self.reload(),
            74 => self.restart(),
            75..77 if self.has_faults => self.break_store(),
            77..80 if self.has_faults => self.answer_late(),
            _ => (0..3).for_each(|_| self.deliver_one()),
        }
    }

    /// Runs every task as far as it goes, and takes the decisions that have come.
    fn poll_all(&mut self) {
        for _ in 0..3 {
            self.links.iter().for_each(|link| link.run_tasks());
            for mut asking in std::mem::take(&mut self.asking) {
                match poll(Pin::new(&mut asking.pending)) {
                    Poll::Ready(decision) => {
                        self.on_decision(asking.order, decision, asking.submitted, true)
                    }
                    Poll::Pending => self.asking.push(asking),
                }
            }
        }
    }

    /// Stops at each alarm, so that whatever waits wakes on time.
    fn advance(&mut self, by: Duration) {
        self.story.push(format!("{by:?} pass"));
        let until = self.clock.now() + by;
        while self.clock.now() < until {
            self.clock.advance_to(self.clock.next_alarm().map_or(until, |alarm| alarm.min(until)));
            self.poll_all();
        }
        self.engines.iter().for_each(|engine| engine.reclaim());
    }

    fn deliver_one(&mut self) {
        let mut delivery = Delivery::Answered;
        if self.has_faults && self.dice.one_in(12) {
            delivery = self.dice.pick(&[Delivery::Refused, Delivery::Lost, Delivery::Unanswered]);
        }
        let first = self.dice.below(self.links.len().max(1) as u64) as usize;
        let is_frozen = self.server.as_ref().is_some_and(|server| server.lock().is_frozen);
        let mut links = self.links[first..].iter().chain(&self.links[..first]);
        if links.any(|link| link.deliver(delivery)) && (delivery != Delivery::Answered || is_frozen)
        {
            self.story.push("a call fails".into());
            self.audit.has_had_fault = true;
        }
        self.poll_all();
    }

    fn answer_late(&mut self) {
        let (nth, arrives) = (self.dice.below(self.links.len() as u64), !self.dice.one_in(4));
        if self.links[nth as usize].answer_late(arrives) {
            self.story
                .push(if arrives { "an answer comes late" } else { "a connection closes" }.into());
            self.audit.has_lost_answer |= !arrives;
        }
    }

    /// Lets every call and late answer arrive.
    fn quiesce(&mut self, rounds: usize) {
        for _ in 0..rounds {
            for link in self.links.clone() {
                while link.answer_late(true) || link.deliver(Delivery::Answered) {
                    self.poll_all();
                }
            }
            self.advance(Duration::from_millis(100));
        }
    }

    fn finish<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            if let Poll::Ready(output) = poll(work.as_mut()) {
                return output;
            }
            self.deliver_one();
        }
    }

    fn submit(&mut self) {
        let is_absurd = self.dice.one_in(25);
        let order = Order {
            user: self.dice.below(2) as usize,
            path: self.dice.pick(&["/", "/quota", "/pace"]),
            cost: if is_absurd { 99_999_999_999_999 } else { self.dice.pick(&[1, 1, 1, 2, 3]) },
            is_work: self.dice.one_in(2),
            is_metered: !is_absurd,
            has_team: self.dice.one_in(2),
            settles: !self.dice.one_in(4),
            node: self.dice.below(self.engines.len() as u64) as usize,
        };
        let (engine, request) = (self.engines[order.node].clone(), order.request());
        self.story.push(format!("{order:?}"));
        let peeked = (!self.audit.is_slow).then(|| self.peek(&engine, &request));
        let waits_for_turn = self.dice.one_in(2);
        self.audit.submitted(&order);
        let mut pending =
            engine.start(&request, Options { waits_for_turn, ..Options::of(&request) }).unwrap();
        let Some(decision) = pending.take_if_ready() else {
            return self.asking.push(Asking { order, pending, submitted: self.now() });
        };
        if let Some(peeked) = peeked {
            let [of_peek, of_decision] = [&peeked, &decision].map(figures);
            assert_eq!(
                answer(&peeked),
                answer(&decision),
                "a peek differs: {of_peek}, and then {of_decision}"
            );
            assert!(
                !peeked.would_queue() || has_estimates(&peeked),
                "a peek foresees a wait, and the answer is {decision:?}"
            );
        }
        self.on_decision(order, decision, self.now(), false);
    }

    /// Takes every view of a request, and checks that they agree and change nothing.
    fn peek(&mut self, engine: &Engine, request: &Request<'_>) -> Decision {
        let writes = |run: &Self| run.server.as_ref().map(|server| server.lock().writes);
        let before = writes(self);
        let peeked = engine.peek(request).unwrap().wait();
        let explanation = engine.explain(request).unwrap();
        for (name, _) in peeked.limits() {
            assert!(
                explanation.limits.iter().any(|limit| limit.name == name && limit.applies),
                "`explain` leaves out {name}"
            );
        }
        for key in explanation.limits.iter().filter_map(|limit| limit.key.as_ref()) {
            pollster::block_on(engine.admin().look_up(key)).unwrap();
        }
        assert_eq!(writes(self), before, "a view wrote to the store");
        assert!(peeked.ticket().is_none());
        peeked
    }

    fn on_decision(
        &mut self,
        order: Order,
        mut decision: Decision,
        submitted: Micros,
        has_waited: bool,
    ) {
        self.story.push(format!("  {decision:?} for {order:?}"));
        self.audit.decided(&order, &decision, submitted, has_waited);
        if order.settles || order.is_work || !decision.is_allowed() {
            assert_eq!(decision.ticket().is_some(), decision.is_allowed());
        }
        self.running.extend(decision.take_ticket().map(|ticket| (order, Held::Ticket(ticket))));
    }

    fn cancel(&mut self) {
        if self.asking.is_empty() {
            return;
        }
        let Asking { order, pending, .. } =
            self.asking.remove(self.dice.below(self.asking.len() as u64) as usize);
        self.story.push(format!("the caller of {order:?} leaves"));
        self.audit.cancelled(&order, pending.is_waiting());
    }

    /// Completes a request, or takes its ticket a step further.
    fn complete(&mut self) {
        if self.running.is_empty() {
            return;
        }
        let (order, held) =
            self.running.remove(self.dice.below(self.running.len() as u64) as usize);
        let cost = if order.is_metered { self.dice.below(6) } else { order.cost };
        let ending = self.dice.pick(&[Ending::success(), Ending::error()]).with_cost(cost);
        let mut way = self.dice.below(5);
        // A caller has to finish a ticket in text again if that fails, which the runs leave to a test of its own.
        way += u64::from(way == 0 && self.has_faults);
        self.story.push(format!("{order:?} goes on in way {way}, at a cost of {cost}"));
        match (held, way) {
            (Held::Ticket(ticket), 0) => {
                let issuer = self.engines.iter().find(|engine| ticket.is_of(&engine.node)).cloned();
                let held = match issuer {
                    Some(engine) => Held::Text(self.finish(engine.tickets().issue(ticket))),
                    None => Held::Ticket(ticket),
                };
                self.running.push((order, held));
            }
            (Held::Ticket(ticket), 1) => {
                // Half of the renewals are dropped after their first step.
                if self.dice.one_in(2) {
                    self.finish(ticket.renew());
                } else {
                    let _ = poll(pin!(ticket.renew()));
                }
                self.running.push((order, Held::Ticket(ticket)));
            }
            (Held::Ticket(ticket), 2) => {
                self.audit.completed(&order, order.cost);
                drop(ticket);
            }
            (Held::Ticket(ticket), _) => {
                self.audit.completed(&order, cost);
                let _ = poll(pin!(ticket.finished(ending)));
            }
            (Held::Text(text), 0) => {
                let engine = self.any_engine();
                let _ = self.finish(engine.tickets().renew(&text));
                self.running.push((order, Held::Text(text)));
            }
            // The caller tries every node, as one does that is unsure whether it was heard.
            (Held::Text(text), _) => {
                self.audit.completed(&order, cost);
                for engine in self.engines.clone() {
                    let _ = self.finish(engine.tickets().finish(&text, ending));
                }
            }
        }
    }

    fn drain(&mut self) {
        while !self.asking.is_empty() || !self.running.is_empty() {
            self.cancel();
            self.complete();
            self.poll_all();
        }
    }

    /// A caller that leaves a queue is not counted as refused.
    fn check_refusals(&mut self, engine: &Engine) {
        let refused =
            engine.stats().limits.iter().find(|limit| limit.name == "permits").unwrap().refused;
        self.audit.refusals_by_permits = self
            .audit
            .refusals_by_permits
            .checked_sub(refused)
            .expect("a refusal was counted that nobody got");
    }

    fn wind_down(&mut self) {
        self.has_faults = false;
        self.with_server(|server| (server.is_frozen, server.is_slow) = (false, false));
        self.drain();
        self.quiesce(10);
        for engine in self.engines.clone() {
            self.check_refusals(&engine);
            let permits =
                engine.stats().limits.into_iter().find(|limit| limit.name == "permits").unwrap();
            assert_eq!(permits.queue.unwrap().0, 0, "a request is still counted as waiting");
            for (user, name) in USERS.into_iter().enumerate() {
                let used = |limit| {
                    let key = engine
                        .admin()
                        .keys_of(&Request::new().with("user", name).only(limit))
                        .unwrap()
                        .remove(0);
                    pollster::block_on(engine.admin().look_up(&key)).unwrap().used
                };
                self.audit.check_usage(user, used("meter"), used("permits"));
            }
        }
    }
}

/// The figures of a sharded or leased limit are estimates, which differ from one request to the next.
fn has_estimates(decision: &Decision) -> bool {
    let is_estimated =
        |limit: &Arc<Limit>| limit.sharing.shards > 1 || limit.sharing.sync == SyncMode::Lease;
    decision.snapshot.nodes.is_some() && decision.policy().limits.iter().any(is_estimated)
}

/// What a peek and its decision have to agree on.
fn answer(decision: &Decision) -> String {
    if has_estimates(decision) { decision.status().to_string() } else { figures(decision) }
}

/// All that a client is told. A decision that has waited has no delay left, so that is taken from the limits.
fn figures(decision: &Decision) -> String {
    let limits = decision
        .limits()
        .map(|(name, verdict)| (name, verdict.remaining(), verdict.retry_after(), verdict.delay()));
    format!("{} {:?} {:?}", decision.status(), decision.limit(), limits.collect::<Vec<_>>())
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.story.join("\n"));
        }
        // A link's tasks refer to its node, which refers to the link.
        self.asking.clear();
        self.running.clear();
        self.engines.clear();
        for link in &self.links {
            loop {
                let tasks = std::mem::take(&mut *link.tasks.lock());
                if tasks.is_empty() {
                    break;
                }
            }
        }
    }
}
