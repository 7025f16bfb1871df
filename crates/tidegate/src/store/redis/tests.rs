//! Holds the Lua equal to the core, and pins what is stored.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use proptest::{
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};
use smallvec::smallvec;
use tidegate_core::{
    Adjustment, Algorithm, MAX_COUNT, MAX_PERIOD, Micros, Outcome, Quota, Rule, SECOND,
};
use tidegate_testkit::{Flavour, Redis};

use super::*;
use crate::{
    Engine, ManualClock, Request, TimeZone,
    key::digest,
    simulation::counters::Counters,
    store::fleet::{Action, Counter, CounterId, Loss, Operation, Tag},
};

/// 2027-01-01T00:00:00Z
const START: Micros = 1_798_761_600 * SECOND;

fn at(time: Micros) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(time)
}

fn settings(redis: &Redis) -> RedisSettings {
    redis.url().parse::<RedisSettings>().unwrap().timeout(Duration::from_secs(30))
}

fn counts() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![4 => 1..20u64, 2 => 1..10_000_000u64, 1 => MAX_COUNT - 9..=MAX_COUNT]
}

/// Two rules that a key can move between.
fn rules() -> impl Strategy<Value = (Micros, [Arc<Rule>; 2])> {
    let periods = prop_oneof![1_000..1_100u64, Just(SECOND), 1_000..=MAX_PERIOD].boxed();
    let numbers = (
        counts(),
        counts(),
        prop::option::of(counts()),
        periods.clone(),
        prop_oneof![1..12u64, Just(1_000)],
    );
    let calendar = prop::option::of(prop::sample::select(&["day", "week", "month", "year"][..]));
    (prop::sample::select(&Algorithm::ALL[..]), periods, calendar, [numbers.clone(), numbers])
        .prop_map(|(algorithm, period, calendar, numbers)| {
            let is_short = algorithm == Algorithm::SlidingLog && calendar.is_some();
            let calendar = calendar.filter(|_| algorithm == Algorithm::FixedWindow);
            let quotas = numbers.map(|(count, burst, queue, own_period, slices)| {
                let period =
                    if algorithm.is_bucket() && burst % 2 == 0 { own_period } else { period };
                if is_short {
                    return Quota::permits(count, period);
                }
                let per = calendar.map_or(format!("{period}us"), str::to_owned);
                let mut quota = Quota::new(format!("{count}/{per}").parse().unwrap());
                quota.algorithm = Some(algorithm);
                quota.burst = Some(burst).filter(|_| algorithm == Algorithm::TokenBucket);
                quota.queue = queue.filter(|_| algorithm.is_bucket());
                quota.slices = Some(slices).filter(|_| algorithm == Algorithm::SlidingWindow);
                quota.timezone = calendar.map(|_| TimeZone::get("America/Havana").unwrap());
                quota
            });
            (quotas[0].rate.period(), quotas.map(|quota| Arc::new(quota.rule().unwrap())))
        })
}

fn figures(outcome: Outcome) -> impl PartialEq + std::fmt::Debug {
    (
        outcome.retry(),
        outcome.remaining(),
        outcome.delay(),
        outcome.more_after(),
        outcome.reset_after(),
    )
}

