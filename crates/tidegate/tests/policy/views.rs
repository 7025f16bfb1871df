//! A peek, `explain` and a look-up give the answer that the real decision would, and change nothing.

use std::time::Duration;

use pollster::block_on;
use tidegate::{Ending, Engine, Request, Signals};

use crate::engine;

fn ann() -> Request<'static> {
    Request::new().with("user", "ann")
}

/// Says how many of ten requests pass. Each is peeked at twice first, and keeps its permits.
fn admitted_as_foreseen(engine: &Engine, request: &Request<'_>) -> usize {
    let decide = || {
        let peek = || format!("{:?}", engine.peek(request).unwrap().wait());
        let (first, second) = (peek(), peek());
        let decision = engine.check(request).unwrap();
        assert_eq!([&first, &second], [&format!("{decision:?}"); 2]);
        decision
    };
    [(); 10].map(|()| decide()).iter().filter(|decision| decision.is_allowed()).count()
}

#[test]
fn a_peek_is_the_next_decision() {
    for (settings, expected) in [
        ("rate: 3/min", 3),
        ("rate: 3/min, queue: 2", 5),
        ("rate: 3/day", 3),
        ("rate: 3/min, algorithm: sliding_log", 3),
        ("rate: 3/min, algorithm: sliding_window", 3),
        ("rate: 3/min, charge_refused: true", 3),
        ("rate: 3/min, ban: {after: 2, within: 1h, for: 1h}", 3),
        ("rate: 8/min, reserve: {match: {user: bob}, share: 50%}", 4),
        ("rate: 9/min, warm_up: 1h", 3),
        ("rate: 9/min, adapt: {floor: 3/min, cpu: 50%}", 3),
        ("rate: 3/min, shadow: true", 10),
        ("concurrency: 2", 2),
        ("concurrency: {min: 1, max: 4}", 4),
    ] {
        let (engine, clock) = engine(&format!("limits: [{{name: l, key: user, {settings}}}]"));
        engine.report(Signals { cpu: Some(0.9), ..Signals::default() });
        clock.advance(Duration::from_secs(5));
        assert_eq!(admitted_as_foreseen(&engine, &ann()), expected, "{settings}");
        let stats = &engine.stats().limits[0];
        assert_eq!(stats.allowed + stats.delayed + stats.refused + stats.shadow_refused, 10);
    }
}

#[test]
fn a_peek_takes_neither_a_breakers_probe_nor_a_place_in_a_queue() {
    let (fused, clock) = engine("limits: [{name: l, breaker: {min_calls: 1, open_for: 1s}}]");
    fused.check(&ann()).unwrap().ticket().unwrap().finish(Ending::error());
    clock.advance(Duration::from_secs(1));
    assert_eq!(admitted_as_foreseen(&fused, &ann()), 1);

    let (engine, _) = engine("limits: [{name: l, concurrency: 1, queue: 1}]");
    let _running = engine.check(&ann()).unwrap();
    assert!(engine.peek(&ann()).unwrap().wait().would_queue());
    let mut queued = engine.submit(&ann()).unwrap();
    assert!(queued.wait_unless_queued().is_none());
    assert!(!engine.peek(&ann()).unwrap().wait().would_queue(), "the queue is full");
}

#[test]
fn looking_up_a_key_leaves_its_ban_alone() {
    for rate in ["5/10min", "5/day", "5/10min, algorithm: sliding_log"] {
        let (engine, _) = engine(&format!(
            "limits: [{{name: l, key: user, on_store_error: deny, ban: {{after: 2, within: 1h, for: 15m}}, rate: {rate}}}]"
        ));
        let key = engine.admin().keys_of(&ann()).unwrap().remove(0);
        let banned_for = || block_on(engine.admin().look_up(&key)).unwrap().banned_for;
        for status in [200, 200, 200, 200, 200, 429, 429] {
            assert_eq!(banned_for(), None);
            assert_eq!(engine.check(&ann()).unwrap().status(), status);
        }
        assert_eq!(banned_for(), Some(Duration::from_secs(900)));
    }
}

#[test]
fn explain_agrees_about_limits_that_are_replaced_or_not_asked() {
    let (engine, _) = engine(
        "limits:
  - {name: base, key: team, on_missing: deny, rate: 1/h}
  - {name: priced, cost: price, rate: 1/h}
  - {name: vip, match: {user: ann}, replaces: [base, priced], rate: 5/h}",
    );
    let applying = |request: &Request<'_>| {
        let limits = engine.explain(request).unwrap().limits;
        limits.into_iter().filter(|limit| limit.applies).map(|limit| limit.name).collect::<Vec<_>>()
    };
    let vip = ann().with("price", "free");
    assert_eq!(engine.check(&vip).unwrap().status(), 200);
    assert_eq!(applying(&vip), ["vip"]);
    assert_eq!(engine.check(&Request::new()).unwrap().status(), 403);
    assert_eq!(applying(&Request::new().only("priced")), ["priced"]);
}

#[test]
fn a_look_up_shows_a_rate_that_is_warming_up() {
    let (engine, _) = engine("limits: [{name: l, key: user, rate: 60/min, warm_up: 1h}]");
    assert_eq!(engine.check(&ann().cost(15)).unwrap().remaining(), Some(5));
    let usage =
        block_on(engine.admin().look_up(&engine.admin().keys_of(&ann()).unwrap()[0])).unwrap();
    assert_eq!((usage.capacity, usage.used), (Some(20), 15));
    for words in [&usage.allowance, &engine.explain(&ann()).unwrap().limits[0].reason] {
        assert!(words.ends_with("lowered to 33% by `warm_up`"), "{words}");
    }
}

#[test]
fn a_refusal_gives_no_figure_that_is_not_true() {
    let (engine, _) =
        engine("limits: [{name: user, key: user, rate: 10/h}, {name: total, rate: 5/h}]");
    let check = |request: Request<'_>| engine.check(&request).unwrap();
    assert!(check(ann().cost(3)).is_allowed());
    assert_eq!(check(ann().cost(11).only("user")).remaining(), Some(7));

    let bob = || Request::new().with("user", "bob");
    assert!(check(bob().only("user")).is_allowed() && check(ann().cost(2)).is_allowed());
    let refused = check(bob());
    assert_eq!(refused.limit(), Some("total"));
    assert_eq!(check(bob().cost(11)).retry_after(), None);
    assert!(refused.limits().all(|(name, verdict)| name == "total" || verdict.remaining() == 9));
}

crate::stores::on_every_store!(
    a_refusal_gives_no_figure_that_is_not_true,
    a_look_up_shows_a_rate_that_is_warming_up,
    a_peek_is_the_next_decision,
    a_peek_takes_neither_a_breakers_probe_nor_a_place_in_a_queue,
    looking_up_a_key_leaves_its_ban_alone,
    explain_agrees_about_limits_that_are_replaced_or_not_asked,
);
