//! Orders of events that are too rare, or too slight in their effect, for the random runs to be relied on.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use parking_lot::Mutex;
use pollster::block_on;

use super::{
    run::poll,
    store::{Delivery, Link, Server},
};
use crate::{
    Call, Decision, Descriptor, Ending, Engine, ManualClock, Pending, Request, TicketError,
    store::fleet::Fleet,
};

fn node(server: &Arc<Mutex<Server>>, id: &str, policy: &str) -> (Engine, Arc<Link>) {
    node_on(&ManualClock::default(), server, id, policy)
}

pub(super) fn node_on(
    clock: &ManualClock,
    server: &Arc<Mutex<Server>>,
    id: &str,
    policy: &str,
) -> (Engine, Arc<Link>) {
    server.lock().nodes = 1;
    let link = Link::new(server, clock.into(), id.into(), false);
    let shared = link.clone();
    let builder = Engine::builder(policy.parse().unwrap()).clock(clock);
    let builder = builder.fleet(Box::new(|clock| Ok(Fleet::join(shared, clock.clone(), true))));
    (builder.build().unwrap(), link)
}

fn is_allowed(engine: &Engine, request: &Request<'_>) -> bool {
    engine.check(request).unwrap().is_allowed()
}

/// Answers every call that the request makes from here on.
fn answered(mut pending: Pending, link: &Link) -> Decision {
    loop {
        if let Poll::Ready(decision) = poll(Pin::new(&mut pending)) {
            return decision;
        }
        assert!(link.deliver(Delivery::Answered), "the request waits for nothing");
    }
}

pub(super) fn used(engine: &Engine, limit: &str) -> u64 {
    let key = engine.admin().keys_of(&Request::new().only(limit)).unwrap().remove(0);
    block_on(engine.admin().look_up(&key)).unwrap().used
}

#[test]
fn a_ticket_whose_record_was_written_unanswered_is_settled_once() {
    let server = Arc::default();
    let [(issuer, link), (other, _)] =
        ["a", "b"].map(|id| node(&server, id, "limits: [{name: l, rate: 100/day}]"));
    let ticket = issuer.check(&Request::new().settle()).unwrap().take_ticket().unwrap();
    server.lock().is_slow = true;
    let mut issuing = pin!(issuer.tickets().issue(ticket));
    assert!(poll(issuing.as_mut()).is_pending() && link.deliver(Delivery::Unanswered));
    let Poll::Ready(text) = poll(issuing) else { panic!("the ticket was not issued") };

    server.lock().is_slow = false;
    let finish =
        |engine: &Engine| block_on(engine.tickets().finish(&text, Ending::success().with_cost(10)));
    assert_eq!([finish(&issuer), finish(&other)], [Ok(()), Err(TicketError::Unknown)]);
    assert_eq!(used(&issuer, "l"), 10);
}

#[test]
fn a_call_that_was_allowed_without_the_store_is_charged_once_everywhere() {
    let server = Arc::default();
    let (engine, link) = node(
        &server,
        "a",
        "limits: [{name: shared, rate: 9/day}, {name: local, rate: 1/day, sync: local}]",
    );
    server.lock().is_slow = true;
    let descriptors = [Descriptor::new([("a", "b")])];
    let answer = block_on(engine.decide_call_by(Call::new("d", &descriptors), async {})).unwrap();
    assert!(answer.decision().is_allowed() && link.deliver(Delivery::Answered));

    server.lock().is_slow = false;
    link.run_tasks();
    assert_eq!([used(&engine, "shared"), used(&engine, "local")], [1, 1]);
}

#[test]
fn a_local_counter_that_refills_during_a_call_lets_nothing_in_uncharged() {
    let (clock, server) = (ManualClock::default(), Arc::default());
    let policy = "limits:
      - {name: shared, rate: 100/day}
      - {name: leased, rate: 1000/s, sync: lease}
      - {name: local, rate: 1/min, burst: 2, sync: local, cost: 1}";
    let (engine, link) = node_on(&clock, &server, "a", policy);
    assert!(is_allowed(&engine, &Request::new()) && is_allowed(&engine, &Request::new()));

    // The lease is too small for this cost, so the request first gives it back.
    server.lock().is_slow = true;
    let pending = engine.submit(&Request::new().cost(5).settle()).unwrap();
    clock.advance(Duration::from_secs(60));
    let decision = answered(pending, &link);
    server.lock().is_slow = false;
    assert_eq!((decision.status(), used(&engine, "shared")), (429, 2));
}

#[test]
fn a_request_whose_reply_was_lost_is_not_charged_again_on_its_next_try() {
    let server = Arc::default();
    let policy = "limits:
      - {name: shared, rate: 100/day}
      - {name: first, rate: 2/min, quota_mode: true, cost: 2}
      - {name: second, rate: 9/day, quota_mode: true}";
    let clock = ManualClock::default();
    let (engine, link) = node_on(&clock, &server, "a", policy);
    // Among two nodes, this one's share of `first` is too small, so the request is tried again without it.
    server.lock().nodes = 2;
    engine.reload(policy.parse().unwrap()).unwrap();
    server.lock().is_slow = true;
    let pending = engine.submit(&Request::new()).unwrap();
    assert!(link.deliver(Delivery::Unanswered) && answered(pending, &link).is_allowed());
    server.lock().is_slow = false;
    assert!(link.answer_late(false));
    for _ in 0..3 {
        link.run_tasks();
        clock.advance(Duration::from_secs(1));
    }
    assert_eq!(used(&engine, "shared"), 1);
}

#[test]
fn a_request_that_makes_no_call_leaves_the_refresh_of_a_counter_to_the_next() {
    let (clock, server) = (ManualClock::default(), Arc::default());
    let policy = "limits: [{name: old, rate: 1/day}, {name: new, key: user, rate: 1/day}]";
    let [(engine, _), (other, _)] = ["a", "b"].map(|id| node_on(&clock, &server, id, policy));
    let ann = Request::new().with("user", "ann");
    assert!(is_allowed(&engine, &Request::new()));
    clock.advance(Duration::from_millis(950));
    assert!(is_allowed(&engine, &ann.clone().only("new")));
    let old = other.admin().keys_of(&Request::new().only("old")).unwrap().remove(0);
    block_on(other.admin().reset(&old)).unwrap();

    assert!(!is_allowed(&engine, &ann));
    assert!(is_allowed(&engine, &Request::new()));
}

#[test]
fn one_empty_shard_does_not_refuse_a_request_that_can_wait_for_its_permit() {
    let (clock, server) = (ManualClock::default(), Arc::default());
    let policy = "limits:
      - {name: sharded, rate: 4/day, shards: 2}
      - {name: permit, concurrency: 1, max_wait: 1s}";
    let [(engine, link), (other, _)] = ["a", "b"].map(|id| node_on(&clock, &server, id, policy));
    assert!(is_allowed(&other, &Request::new().cost(2).only("sharded")));
    let running = other.check(&Request::new().only("permit")).unwrap();

    let mut pending = engine.submit(&Request::new()).unwrap();
    assert!(poll(Pin::new(&mut pending)).is_pending());
    drop(running);
    clock.advance(Duration::from_secs(1));
    assert!(answered(pending, &link).is_allowed());
}