fn assert_lua_equals_the_core(flavour: Flavour, cases: u32) {
    let redis = Redis::start_with(flavour, "");
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(flavour as u64),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Default::default()
    };
    // Gaps and costs are in thousandths of the period and the capacity.
    let gap = prop_oneof![6 => 0..120u64, 1 => 0..2_500u64];
    let cost = prop_oneof![3 => Just(0), 4 => 0..250u64, 1 => 0..1_300u64];
    let calls =
        prop::collection::vec((gap, prop::collection::vec((0..16u8, cost, 0..3u64), 1..4)), 1..30);

    let result = TestRunner::new(config).run(&(rules(), calls), |((period, rules), calls)| {
        redis.run::<()>("FLUSHALL");
        let clock = ManualClock::new(at(START));
        let store = RedisStore::start(settings(&redis), (&clock).into()).unwrap();
        let (mut model, mut in_force, mut charges) = (Counters::default(), 0, Vec::new());
        for (gap, steps) in calls {
            clock.advance(Duration::from_micros(period * gap / 1_000 + gap % 2));
            let now = store.context.clock.now();
            let (mut expected, mut sent) = (Vec::new(), Vec::new());
            for (choice, cost, jitter) in steps {
                in_force ^= usize::from(choice == 0);
                let rule = &rules[in_force];
                let mut amount = rule.capacity() * cost / 1_000 + jitter;
                let keep = if choice == 6 { rule.capacity() / 3 } else { 0 };
                let id = CounterId::new(digest(b"limit"), digest(b"key"), 0, 1);
                let counter = Counter { id, rule: rule.clone(), is_long: false };
                let operation = if choice == 5 {
                    let ceiling = if jitter == 0 { MAX_COUNT } else { rule.capacity() * jitter };
                    Operation::adjusting(counter, Adjustment::Force { amount, ceiling })
                } else if (1..4).contains(&choice) && !charges.is_empty() {
                    let (charged, receipt, turn) = charges.remove(cost as usize % charges.len());
                    amount = charged - charged * jitter / 3;
                    let withdrawal = Adjustment::Withdraw { amount, receipt, turn };
                    let refund = if choice == 3 {
                        withdrawal
                    } else {
                        Adjustment::Refund { amount, receipt }
                    };
                    Operation::adjusting(counter, refund)
                } else {
                    let receipt = rule.window_end(now).unwrap_or(now - jitter * (period / 4));
                    let action = match choice {
                        4 => Action::Ask,
                        7 => Action::Peek,
                        8 if jitter == 0 => Action::Clear,
                        9 if amount < MAX_COUNT / 64 => Action::Restore(Loss {
                            known_at: now - jitter * (period / 4),
                            known_on: ServerId(amount % 2),
                            survived: jitter,
                            receipt,
                        }),
                        10 => Action::Debt { stamp: receipt },
                        _ => Action::Charge,
                    };
                    let amount = if matches!(action, Action::Clear) { 0 } else { amount };
                    let keep = if choice == 10 { MAX_COUNT } else { keep };
                    Operation { counter, amount, keep, action }
                };
                let reading =
                    model.decide(&smallvec![operation.clone()], now, ServerId::default()).remove(0);
                let outcome = reading.outcome(&operation);
                if outcome.fits() && operation.action.is_charge() && amount > 0 {
                    let turn = (now + outcome.delay()).min(tidegate_core::MAX_TIME);
                    charges.push((amount, outcome.receipt(now), turn));
                }
                expected.push((figures(outcome), reading.was_absent));
                sent.push(store.decide(smallvec![operation], None));
            }
            for (answer, expected) in pollster::block_on(join_all(sent)).into_iter().zip(expected) {
                let (operations, readings) = answer.ok().unwrap();
                let outcome = figures(readings[0].outcome(&operations[0]));
                prop_assert_eq!((outcome, readings[0].was_absent), expected, "{:?}", operations);
            }
        }
        store.leave(Box::pin(async {}));
        Ok(())
    });
    result.unwrap();
}

#[test]
fn lua_equals_the_core_on_redis_7() {
    assert_lua_equals_the_core(Flavour::Redis7, 500);
}

#[test]
fn lua_equals_the_core_on_redis_8() {
    assert_lua_equals_the_core(Flavour::Redis8, 150);
}

#[test]
fn lua_equals_the_core_on_valkey() {
    assert_lua_equals_the_core(Flavour::Valkey, 150);
}

#[test]
fn on_redis_the_tags_have_the_slots_we_think() {
    let redis = Redis::start_with(
        Flavour::Redis7,
        &format!("cluster-enabled yes\ncluster-port {}", tidegate_testkit::free_port()),
    );
    for tag in Tag::all() {
        let mut key = String::new();
        tag.write_prefix("p", &mut key);
        assert_eq!(redis.run::<u16>(&format!("CLUSTER KEYSLOT {key}")), tag.slot());
    }
}

const PINNED_POLICY: &str = "
attributes: {who: {from: [user, ip]}}
limits:
  - {name: bucket, key: who, rate: 3/min, burst: 5}
  - {name: fixed, key: [user, path], rate: 5/month}
  - {name: sliding, rate: 5/min, algorithm: sliding_window}
  - {name: log, key: ip, rate: 5/min, algorithm: sliding_log}";

/// Format 1. If this fails, a fleet that upgrades would lose its counters.
#[test]
fn on_redis_the_keys_and_values_are_those_of_format_1() {
    let (redis, clock) = (Redis::start(), ManualClock::new(at(START)));
    let engine = Engine::builder(PINNED_POLICY.parse().unwrap())
        .redis(settings(&redis))
        .clock(&clock)
        .build()
        .unwrap();
    for request in [[("user", "ann"), ("path", "/a")], [("ip", "2001:db8::1"), ("path", "/a")]] {
        assert!(engine.check(&Request::from_iter(request)).unwrap().is_allowed());
        clock.advance(Duration::from_secs(7));
    }
    let mut stored: Vec<String> = redis.run("KEYS *:*:*:*");
    stored.sort();
    for line in &mut stored {
        let value: Vec<u8> = redis
            .try_run(&format!("GET {line}"))
            .unwrap_or_else(|_| redis.run(&format!("LINDEX {line} 0")));
        line.extend(
            [" ".to_owned()].into_iter().chain(value.iter().map(|byte| format!("{byte:02x}"))),
        );
    }
    assert_eq!(stored.join("\n") + "\n", include_str!("format-1.txt"));
}
