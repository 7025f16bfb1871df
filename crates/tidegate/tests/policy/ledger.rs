//! What a request took is given back or corrected once, however it ends.

use std::{
    pin::pin,
    task::{Context, Waker},
    time::Duration,
};

use pollster::block_on;
use tidegate::{Ending, Engine, Request};
use tidegate_testkit::wait_until;

use crate::engine;

const SECOND: Duration = Duration::from_secs(1);
const ABSURD: u64 = 99_999_999_999_999;

fn used(engine: &Engine, limit: &str) -> u64 {
    let key = engine.admin().keys_of(&Request::new().only(limit)).unwrap().remove(0);
    block_on(engine.admin().look_up(&key)).unwrap().used
}

fn poll_once(future: impl Future) {
    let _ = pin!(future).poll(&mut Context::from_waker(Waker::noop()));
}

#[test]
fn an_admitted_request_does_not_wait_for_an_alternative_that_refused_it() {
    let (engine, _) = engine(
        "limits:
  - {name: a, rate: 1/s, queue: 3, quota_mode: true}
  - {name: b, rate: 100/s, quota_mode: true}
  - {name: c, concurrency: 100}",
    );
    for _ in 0..4 {
        assert!(engine.check(&Request::new().only("a")).unwrap().is_allowed());
    }
    let decision = engine.submit(&Request::new()).unwrap().wait_unless_queued();
    assert!(decision.is_some_and(|decision| decision.is_allowed() && decision.delay().is_zero()));
}

#[test]
fn a_cancelled_wait_is_given_back_unless_a_later_turn_is_booked() {
    let (engine, _) = engine(
        "limits: [{name: pace, rate: 1/s, algorithm: leaky_bucket, queue: 9}, {name: c, concurrency: 9}, {name: total, rate: 99/day}]",
    );
    let _first = engine.check(&Request::new()).unwrap();
    let [mut second, mut third] = [(); 2].map(|()| {
        let mut pending = engine.submit(&Request::new()).unwrap();
        assert!(pending.wait_unless_queued().is_none());
        pending
    });
    assert!(second.wait_unless_queued().is_none() && third.wait_unless_queued().is_none());
    let next_turn = || engine.peek(&Request::new()).unwrap().wait().delay();
    drop(second);
    wait_until("the refund", || used(&engine, "total") == 2);
    assert_eq!(next_turn(), 3 * SECOND, "the third request still has the turn at two seconds");
    drop(third);
    wait_until("the refund", || used(&engine, "total") == 1);
    assert_eq!(next_turn(), 2 * SECOND);
}

#[test]
fn an_absurd_cost_locks_a_limit_for_a_few_periods_only() {
    let (refusing, clock) = engine("limits: [{name: l, rate: 100/s, charge_refused: true}]");
    assert!(!refusing.check(&Request::new().cost(ABSURD)).unwrap().is_allowed());
    assert_eq!(used(&refusing, "l"), 400);
    clock.advance(4 * SECOND);
    assert!(refusing.check(&Request::new()).unwrap().is_allowed());

    let (settling, _) = engine("limits: [{name: l, rate: 1/s}]");
    let decision = settling.check(&Request::new().settle()).unwrap();
    block_on(decision.ticket().unwrap().finished(Ending::success().with_cost(u64::MAX)));
    assert_eq!(settling.check(&Request::new()).unwrap().retry_after(), Some(4 * SECOND));
}

#[test]
fn a_finish_that_is_dropped_half_way_still_releases_every_permit() {
    let (engine, _) = engine("limits: [{name: a, concurrency: 1}, {name: b, concurrency: 1}]");
    let is_free = || used(&engine, "a") + used(&engine, "b") == 0;
    let ticket = || engine.check(&Request::new()).unwrap().take_ticket().unwrap();
    poll_once(ticket().finished(Ending::success()));
    wait_until("the permits", is_free);

    let text = block_on(engine.tickets().issue(ticket()));
    poll_once(engine.tickets().finish(&text, Ending::success()));
    wait_until("the permits", is_free);
}

#[test]
fn a_late_refund_gives_back_nothing_that_has_been_refilled() {
    let (engine, clock) = engine("limits: [{name: l, rate: 100k/min}]");
    let early = engine.check(&Request::new().cost(50_000).settle()).unwrap();
    clock.advance(60 * SECOND);
    assert!(engine.check(&Request::new().cost(100_000)).unwrap().is_allowed());
    block_on(early.ticket().unwrap().finished(Ending::success().with_cost(0)));
    assert_eq!(used(&engine, "l"), 100_000);
}

