//! Figures, controls and saved state, on a virtual clock.

use std::time::Duration;

use pollster::block_on;
use serde_json::json;
use tidegate::{
    Engine, ManualClock, Request,
    operate::{CounterKey, Effect, SavedState, StateError},
};

use crate::engine;

const MINUTE: Duration = Duration::from_secs(60);

fn user(name: &str) -> Request<'_> {
    Request::new().with("user", name)
}

fn admitted(engine: &Engine, request: &Request<'_>) -> usize {
    (0..20).filter(|_| engine.check(request).unwrap().is_allowed()).count()
}

fn key(engine: &Engine, request: Request<'_>) -> CounterKey {
    engine.admin().keys_of(&request).unwrap().remove(0)
}

fn to(numbers: serde_json::Value) -> Effect {
    Effect::Override { to: serde_json::from_value(numbers).unwrap() }
}

#[test]
fn each_limit_counts_its_own_part() {
    let (engine, clock) = engine(
        "limits: [{name: each, key: user, rate: 1/min, queue: 1}, {name: all, rate: 9/h}, {name: open, concurrency: 2, queue: 1}]",
    );
    let first = engine.check(&user("ann")).unwrap();
    let mut delayed = engine.submit(&user("ann")).unwrap();
    assert!(delayed.wait_unless_queued().is_none());
    assert!(!engine.check(&user("ann")).unwrap().is_allowed());
    let second = engine.check(&Request::new()).unwrap();
    clock.advance(MINUTE - Duration::from_secs(1));
    let mut queued = engine.submit(&Request::new()).unwrap();
    assert!(queued.wait_unless_queued().is_none());
    let open = &engine.stats().limits[2];
    assert_eq!((open.in_flight, open.concurrency, open.queue.unwrap().0), (Some(2), Some(2), 1));

    clock.advance(Duration::from_millis(500));
    let finish = |decision: tidegate::Decision| {
        block_on(decision.ticket().unwrap().finished(tidegate::Ending::success()))
    };
    finish(first);
    finish(second);
    finish(queued.wait_unless_queued().unwrap());
    clock.advance(Duration::from_millis(500));
    drop(delayed.wait_unless_queued().unwrap());
    let limits = engine.stats().limits;
    let counts: Vec<_> =
        limits.iter().map(|one| (one.allowed, one.delayed, one.refused, one.missing_key)).collect();
    assert_eq!(counts, [(1, 1, 1, 2), (4, 0, 0, 0), (3, 1, 0, 0)]);
    let (waiting, waits) = limits[2].queue.unwrap();
    assert_eq!(
        (limits[2].in_flight, waiting, waits.sum()),
        (Some(0), 0, Duration::from_millis(500))
    );
    assert_eq!(limits[0].queue.unwrap().1.sum(), MINUTE);
}

#[test]
fn controls_hold_for_their_time_and_over_a_reload() {
    let policy = "limits: [{name: each, key: user, rate: 3/day}]";
    let (engine, clock) = engine(policy);
    let [ann, bob, eve] = ["ann", "bob", "eve"].map(|name| key(&engine, user(name)));
    assert_eq!(admitted(&engine, &user("ann")), 3);
    block_on(engine.admin().set_control(&ann, to(json!({"rate": "5/day"})), MINUTE)).unwrap();
    block_on(engine.admin().set_control(&bob, Effect::Ban, 2 * MINUTE)).unwrap();
    block_on(engine.admin().set_control(&eve, to(json!({"unlimited": true})), MINUTE)).unwrap();
    engine.reload(policy.parse().unwrap()).unwrap();
    assert_eq!(
        ["ann", "bob", "eve", "joe"].map(|name| admitted(&engine, &user(name))),
        [2, 0, 20, 3]
    );
    let refused = engine.check(&user("bob")).unwrap();
    assert_eq!(
        (refused.status(), refused.limit(), refused.retry_after()),
        (429, Some("each"), Some(2 * MINUTE))
    );
    let standing = block_on(engine.admin().look_up(&ann)).unwrap();
    assert_eq!((standing.capacity, standing.used), (Some(5), 5));

    clock.advance(MINUTE);
    block_on(engine.admin().reset(&ann)).unwrap();
    assert_eq!(["ann", "bob", "eve"].map(|name| admitted(&engine, &user(name))), [3, 0, 3]);
    let shadow = block_on(engine.admin().shadow("each", MINUTE)).unwrap();
    assert_eq!(["ann", "bob"].map(|name| admitted(&engine, &user(name))), [20, 0]);
    assert!(block_on(engine.admin().lift(&shadow.id())).unwrap());
    clock.advance(MINUTE);
    assert_eq!(["ann", "bob"].map(|name| admitted(&engine, &user(name))), [0, 3]);
    assert_eq!(engine.admin().controls(), []);

    let error =
        block_on(engine.admin().set_control(&ann, to(json!({"rate": "5/s"})), MINUTE)).unwrap_err();
    assert!(error.to_string().starts_with("a fixed_window keeps its period"), "{error}");
}

