//! What decisions cost Redis, and what they leave there.

use std::time::Duration;

use tidegate::{Algorithm, Engine, Pending, Request};
use tidegate_testkit::{Cluster, Flavour, Redis, wait_until};

use crate::{admitted, clock, node, settings, user};

#[test]
fn on_redis_a_lone_decision_is_one_call_and_waiting_ones_share_calls() {
    let redis = Redis::start();
    let engine = node(
        "limits: [{name: a, key: user, rate: 9/h}, {name: b, rate: 500/day}]",
        &redis.url(),
        &clock(),
    );
    let before = redis.script_calls();
    assert_eq!((admitted(&engine, &user("ann"), 1), redis.script_calls() - before), (1, 1));

    redis.freeze(true);
    let requests: Vec<_> =
        (0..640).map(|nth| Request::new().with("user", nth.to_string())).collect();
    let pending = engine.submit_each(requests.iter().zip(std::iter::repeat(false))).unwrap();
    redis.freeze(false);
    let allowed: Vec<_> = pending.into_iter().map(|pending| pending.wait().is_allowed()).collect();
    assert_eq!(allowed, (0..640).map(|nth| nth < 499).collect::<Vec<_>>());
    assert!(redis.script_calls() - before <= 1 + 2 + 10);
}

#[test]
fn on_redis_a_flood_on_an_exhausted_counter_costs_a_call_a_second() {
    for algorithm in Algorithm::ALL {
        let (redis, clock) = (Redis::start(), clock());
        let policy = format!(
            "limits: [{{name: a, key: user, rate: 9/h}}, {{name: b, rate: 1/h, algorithm: {algorithm}}}]"
        );
        let engine = node(&policy, &redis.url(), &clock);
        assert_eq!(admitted(&engine, &user("first"), 1), 1);
        let before = redis.script_calls();
        for nth in 0..1_000 {
            clock.advance(Duration::from_millis(10));
            assert_eq!(engine.check(&user(&nth.to_string())).unwrap().limit(), Some("b"));
        }
        assert_eq!(redis.script_calls() - before, 11, "{algorithm}");

        engine.delete_redis_keys().unwrap();
        clock.advance(Duration::from_secs(1));
        assert_eq!(admitted(&engine, &user("first"), 1), 1, "what is remembered lasts a second");
    }
}

#[test]
fn on_redis_what_is_remembered_refuses_nothing_that_fits() {
    for algorithm in Algorithm::ALL {
        let (redis, clock) = (Redis::start(), clock());
        let policy = format!("limits: [{{name: l, rate: 7/300ms, algorithm: {algorithm}}}]");
        let (shared, alone) = (
            node(&policy, &redis.url(), &clock),
            Engine::builder(policy.parse().unwrap()).clock(&clock).build().unwrap(),
        );
        for nth in 0..600 {
            clock.advance(Duration::from_millis(nth % 13));
            let request = Request::new().cost(nth / 5 % 4);
            let [shared, alone] = [&shared, &alone].map(|engine| engine.check(&request).unwrap());
            assert_eq!(
                (shared.status(), shared.remaining()),
                (alone.status(), alone.remaining()),
                "{algorithm} at {nth}"
            );
            // A log's sketch may overstate the wait for a smaller cost than it was made for.
            let (wait, least) = (shared.retry_after(), alone.retry_after());
            assert!(
                wait == least || wait > least && algorithm == Algorithm::SlidingLog,
                "{algorithm} at {nth}"
            );
        }
    }
}

#[test]
fn on_redis_every_key_outlasts_its_meaning_and_shows_no_secret() {
    let redis = Redis::start();
    for algorithm in Algorithm::ALL {
        let policy =
            format!("limits: [{{name: l, key: user, rate: 2/year, algorithm: {algorithm}}}]");
        let engine = Engine::builder(policy.parse().unwrap())
            .redis(settings(&redis.url()).prefix(algorithm.name()))
            .build()
            .unwrap();
        let decision = engine.check(&user("k-hidden")).unwrap();
        wait_until("the news", || redis.run(&format!("EXISTS {algorithm}:{{nbd}}:news")));
        let keys: Vec<String> = redis.run(&format!("KEYS {algorithm}:*"));
        let lives = keys.iter().map(|key| {
            let is_fleets = [":nodes", ":secret", ":news"].iter().any(|name| key.ends_with(name));
            (is_fleets, redis.run::<u64>(&format!("PTTL {key}")))
        });
        let (_, life) = lives.collect::<Vec<_>>().into_iter().min().unwrap();
        let meaning = decision
            .verdict()
            .unwrap()
            .reset_after()
            .saturating_sub(decision.time().elapsed().unwrap_or_default());
        assert!(keys.len() == 4 && !keys.concat().contains("hidden"), "{keys:?}");
        assert!(
            (meaning..meaning + Duration::from_secs(40 * 86_400))
                .contains(&Duration::from_millis(life)),
            "{algorithm}"
        );
    }
}

