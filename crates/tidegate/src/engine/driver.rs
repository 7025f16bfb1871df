//! Performs what admission asks for. This is the only place where a decision waits, or calls the shared store.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Poll,
};

use arc_swap::Guard;
use tidegate_core::Micros;

use crate::{
    Decision, Ticket,
    admission::{Admission, Command, Conclusion, Entry, Event, Options},
    node::Node,
    queues::Turn,
    snapshot::Snapshot,
    store::Access,
};

/// A permit that another node gives back wakes nobody here, so the head of a queue asks this often.
const ASK_FLEET_EVERY: Micros = 10_000;

/// What a request and its [`Pending`](super::Pending) tell each other.
#[derive(Default)]
pub(super) struct Caller {
    pub(super) has_left: AtomicBool,
    /// The request waits for its turn or for a permit, and not for the store.
    pub(super) is_waiting: AtomicBool,
    /// The store was too slow, and the request has been decided without it.
    pub(super) is_superseded: AtomicBool,
}

pub(super) struct Driver {
    pub(super) node: Arc<Node>,
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) caller: Arc<Caller>,
    pub(super) options: Options,
}

impl Driver {
    pub(super) async fn run(self, entries: Vec<Entry>, began: Micros) -> Decision {
        let Self { node, mut snapshot, caller, options } = self;
        let (store, access) = (&node.store, options.access);
        let mut admission = Admission::new(entries, options, &node.queues, began);
        let mut command = admission.step(Event::Start, began);
        let mut now = began;
        loop {
            let event = match command {
                Command::Charge { may_charge } => Event::Charged(
                    store
                        .charge(&admission.asked(), may_charge, access, || {
                            caller.is_superseded.load(SeqCst)
                        })
                        .await,
                ),
                Command::Adjust(location, adjustment) => {
                    let charge = admission.asked()[0];
                    let adjusted =
                        Box::pin(store.adjust(charge, location, adjustment, access)).await;
                    node.queues.wake_head(charge.key.fingerprint);
                    Event::Adjusted(adjusted.ok())
                }
                Command::Clear if access == Access::Peek => Event::Cleared,
                Command::Clear if options.is_offline => {
                    store.clear_in_memory(admission.asked()[0]);
                    Event::Cleared
                }
                Command::Clear => {
                    // Strikes that stay are forgotten at the end of their period.
                    let _ = Box::pin(store.clear(admission.asked()[0])).await;
                    Event::Cleared
                }
                Command::Wait { retry_at, deadline } => {
                    let event = wait(&node, &caller, &admission, retry_at, deadline).await;
                    if admission.has_yet_to_take_permits() {
                        snapshot = node.snapshot.load_full();
                        admission.follow(&snapshot, node.clock().now());
                    }
                    event
                }
                Command::Done => break,
            };
            if caller.is_superseded.load(SeqCst) {
                admission.supersede();
            }
            now = node.clock().now();
            command = admission.step(event, now);
        }

        let Conclusion { results, summary, ticket } = admission.conclude(now);
        let ticket = ticket.map(|(holdings, starts)| Ticket::new(node.clone(), holdings, starts));
        let decision = Decision::new(Guard::from_inner(snapshot), results, summary, ticket);
        decision.count();
        decision
    }
}

async fn wait(
    node: &Node,
    caller: &Caller,
    admission: &Admission<'_>,
    mut retry_at: Micros,
    deadline: Micros,
) -> Event {
    let clock = node.clock();
    if node.shared().is_some() && !clock.is_manual() {
        retry_at = retry_at.min(clock.now() + ASK_FLEET_EVERY);
    }
    let mut _alarm = None;
    let event = poll_fn(|context| {
        if caller.has_left.load(SeqCst) {
            return Poll::Ready(Event::CallerLeft);
        }
        let until = match admission.waiter().map(|waiter| waiter.turn(context.waker())) {
            Some(Turn::PushedOut) => return Poll::Ready(Event::PushedOut),
            Some(Turn::Woken) => return Poll::Ready(Event::Woken),
            Some(Turn::NotYet { is_head: true }) => retry_at.min(deadline),
            _ => deadline,
        };
        if clock.now() < until {
            _alarm = Some(clock.alarm(until, context.waker().clone()));
        }
        caller.is_waiting.store(true, SeqCst);
        if clock.now() < until { Poll::Pending } else { Poll::Ready(Event::Woken) }
    })
    .await;
    caller.is_waiting.store(false, SeqCst);
    event
}