#[test]
fn naming_one_client_never_reaches_a_class_of_them() {
    let (engine, _) = engine(
        "attributes: {tier: {from: user, table: {ann: paid}, default: free}, who: {from: [team, device]}}
limits: [{name: each, key: user, rate: 1/h}, {name: tiers, key: tier, rate: 1/h}, {name: whose, key: who, rate: 1/h}]",
    );
    let named = |request: Request<'_>| match engine.admin().keys_of(&request) {
        Ok(keys) => keys.iter().map(CounterKey::shown).collect::<Vec<_>>().join("; "),
        Err(error) => error.to_string(),
    };
    assert_eq!([named(user("ann")), named(user("bob"))], ["user=ann", "user=bob"]);
    assert_eq!(named(user("ann").only("tiers")), "tier=paid");
    assert_eq!(named(Request::new().with("tier", "free")), "tier=free");
    assert!(named(user("bob").only("tiers")).contains("tier=free, which others may share"));
    assert_eq!(named(Request::new().with("device", "d")), "device=d");
    assert_eq!(named(Request::new().with("who", "d")), "who=d; device=d");
}

#[test]
fn an_unban_ends_the_ban_and_gives_nothing_back() {
    let (engine, _) = engine(
        "limits: [{name: each, key: user, rate: 3/day, ban: {after: 2, within: 1h, for: 1h}}]",
    );
    let ann = key(&engine, user("ann"));
    assert_eq!(admitted(&engine, &user("ann")), 3);
    assert!(block_on(engine.admin().look_up(&ann)).unwrap().banned_for.is_some());
    block_on(engine.admin().unban(&ann)).unwrap();
    let standing = block_on(engine.admin().look_up(&ann)).unwrap();
    assert_eq!((standing.banned_for, standing.used), (None, 3));
}

#[test]
fn ten_thousand_bans_fit_and_those_that_end_make_room() {
    let (engine, clock) = engine("limits: [{name: each, key: user, rate: 3/day}]");
    let ban = |name: &str| {
        block_on(engine.admin().set_control(&key(&engine, user(name)), Effect::Ban, MINUTE))
    };
    for nth in 0..10_000 {
        ban(&nth.to_string()).unwrap();
    }
    assert!(ban("one more").unwrap_err().to_string().contains("10,000 controls"));
    assert_eq!(admitted(&engine, &user("9999")), 0);
    clock.advance(MINUTE);
    ban("one more").unwrap();
    assert_eq!((admitted(&engine, &user("9999")), engine.admin().controls().len()), (3, 1));
}

const EVERY_KIND: &str = "limits:
  - {name: bucket, key: a, rate: 5/h}
  - {name: calendar, key: b, rate: 5/month, timezone: Asia/Tokyo}
  - {name: log, key: c, rate: 5/h, algorithm: sliding_log}
  - {name: slices, key: d, rate: 5/h, algorithm: sliding_window}
  - {name: jail, key: e, rate: 1/min, ban: {after: 1, within: 1h, for: 2h}}
  - {name: permits, key: f, concurrency: 2, hold: 1day}
";

/// What each key has left, and how long until it is whole.
fn standings(engine: &Engine) -> Vec<String> {
    let one = |name| {
        format!(
            "{:?}",
            block_on(engine.admin().look_up(&key(engine, Request::new().with(name, "x")))).unwrap()
        )
    };
    ["a", "b", "c", "d", "e"].map(one).into()
}

/// An engine that has one key in each limit, and a ban.
fn used_engine() -> (Engine, ManualClock, Vec<u8>) {
    let (engine, clock) = engine(EVERY_KIND);
    let mut running = Vec::new();
    for _ in 0..2 {
        clock.advance(7 * MINUTE);
        let each = ["a", "b", "c", "d", "e", "e", "f"].map(|name| Request::new().with(name, "x"));
        running.extend(each.iter().map(|request| engine.check(request).unwrap()));
    }
    block_on(engine.admin().set_control(
        &key(&engine, Request::new().with("a", "secret-name")),
        Effect::Ban,
        60 * MINUTE,
    ))
    .unwrap();
    let mut saved = Vec::new();
    engine.save_state(&mut saved).unwrap();
    (engine, clock, saved)
}

fn restored(saved: &[u8], clock: &ManualClock, max_memory: usize) -> Engine {
    let builder = Engine::builder(EVERY_KIND.parse().unwrap()).clock(clock).max_memory(max_memory);
    builder.restore(SavedState::new(saved.to_vec()).unwrap()).build().unwrap()
}