#[test]
fn on_redis_a_key_that_cannot_be_read_fails_only_its_own_decision() {
    for algorithm in Algorithm::ALL {
        let redis = Redis::start();
        let policy = format!(
            "limits: [{{name: l, key: user, rate: 900/s, algorithm: {algorithm}, on_store_error: deny}}]"
        );
        let engine = node(&policy, &redis.url(), &clock());
        assert_eq!(admitted(&engine, &user("ann"), 1), 1);
        let key = redis.run::<Vec<String>>("KEYS *:*:*:*").remove(0);
        redis.run::<()>(&format!("SET {key} \u{2}from-a-later-version"));

        let statuses = engine
            .submit_each([user("bo"), user("ann"), user("cy")].iter().zip(std::iter::repeat(false)))
            .unwrap()
            .into_iter()
            .map(|one| one.wait().status());
        assert_eq!(statuses.collect::<Vec<_>>(), [200, 503, 200], "{algorithm}");
        assert_eq!(redis.run::<String>(&format!("GET {key}")), "\u{2}from-a-later-version");
        assert_eq!(engine.store_error(), None);
    }
}

#[test]
fn on_redis_a_backlog_of_our_own_is_no_outage() {
    let redis = Redis::start();
    let settings = settings(&redis.url()).timeout(Duration::from_millis(400));
    let engine = Engine::builder(
        "limits: [{name: l, rate: 50000/year, algorithm: sliding_log}]".parse().unwrap(),
    )
    .redis(settings)
    .build()
    .unwrap();
    let decisions = engine
        .submit_each(vec![Request::new(); 60_000].iter().zip(std::iter::repeat(false)))
        .unwrap()
        .into_iter()
        .map(Pending::wait);
    assert_eq!(
        decisions
            .inspect(|decision| assert!(!decision.store_failed()))
            .filter(|decision| decision.is_allowed())
            .count(),
        50_000
    );
}

#[test]
fn on_redis_8_cluster_a_dropped_decision_is_still_all_or_nothing() {
    let cluster = Cluster::start(Flavour::Redis8);
    let engine = node(
        "limits: [{name: user, key: user, rate: 100/h}, {name: total, rate: 10/h}]",
        &cluster.url(),
        &clock(),
    );
    cluster.nodes.iter().for_each(|node| node.freeze(true));
    drop(engine.submit_each(vec![user("ann"); 50].iter().zip(std::iter::repeat(false))).unwrap());
    cluster.nodes.iter().for_each(|node| node.freeze(false));

    let observer = Engine::builder(
        "limits: [{name: user, key: user, rate: 100/h}, {name: total, rate: 10/h}]"
            .parse()
            .unwrap(),
    );
    let observer =
        observer.redis(settings(&cluster.url()).always_ask()).clock(&clock()).build().unwrap();
    wait_until("the refunds", || {
        observer
            .check(&user("ann").cost(0))
            .unwrap()
            .limits()
            .map(|(_, one)| one.remaining())
            .eq([90, 0])
    });
}

#[test]
fn on_redis_an_unreadable_key_leaves_the_requests_other_limits_in_force() {
    let redis = Redis::start();
    let own = "{name: user, key: user, rate: 9/h, on_store_error: allow}";
    assert_eq!(
        admitted(&node(&format!("limits: [{own}]"), &redis.url(), &clock()), &user("ann"), 1),
        1
    );
    redis.run::<()>(&format!("SET {} unknown", redis.run::<Vec<String>>("KEYS *:*:*:*")[0]));
    let policy = format!("limits: [{own}, {{name: total, rate: 3/h, on_store_error: allow}}]");
    assert_eq!(admitted(&node(&policy, &redis.url(), &clock()), &user("ann"), 8), 3);
}
