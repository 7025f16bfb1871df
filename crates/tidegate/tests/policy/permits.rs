//! No permit leaks, however a request or a wait ends.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use tidegate::{Ending, Engine, Request, TicketError};

use crate::{engine, racing::on_threads};

fn status(engine: &Engine) -> u16 {
    engine.check(&Request::new()).unwrap().status()
}

#[test]
fn a_panic_releases_the_permit_and_counts_as_an_error() {
    let (engine, _) =
        engine("limits: [{name: slots, concurrency: 1}, {name: breaker, breaker: {min_calls: 2}}]");
    for _ in 0..2 {
        let handler = || {
            let decision = engine.check(&Request::new()).unwrap();
            std::panic::resume_unwind(Box::new(decision.is_allowed()));
        };
        assert_eq!(
            catch_unwind(AssertUnwindSafe(handler)).unwrap_err().downcast_ref(),
            Some(&true)
        );
    }
    assert_eq!(engine.check(&Request::new()).unwrap().limit(), Some("breaker"));
}

#[test]
fn finishing_twice_releases_once() {
    let (engine, _) = engine("limits: [{name: l, concurrency: 2}]");
    let [first, _second] =
        [(); 2].map(|()| engine.check(&Request::new()).unwrap().take_ticket().unwrap());
    first.finish(Ending::success());
    first.finish(Ending::success());
    drop(first);
    let third = engine.check(&Request::new()).unwrap();
    assert_eq!((third.status(), status(&engine)), (200, 503));
}

#[test]
fn a_request_that_is_dropped_while_it_waits_is_charged_nowhere() {
    let (engine, clock) = engine(
        "limits: [{name: pace, rate: 1/s, queue: 5}, {name: quota, rate: 2/day}, {name: slots, concurrency: 1, queue: 1}]",
    );
    let running = engine.check(&Request::new()).unwrap();
    for waited in [0, 2] {
        let mut waiting = engine.submit(&Request::new()).unwrap();
        assert!(waiting.wait_unless_queued().is_none());
        clock.advance(Duration::from_secs(waited));
        assert!(waiting.wait_unless_queued().is_none());
        drop(waiting);
        // With Redis the refund is made in the background.
        let quota = Request::new().only("quota");
        tidegate_testkit::wait_until("the refund", || {
            engine.peek(&quota).unwrap().wait().is_allowed()
        });
    }
    drop(running);
    assert_eq!((status(&engine), status(&engine), clock.next_alarm()), (200, 429, None));
}

#[test]
fn an_end_that_is_never_reported_stays_counted() {
    let (engine, _) = engine("limits: [{name: l, rate: 1/h, count: {status: [401]}}]");
    pollster::block_on(
        engine.check(&Request::new()).unwrap().ticket().unwrap().finished(Ending::ignore()),
    );
    assert_eq!((status(&engine), status(&engine)), (200, 429));
}

#[test]
fn a_ticket_that_was_issued_lapses_unless_renewed_and_can_still_be_settled() {
    let (engine, clock) =
        engine("limits: [{name: slots, concurrency: 1, hold: 10s}, {name: tokens, rate: 100/day}]");
    let ticket = engine.check(&Request::new().cost(90)).unwrap().take_ticket().unwrap();
    let ticket = pollster::block_on(engine.tickets().issue(ticket));
    for _ in 0..3 {
        clock.advance(Duration::from_secs(9));
        assert_eq!(
            (pollster::block_on(engine.tickets().renew(&ticket)), status(&engine)),
            (Ok(()), 503)
        );
    }
    clock.advance(Duration::from_secs(10));
    engine.reclaim();
    assert_eq!(pollster::block_on(engine.tickets().renew(&ticket)), Err(TicketError::Unknown));
    assert_eq!(
        pollster::block_on(engine.tickets().finish(&ticket, Ending::success().with_cost(5))),
        Ok(())
    );
    assert!(engine.check(&Request::new().cost(95)).unwrap().is_allowed());
}

#[test]
fn threads_that_queue_on_the_real_clock_never_exceed_the_limit_and_all_get_through() {
    let engine =
        Engine::new("limits: [{name: l, concurrency: 3, max_wait: 1m}]".parse().unwrap()).unwrap();
    let in_flight = AtomicU64::new(0);
    let work = |_| {
        let decision = engine.check(&Request::new()).unwrap();
        let others = in_flight.fetch_add(1, SeqCst);
        std::thread::yield_now();
        in_flight.fetch_sub(1, SeqCst);
        decision.is_allowed() && others < 3
    };
    assert!(on_threads(|_| (0..2_000).all(work)).into_iter().all(|all_went_well| all_went_well));
}

#[test]
fn a_wait_ends_on_the_real_clock() {
    let engine =
        Engine::new("limits: [{name: l, concurrency: 1, max_wait: 20ms}]".parse().unwrap())
            .unwrap();
    let _running = engine.check(&Request::new()).unwrap();
    let refused = engine.check(&Request::new()).unwrap();
    assert!(refused.status() == 503 && refused.waited() >= Duration::from_millis(20));
}