#[test]
fn a_saved_state_goes_on_where_it_stopped_in_this_release_and_the_next() {
    let (engine, clock, saved) = used_engine();
    let format_1 = include_bytes!("format-1.state");
    let copies = [
        restored(&saved, &clock, 1 << 20),
        restored(&saved, &clock, 64 << 30),
        restored(format_1, &clock, 1 << 30),
    ];
    for copy in &copies {
        // The ids depend on the seed, which the stored file has one of its own of.
        let without_ids = |engine: &Engine| {
            let controls = engine.admin().controls().into_iter();
            controls.map(|one| (one.limit, one.key, one.effect, one.until)).collect::<Vec<_>>()
        };
        assert_eq!(without_ids(copy), without_ids(&engine));
        let permits = [(); 2].map(|()| copy.check(&Request::new().with("f", "x")).unwrap());
        assert!(permits.iter().all(|permit| permit.is_allowed()), "permits end with their process");
    }
    assert_eq!(copies[0].admin().controls(), engine.admin().controls());
    for _ in 0..30 {
        copies.iter().for_each(|copy| assert_eq!(standings(copy), standings(&engine)));
        clock.advance(5 * MINUTE);
    }
}

#[test]
fn a_hit_made_during_a_save_survives_a_clock_that_has_gone_back() {
    /// Time passes, and a request comes, once the save has begun.
    struct Busy<'a>(Vec<u8>, &'a Engine, &'a ManualClock);

    impl std::io::Write for Busy<'_> {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            if self.0.is_empty() {
                self.2.advance(MINUTE);
                assert!(self.1.check(&Request::new()).unwrap().is_allowed());
            }
            self.0.write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    let policy = "limits: [{name: l, rate: 3/h, algorithm: sliding_log}]";
    let (first, clock) = engine(policy);
    let (earlier, mut out) = (ManualClock::new(clock.now()), Busy(Vec::new(), &first, &clock));
    first.save_state(&mut out).unwrap();
    let mut saved = out.0;
    for remaining in [1, 0] {
        let next = Engine::builder(policy.parse().unwrap())
            .clock(&earlier)
            .restore(SavedState::new(saved).unwrap())
            .build()
            .unwrap();
        assert_eq!(next.check(&Request::new()).unwrap().remaining(), Some(remaining));
        saved = Vec::new();
        next.save_state(&mut saved).unwrap();
    }
}

#[test]
fn many_keys_come_back_and_any_damage_is_noticed() {
    let (engine, clock, small) = used_engine();
    for at in 0..small.len() {
        let mut changed = small.clone();
        changed[at] ^= 0x40;
        assert!(
            SavedState::new(changed).is_err() && SavedState::new(small[..at].to_vec()).is_err(),
            "{at}"
        );
    }
    let newer = [&small[..15], &[2], &small[16..]].concat();
    assert_eq!(SavedState::new(newer).unwrap_err(), StateError::Newer(2));

    let request = |nth: u64| Request::new().with("b", nth.to_string()).cost(1 + nth % 5);
    assert!((0..30_000).all(|nth| engine.check(&request(nth)).unwrap().is_allowed()));
    let mut saved = Vec::new();
    engine.save_state(&mut saved).unwrap();
    let copy = restored(&saved, &clock, 8 << 30);
    assert!(
        (0..30_000)
            .all(|nth| copy.check(&request(nth).cost(0)).unwrap().remaining() == Some(4 - nth % 5))
    );
}

#[test]
fn an_override_that_is_lowered_and_lifted_refills_nothing() {
    let (engine, clock) = engine("limits: [{name: l, key: user, rate: 600/min}]");
    let ann = Request::new().with("user", "ann");
    let admitted = || (0..700).filter(|_| engine.check(&ann).unwrap().is_allowed()).count();
    assert_eq!(admitted(), 600);
    let key = engine.admin().keys_of(&ann).unwrap().remove(0);
    let to = serde_json::Map::from_iter([("rate".to_owned(), "60/min".into())]);
    block_on(engine.admin().set_control(&key, Effect::Override { to }, Duration::from_secs(2)))
        .unwrap();

    // At the old rate, the 540 that the new bucket cannot hold take 54 seconds, and one more takes one at the new.
    assert_eq!(engine.check(&ann).unwrap().retry_after(), Some(Duration::from_secs(55)));
    clock.advance(Duration::from_secs(3));
    assert_eq!(admitted(), 30);
}

crate::stores::on_every_store!(
    an_override_that_is_lowered_and_lifted_refills_nothing,
    each_limit_counts_its_own_part,
    controls_hold_for_their_time_and_over_a_reload,
    naming_one_client_never_reaches_a_class_of_them,
    an_unban_ends_the_ban_and_gives_nothing_back,
    ten_thousand_bans_fit_and_those_that_end_make_room,
);