#[test]
fn a_caller_that_leaves_a_queue_is_not_refused_and_earns_no_strike() {
    let (engine, _) = engine(
        "limits: [{name: l, key: user, concurrency: 1, queue: 5, ban: {after: 1, within: 1h, for: 1h}}]",
    );
    let ann = Request::new().with("user", "ann");
    let running = engine.check(&ann).unwrap();
    assert!(engine.submit(&ann).unwrap().wait_unless_queued().is_none());
    block_on(running.ticket().unwrap().finished(Ending::success()));
    assert_eq!(engine.check(&ann).unwrap().status(), 200);
    assert_eq!(engine.stats().limits[0].refused, 0);
}

#[test]
fn a_waiter_is_let_in_by_a_reset_and_is_credited_to_its_limit_after_a_reload() {
    let (engine, _) = engine("limits: [{name: l, concurrency: 1, queue: 5}]");
    let _running = engine.check(&Request::new()).unwrap();
    let mut queued = engine.submit(&Request::new()).unwrap();
    assert!(queued.wait_unless_queued().is_none());
    engine
        .reload(
            "limits: [{name: new, rate: 9/s}, {name: l, concurrency: 1, queue: 5}]"
                .parse()
                .unwrap(),
        )
        .unwrap();
    assert!(queued.wait_unless_queued().is_none());

    let key = engine.admin().keys_of(&Request::new().only("l")).unwrap().remove(0);
    block_on(engine.admin().reset(&key)).unwrap();
    assert!(queued.wait_unless_queued().is_some_and(|decision| decision.is_allowed()));
    assert_eq!(engine.stats().limits.iter().map(|limit| limit.delayed).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn a_refused_request_pays_a_charge_refused_limit_once() {
    let (engine, clock) = engine(
        "limits: [{name: l, rate: 1/s, queue: 20, charge_refused: true}, {name: c, concurrency: 1}]",
    );
    let _running = engine.check(&Request::new()).unwrap();
    let mut waiting = [(); 3].map(|()| engine.submit(&Request::new()).unwrap());
    assert!(waiting.iter_mut().all(|pending| pending.wait_unless_queued().is_none()));
    clock.advance(SECOND);
    assert_eq!(waiting[0].wait_unless_queued().unwrap().status(), 503);
    assert_eq!(used(&engine, "l"), 3);
}

#[test]
fn a_permit_is_released_while_its_limit_is_out_of_the_policy() {
    let policy = "limits: [{name: l, concurrency: 1}]";
    let (engine, _) = engine(policy);
    let running = engine.check(&Request::new()).unwrap();
    engine.reload("limits: []".parse().unwrap()).unwrap();
    block_on(running.ticket().unwrap().finished(Ending::success()));
    engine.reload(policy.parse().unwrap()).unwrap();
    assert_eq!(used(&engine, "l"), 0);

    let ticket = engine.check(&Request::new()).unwrap().take_ticket().unwrap();
    let text = block_on(engine.tickets().issue(ticket));
    engine.reload("limits: []".parse().unwrap()).unwrap();
    block_on(engine.tickets().finish(&text, Ending::success())).unwrap();
    engine.reload(policy.parse().unwrap()).unwrap();
    assert_eq!(used(&engine, "l"), 0);
}

#[test]
fn an_override_reaches_requests_that_are_waiting() {
    let (engine, _) = engine("limits: [{name: l, concurrency: 1, queue: 5}]");
    let _running = engine.check(&Request::new()).unwrap();
    let mut queued = engine.submit(&Request::new()).unwrap();
    assert!(queued.wait_unless_queued().is_none());
    let key = engine.admin().keys_of(&Request::new().only("l")).unwrap().remove(0);
    let to = serde_json::Map::from_iter([("concurrency".to_owned(), 5.into())]);
    block_on(engine.admin().set_control(&key, tidegate::operate::Effect::Override { to }, SECOND))
        .unwrap();
    assert_eq!(queued.wait_unless_queued().unwrap().remaining(), Some(3));
}

crate::stores::on_every_store!(
    a_refused_request_pays_a_charge_refused_limit_once,
    a_permit_is_released_while_its_limit_is_out_of_the_policy,
    an_override_reaches_requests_that_are_waiting,
    an_admitted_request_does_not_wait_for_an_alternative_that_refused_it,
    a_cancelled_wait_is_given_back_unless_a_later_turn_is_booked,
    an_absurd_cost_locks_a_limit_for_a_few_periods_only,
    a_finish_that_is_dropped_half_way_still_releases_every_permit,
    a_late_refund_gives_back_nothing_that_has_been_refilled,
    a_caller_that_leaves_a_queue_is_not_refused_and_earns_no_strike,
    a_waiter_is_let_in_by_a_reset_and_is_credited_to_its_limit_after_a_reload,
);