#[test]
fn an_error_that_is_reported_late_still_reaches_the_breaker() {
    let (engine, clock) = engine("limits: [{name: l, breaker: {min_calls: 1, slow: 1h}}]");
    let ticket = engine.check(&Request::new()).unwrap().take_ticket().unwrap();
    let ticket = pollster::block_on(engine.tickets().issue(ticket));
    clock.advance(Duration::from_secs(120));
    engine.reclaim();
    assert_eq!(
        (pollster::block_on(engine.tickets().finish(&ticket, Ending::error())), status(&engine)),
        (Ok(()), 503)
    );
}

#[test]
fn a_ticket_that_is_never_finished_is_not_a_slow_call() {
    let (engine, clock) = engine("limits: [{name: l, breaker: {min_calls: 1, slow: 1s}}]");
    let ticket = engine.check(&Request::new()).unwrap().take_ticket().unwrap();
    pollster::block_on(engine.tickets().issue(ticket));
    clock.advance(Duration::from_secs(3_600));
    engine.reclaim();
    assert_eq!(status(&engine), 200);
}

#[test]
fn a_batch_does_not_wait_for_its_own_permits() {
    let (engine, _) = engine("limits: [{name: l, concurrency: 1, queue: 5}]");
    let mut pending = engine
        .submit_each([Request::new(), Request::new()].iter().zip(std::iter::repeat(false)))
        .unwrap();
    let decisions: Vec<_> =
        pending.iter_mut().map(|one| one.wait_unless_queued().unwrap()).collect();
    assert_eq!((decisions[0].status(), decisions[1].status()), (200, 503));
}

#[test]
fn a_reload_that_removes_or_shadows_a_limit_lets_its_waiters_through() {
    for limit in ["{name: other, rate: 9/s}", "{name: l, concurrency: 1, queue: 5, shadow: true}"] {
        let (engine, _) = engine("limits: [{name: l, concurrency: 1, queue: 5}]");
        let _running = engine.check(&Request::new()).unwrap();
        let mut waiting = engine.submit(&Request::new()).unwrap();
        engine.reload(format!("limits: [{limit}]").parse().unwrap()).unwrap();
        assert_eq!((status(&engine), waiting.wait_unless_queued().unwrap().status()), (200, 200));
    }
}

#[test]
fn waiters_and_tickets_are_bounded() {
    let (queueing, _clock) = engine("limits: [{name: l, concurrency: 1, max_wait: 1h}]");
    let request = Request::new();
    let mut all: Vec<_> = (0..100_002).map(|_| queueing.submit(&request).unwrap()).collect();
    let mut answer = |nth: usize| all[nth].wait_unless_queued().map(|decision| decision.status());
    assert_eq!([answer(100_000), answer(100_001)], [None, Some(503)]);

    let clock = tidegate::ManualClock::default();
    let policy = "limits: [{name: l, key: user, concurrency: 1, hold: 10s}]".parse().unwrap();
    let engine = Engine::builder(policy).clock(&clock).max_tickets(3).build().unwrap();
    let hand_out = |user: &str| {
        let mut decision = engine.check(&Request::new().with("user", user)).unwrap();
        let ticket = decision.take_ticket().ok_or(decision.status())?;
        Ok::<_, u16>(pollster::block_on(engine.tickets().issue(ticket)))
    };
    let finish =
        |ticket: &str| pollster::block_on(engine.tickets().finish(ticket, Ending::success()));
    let [first, second, _] = ["a", "b", "c"].map(|user| hand_out(user).unwrap());
    assert_eq!(hand_out("d"), Err(503));
    assert!(engine.check(&Request::new()).unwrap().is_allowed(), "it needs no ticket");
    finish(&second).unwrap();
    assert_eq!(hand_out("a"), Err(429), "no running ticket was given up");

    clock.advance(Duration::from_secs(10));
    let newest = ["d", "e", "f"].map(|user| hand_out(user).unwrap());
    assert!(finish(&first).is_err() && newest.iter().all(|ticket| finish(ticket).is_ok()));
}

crate::stores::on_every_store!(
    a_panic_releases_the_permit_and_counts_as_an_error,
    finishing_twice_releases_once,
    a_request_that_is_dropped_while_it_waits_is_charged_nowhere,
    an_end_that_is_never_reported_stays_counted,
    a_ticket_that_was_issued_lapses_unless_renewed_and_can_still_be_settled,
    an_error_that_is_reported_late_still_reaches_the_breaker,
    a_ticket_that_is_never_finished_is_not_a_slow_call,
    a_batch_does_not_wait_for_its_own_permits,
    a_reload_that_removes_or_shadows_a_limit_lets_its_waiters_through,
);
