//! `fair_by` and `weight`: who goes next, and who is refused.

mod shares;
mod traffic;

use std::time::Duration;

use pollster::block_on;
use tidegate::{Decision, Ending, Engine, Pending, Request, Signals};

use crate::engine;

fn of(tenant: &'static str) -> Request<'static> {
    Request::new().with("tenant", tenant)
}

/// Requests that wait, and the names of their tenants.
#[derive(Default)]
struct Waiting(Vec<(&'static str, Pending)>);

impl Waiting {
    fn add(&mut self, engine: &Engine, tenant: &'static str, count: usize) {
        for _ in 0..count {
            assert!(engine.peek(&of(tenant)).unwrap().wait().would_queue(), "{tenant}");
            let mut pending = engine.submit(&of(tenant)).unwrap();
            assert!(pending.wait_unless_queued().is_none());
            self.0.push((tenant, pending));
        }
    }

    fn take_decided(&mut self) -> Option<(&'static str, Decision)> {
        let mut decided = self.0.iter_mut().enumerate();
        let (at, decision) =
            decided.find_map(|(at, (_, pending))| Some((at, pending.wait_unless_queued()?)))?;
        Some((self.0.remove(at).0, decision))
    }
}

fn finish(decision: &Decision) {
    block_on(decision.ticket().unwrap().finished(Ending::success()));
}

#[test]
fn tenants_take_turns_at_a_permit() {
    let (engine, clock) = engine("limits: [{name: l, concurrency: 1, fair_by: tenant}]");
    let (mut running, mut waiting, mut order) =
        (engine.check(&of("a")).unwrap(), Waiting::default(), String::new());
    waiting.add(&engine, "a", 4);
    waiting.add(&engine, "b", 2);
    for _ in 0..6 {
        clock.advance(Duration::from_millis(10));
        finish(&running);
        let (tenant, decision) = waiting.take_decided().unwrap();
        (running, order) = (decision, order + tenant);
    }
    assert_eq!(order, "ababaa");
}

#[test]
fn tenants_take_turns_at_a_rate_and_a_waiter_is_charged_nowhere() {
    for settings in ["burst: 1", "burst: 1, sync: lease", "algorithm: sliding_log"] {
        let (engine, clock) = engine(&format!(
            "limits: [{{name: l, rate: 1/100ms, {settings}, fair_by: tenant}}, {{name: quota, rate: 100/day}}]"
        ));
        let (mut waiting, mut order) = (Waiting::default(), String::new());
        assert!(engine.check(&of("a")).unwrap().is_allowed());
        waiting.add(&engine, "a", 4);
        waiting.add(&engine, "b", 2);
        for _ in 0..4 {
            assert!(waiting.take_decided().is_none());
            clock.advance(Duration::from_millis(100));
            order += waiting.take_decided().unwrap().0;
        }
        assert_eq!(order, "abab", "{settings}");
        assert_eq!(engine.check(&Request::new().only("quota")).unwrap().remaining(), Some(94));
    }
}

#[test]
fn a_full_queue_drops_from_its_longest_tenant() {
    let (engine, _) = engine("limits: [{name: l, concurrency: 1, fair_by: tenant, queue: 4}]");
    let (_running, mut waiting) = (engine.check(&of("a")).unwrap(), Waiting::default());
    waiting.add(&engine, "a", 4);
    for _ in 0..2 {
        assert!(!engine.peek(&of("a")).unwrap().wait().would_queue());
        assert_eq!(engine.check(&of("a")).unwrap().status(), 503);
        waiting.add(&engine, "b", 1);
        let (tenant, refusal) = waiting.take_decided().unwrap();
        assert_eq!((tenant, refusal.retry_after()), ("a", Some(Duration::from_secs(1))));
    }
    assert_eq!(engine.check(&of("b")).unwrap().status(), 503);
}

#[test]
fn a_reserve_goes_first_and_a_cancelled_waiter_passes_its_turn_on() {
    let (engine, _) = engine(
        "limits: [{name: l, concurrency: 1, fair_by: tenant, reserve: {match: {tenant: vip}, share: 10%}}]",
    );
    let (running, mut waiting) = (engine.check(&of("vip")).unwrap(), Waiting::default());
    waiting.add(&engine, "a", 1);
    waiting.add(&engine, "b", 1);
    waiting.add(&engine, "vip", 1);
    finish(&running);
    let (tenant, running) = waiting.take_decided().unwrap();
    assert_eq!(tenant, "vip");
    finish(&running);
    drop(waiting.0.remove(0));
    assert_eq!(waiting.take_decided().unwrap().0, "b");
}

#[test]
fn two_fair_limits_that_rank_tenants_oppositely_serve_everyone() {
    let limit = |name, heavy| {
        format!(
            "{{name: {name}, concurrency: 1, fair_by: tenant, overrides: [{{match: {{tenant: {heavy}}}, weight: 9}}]}}"
        )
    };
    let (engine, clock) = engine(&format!("limits: [{}, {}]", limit("l", "a"), limit("m", "b")));
    let (mut running, mut waiting) =
        (engine.check(&of("a").only("m")).unwrap(), Waiting::default());
    waiting.add(&engine, "a", 2);
    let other = engine.check(&of("b").only("l")).unwrap();
    waiting.add(&engine, "b", 2);
    finish(&other);
    for _ in 0..4 {
        clock.advance(Duration::from_millis(10));
        finish(&running);
        running = (0..4).find_map(|_| waiting.take_decided()).unwrap().1;
        assert!(running.is_allowed());
    }
}

#[test]
fn a_token_that_is_due_after_the_longest_wait_is_not_waited_for() {
    let (engine, _) = engine("limits: [{name: l, rate: 60/min, cost: 60, fair_by: tenant}]");
    assert!(engine.check(&of("a")).unwrap().is_allowed());
    let refusal = engine.submit(&of("b")).unwrap().wait_unless_queued().unwrap();
    assert_eq!(refusal.retry_after(), Some(Duration::from_secs(60)));
}

#[test]
fn a_request_that_cannot_be_given_room_pushes_nobody_out() {
    let (engine, _) =
        engine("limits: [{name: l, concurrency: 50, cost: size, fair_by: tenant, queue: 100}]");
    let sized = |tenant, size| of(tenant).with("size", size);
    let _running = engine.check(&sized("a", "50")).unwrap();
    let mut waiting = Waiting::default();
    waiting.add(&engine, "a", 60);
    waiting.add(&engine, "b", 40);
    assert!(!engine.peek(&sized("c", "50")).unwrap().wait().would_queue());
    assert_eq!(engine.check(&sized("c", "50")).unwrap().status(), 503);
    assert!(waiting.take_decided().is_none());
}

#[test]
fn auto_takes_a_request_that_is_never_reported_for_no_timeout() {
    let (engine, clock) = engine("limits: [{name: l, concurrency: auto}]");
    for _ in 0..5 {
        let running = [(); 30].map(|()| engine.check(&Request::new()).unwrap());
        assert!(running.iter().all(Decision::is_allowed));
        clock.advance(Duration::from_millis(200));
    }
}

#[test]
fn a_waiter_that_is_pushed_out_of_a_limit_that_has_gone_is_charged_to_the_rest() {
    let quota = "{name: quota, rate: 100/day}";
    let (engine, _) = engine(&format!(
        "limits: [{{name: l, concurrency: 1, fair_by: tenant, queue: 2}}, {quota}]"
    ));
    let (_running, mut waiting) = (engine.check(&of("a")).unwrap(), Waiting::default());
    waiting.add(&engine, "a", 2);
    waiting.add(&engine, "b", 1);
    engine.reload(format!("limits: [{quota}]").parse().unwrap()).unwrap();
    assert!((0..3).all(|_| waiting.take_decided().unwrap().1.is_allowed()));
    assert_eq!(engine.check(&Request::new()).unwrap().remaining(), Some(95));
}

#[test]
fn explain_names_the_tenant_and_its_weight() {
    let (engine, _) = engine(
        "limits: [{name: l, concurrency: 5, fair_by: tenant, overrides: [{match: {tenant: b}, weight: 0.5}]}]",
    );
    let reason = |request| engine.explain(&request).unwrap().limits.remove(0).reason;
    assert!(
        reason(of("b")).contains("the share for tenant=b has a weight of 0.5"),
        "{}",
        reason(of("b"))
    );
    assert!(
        reason(Request::new())
            .contains("the share for all requests with no tenant has a weight of 1")
    );
}

#[test]
fn adapt_says_when_it_has_no_signal() {
    let (engine, clock) =
        engine("limits: [{name: l, rate: 9/s, adapt: {floor: 1/s, latency: 1s}}]");
    let lacks_signal = || engine.stats().limits[0].lacks_signal;
    assert!(!lacks_signal());
    drop(engine.check(&Request::new()));
    assert!(lacks_signal());
    engine.report(Signals { cpu: Some(0.5), ..Signals::default() });
    assert!(lacks_signal());
    engine.report(Signals { latency: Some(Duration::ZERO), ..Signals::default() });
    assert!(!lacks_signal());
    clock.advance(Duration::from_secs(11));
    assert!(lacks_signal());
    finish(&engine.check(&Request::new()).unwrap());
    assert!(!lacks_signal());
}

crate::stores::on_every_store!(
    tenants_take_turns_at_a_permit,
    tenants_take_turns_at_a_rate_and_a_waiter_is_charged_nowhere,
    a_full_queue_drops_from_its_longest_tenant,
    a_reserve_goes_first_and_a_cancelled_waiter_passes_its_turn_on,
    two_fair_limits_that_rank_tenants_oppositely_serve_everyone,
    a_token_that_is_due_after_the_longest_wait_is_not_waited_for,
);
