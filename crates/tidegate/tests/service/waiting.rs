//! Check, reserve, wait and pace, on a clock that the test moves.

use std::{sync::Arc, thread};

use futures_util::{StreamExt, stream};
use tidegate::{Algorithm, Engine, Limiter, LimiterBuilder, ManualClock, Pace, Request};

use crate::{ready, seconds};

fn on_a_clock(
    rate: &str,
    settings: impl FnOnce(LimiterBuilder) -> LimiterBuilder,
) -> (Limiter, ManualClock) {
    let clock = ManualClock::default();
    (settings(Limiter::builder(rate.parse().unwrap()).clock(&clock)).build().unwrap(), clock)
}

#[test]
fn waiters_go_in_order_under_every_algorithm() {
    for algorithm in Algorithm::ALL {
        let (limiter, clock) = on_a_clock("1/s", |builder| builder.algorithm(algorithm));
        let mut waits: Vec<_> = (0..4).map(|nth| (nth, limiter.wait("a"))).collect();
        let mut order = Vec::new();
        while !waits.is_empty() {
            let before = order.len();
            waits.retain_mut(|(nth, wait)| {
                ready(wait).map(|done| order.push(done.map(|()| *nth).unwrap())).is_none()
            });
            // The last in line is polled first from now on.
            waits.sort_by_key(|(nth, _)| -nth);
            assert!(order.len() - before <= 1, "{algorithm}");
            clock.advance(seconds(1));
        }
        assert_eq!(order, [0, 1, 2, 3], "{algorithm}");
    }
}

#[test]
fn a_cancelled_wait_costs_nothing_and_a_large_cost_is_not_starved() {
    let (limiter, clock) = on_a_clock("1/s", |builder| builder.burst(3));
    assert!(limiter.check_cost("a", 3).is_allowed());
    for _ in 0..100 {
        assert_eq!(ready(&mut limiter.wait("a").cost(3)), None);
    }
    let (mut large, mut small) = (limiter.wait("a").cost(3), limiter.wait("a"));
    for _ in 0..3 {
        assert_eq!((ready(&mut large), ready(&mut small)), (None, None));
        clock.advance(seconds(1));
    }
    assert_eq!((ready(&mut large), ready(&mut small)), (Some(Ok(())), None));
    assert_eq!(ready(&mut limiter.wait("b")), Some(Ok(())));
    clock.advance(seconds(1));
    assert_eq!(ready(&mut small), Some(Ok(())));
}

#[test]
fn a_wait_gives_up_as_soon_as_it_knows() {
    let (limiter, clock) = on_a_clock("1/10s", |builder| builder);
    let retry = |wait: &mut _| {
        ready(wait).map(|done: Result<(), tidegate::Refused>| done.unwrap_err().retry_after())
    };
    assert_eq!(retry(&mut limiter.wait("a").cost(2)), Some(None));
    limiter.wait("a").timeout(seconds(0)).blocking().unwrap();
    assert_eq!(retry(&mut limiter.wait("a").timeout(seconds(9))), Some(Some(seconds(10))));

    let (mut first, mut second) =
        (limiter.wait("a").timeout(seconds(10)), limiter.wait("a").timeout(seconds(15)));
    assert_eq!((ready(&mut first), ready(&mut second)), (None, None));
    clock.advance(seconds(10));
    assert_eq!((ready(&mut first), retry(&mut second)), (Some(Ok(())), Some(Some(seconds(10)))));
}

#[test]
fn moving_the_clock_wakes_a_blocked_thread() {
    let (limiter, clock) = on_a_clock("1/h", |builder| builder);
    assert!(limiter.check(()).is_allowed());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| limiter.wait(()).blocking());
        while clock.next_alarm().is_none() {
            thread::yield_now();
        }
        clock.advance(seconds(3_600));
        assert_eq!(waiter.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_cancelled_reservation_never_gives_two_callers_one_turn() {
    let (limiter, clock) = on_a_clock("1/s", |builder| builder);
    let reserve = || limiter.reserve("a", 1).unwrap();
    let (first, second, mut third) = (reserve(), reserve(), reserve());
    assert_eq!([first.delay(), second.delay(), third.delay()], [0, 1, 2].map(seconds));
    drop((first, second));
    assert_eq!(reserve().delay(), seconds(3));
    assert_eq!(reserve().delay(), seconds(3), "the last in line was given back");
    assert_eq!(ready(&mut third), None);
    clock.advance(seconds(2));
    assert_eq!(ready(&mut third), Some(()));
    drop(third);
    assert!(!limiter.check("a").is_allowed());
    assert_eq!(limiter.reserve("a", 2).unwrap_err().retry_after(), None);

    let (window, _) = on_a_clock("1/min", |builder| builder.algorithm(Algorithm::FixedWindow));
    window.reserve("a", 1).unwrap().blocking();
    assert_eq!(window.reserve("a", 1).unwrap_err().retry_after(), Some(seconds(60)));
}

#[test]
fn a_stream_is_paced_by_its_costs() {
    let (limiter, clock) = on_a_clock("10/s", |builder| builder);
    let mut items = stream::iter([10, 0, 30, 10]).paced_by(Arc::new(limiter), |cost| *cost);
    let mut times = Vec::new();
    for second in 0..6 {
        while let Some(Some(item)) = ready(&mut items.next()) {
            times.push((item, second));
        }
        clock.advance(seconds(1));
    }
    assert_eq!(times, [(10, 0), (0, 0), (30, 3), (10, 4)]);
}

#[test]
fn an_engine_waits_for_a_window_or_a_queue_within_the_timeout() {
    for limit in ["algorithm: fixed_window", "max_wait: 1h"] {
        let clock = ManualClock::default();
        let policy = format!("limits: [{{name: a, rate: 1/min, {limit}}}]").parse().unwrap();
        let (engine, request) =
            (Engine::builder(policy).clock(&clock).build().unwrap(), Request::new());
        let wait = |timeout| Box::pin(engine.wait(&request, seconds(timeout)));
        assert!(ready(&mut wait(0)).unwrap().is_ok());
        assert_eq!(ready(&mut wait(59)).unwrap().unwrap_err().limit(), Some("a"), "{limit}");
        let mut patient = wait(60);
        assert!(ready(&mut patient).is_none());
        clock.advance(seconds(60));
        assert!(ready(&mut patient).unwrap().unwrap().delay().is_zero(), "{limit}");
    }
}

#[test]
fn an_engines_wait_for_a_permit_ends_at_its_own_timeout() {
    let clock = ManualClock::default();
    let policy = "limits: [{name: a, concurrency: 1, max_wait: 30s}]".parse().unwrap();
    let (engine, request) =
        (Engine::builder(policy).clock(&clock).build().unwrap(), Request::new());
    let _holder = engine.check(&request).unwrap();
    let mut wait = Box::pin(engine.wait(&request, seconds(2)));
    assert!(ready(&mut wait).is_none());
    clock.advance(seconds(2));
    assert_eq!(ready(&mut wait).unwrap().unwrap_err().status(), 503);
}

#[test]
fn a_stream_that_nobody_reads_does_not_hold_up_another() {
    let (limiter, clock) = on_a_clock("1/s", |builder| builder);
    assert!(limiter.check(()).is_allowed());
    let [mut left, mut read] = [(); 2].map(|()| stream::iter([1]).paced(&limiter));
    assert_eq!((ready(&mut left.next()), ready(&mut read.next())), (None, None));
    clock.advance(seconds(1));
    assert_eq!(ready(&mut read.next()), Some(Some(1)));
}
