//! Leases, per-node shares, shards, and what happens without Redis.

use std::time::Duration;

use tidegate::Request;
use tidegate_testkit::{Cluster, Flavour, Redis, wait_until};

use crate::{admitted, clock, fleet, node, user};

const LEASED: [&str; 2] = [
    "limits: [{name: l, rate: 100000/year, sync: lease}]",
    "limits: [{name: l, rate: 1/h, burst: 100000, sync: lease}]",
];

#[test]
fn on_redis_leases_admit_exactly_what_was_charged_in_few_calls() {
    for policy in LEASED {
        let redis = Redis::start();
        let nodes: [_; 3] = fleet(policy, &redis.url(), &clock());
        let total: usize =
            (0..120_000).map(|nth| admitted(&nodes[nth % 3], &Request::new(), 1)).sum();
        assert_eq!(total, 100_000);
        assert!(redis.script_calls() < 200, "{} calls", redis.script_calls());
    }
}

#[test]
fn on_redis_an_unspent_lease_goes_back_when_it_lapses_or_its_node_stops() {
    for policy in LEASED {
        let (redis, clock) = (Redis::start(), clock());
        let [idle, stopping, watching] = fleet(policy, &redis.url(), &clock);
        let remaining = || watching.check(&Request::new().cost(0)).unwrap().remaining().unwrap();
        assert_eq!(
            admitted(&idle, &Request::new(), 600) + admitted(&stopping, &Request::new(), 600),
            1_200
        );
        drop(stopping);
        assert!(
            node(policy, &redis.url(), &clock).check(&Request::new().cost(0)).unwrap().remaining()
                < Some(98_700)
        );
        clock.advance(Duration::from_secs(1));
        wait_until("the lease to go back", || {
            clock.advance(Duration::from_secs(1));
            remaining() == 98_800
        });
    }
}

#[test]
fn on_redis_a_saturated_leased_bucket_keeps_its_rate_in_few_calls() {
    let (redis, clock) = (Redis::start(), clock());
    let nodes: [_; 3] =
        fleet("limits: [{name: l, rate: 2000/s, sync: lease}]", &redis.url(), &clock);
    let send = |nth: usize| {
        clock.advance(Duration::from_micros(20));
        admitted(&nodes[nth % 3], &Request::new(), 1)
    };
    let total: usize = (0..150_000).map(send).sum();
    assert!((7_600..=8_000).contains(&total), "{total}");
    assert!(redis.script_calls() < 1_500, "{} calls", redis.script_calls());
}

#[test]
fn on_redis_a_refusal_elsewhere_spends_no_lease_and_no_local_share() {
    let redis = Redis::start();
    let policy = "limits:
      - {name: leased, rate: 100/day, sync: lease}
      - {name: local, rate: 100/day, sync: local}
      - {name: user, key: user, rate: 10/day}";
    let engine = node(policy, &redis.url(), &clock());
    assert_eq!(admitted(&engine, &user("ann"), 200), 10);
    assert_eq!(admitted(&engine, &Request::new(), 200), 90);
    assert_eq!(admitted(&engine, &user("bo"), 5), 0);
    engine.reload("limits: [{name: user, key: user, rate: 10/day}]".parse().unwrap()).unwrap();
    assert_eq!(admitted(&engine, &user("bo"), 20), 10);
}

#[test]
fn on_redis_local_shares_follow_the_count_of_nodes() {
    let redis = Redis::start();
    let [first, second, third] = fleet(
        "limits: [{name: l, key: user, rate: 100/h, sync: local, headroom: 20%}]",
        &redis.url(),
        &clock(),
    );
    let before = redis.script_calls();
    assert_eq!([&first, &second, &third].map(|node| admitted(node, &user("ann"), 100)), [40; 3]);
    assert_eq!(redis.script_calls(), before);

    drop(third);
    wait_until("the third to be missed", || first.nodes() == Some(2));
    assert_eq!([admitted(&first, &user("ann"), 100), admitted(&first, &user("bo"), 100)], [0, 60]);
}

#[test]
fn on_redis_8_cluster_shards_spread_a_counter_and_sum_to_its_limit() {
    let cluster = Cluster::start(Flavour::Redis8);
    for algorithm in ["token_bucket", "fixed_window", "sliding_log", "sliding_window"] {
        let policy = format!(
            "limits: [{{name: l, rate: 101/h, algorithm: {algorithm}, shards: 8}}, {{name: u, key: user, rate: 999/h}}]"
        );
        let nodes = [(); 2].map(|()| node(&policy, &cluster.url(), &clock()));
        nodes[0].delete_redis_keys().unwrap();
        assert_eq!(
            nodes[0].check(&Request::new().cost(0)).unwrap().verdict().unwrap().capacity(),
            101
        );
        assert_eq!(
            [admitted(&nodes[0], &user("ann"), 95), admitted(&nodes[1], &user("ann"), 6)],
            [95, 6],
            "{algorithm}"
        );
        let refused = nodes[0].check(&user("ann")).unwrap();
        assert_eq!(
            refused.limits().map(|(_, one)| one.remaining()).collect::<Vec<_>>(),
            [0, 999 - 101]
        );
        assert!(cluster.nodes.iter().all(|node| node.run::<u64>("DBSIZE") >= 2));
    }
}

#[test]
fn on_redis_outages_each_limit_does_as_it_says_and_flapping_refills_nothing() {
    let mut redis = Redis::start();
    let policy = "limits:
      - {name: local, match: {user: local}, rate: 10/min}
      - {name: least, match: {user: least}, rate: 1/min}
      - {name: allow, match: {user: allow}, rate: 10/min, on_store_error: allow}
      - {name: deny, match: {user: deny}, rate: 10/min, on_store_error: deny}
      - {name: trial, rate: 10/h, on_store_error: deny, shadow: true}";
    let [engine, _other] = fleet(policy, &redis.url(), &clock());
    for own_share in [[5, 1], [0, 0]] {
        redis.kill();
        let counts =
            ["local", "least", "allow", "deny"].map(|name| admitted(&engine, &user(name), 20));
        assert_eq!(counts, [own_share[0], own_share[1], 20, 0]);
        let denied = engine.check(&user("deny")).unwrap();
        assert_eq!(
            (denied.status(), denied.limit(), denied.store_failed()),
            (503, Some("deny"), true)
        );

        redis.restart();
        wait_until("Redis to be back", || engine.store_error().is_none());
        assert_eq!((admitted(&engine, &user("deny"), 1), engine.nodes()), (1, Some(2)));
    }
}

#[test]
fn on_redis_a_lease_from_before_a_raise_refills_nothing_and_blocks_nothing() {
    let (redis, clock) = (Redis::start(), clock());
    let policy = |rate| format!("limits: [{{name: l, rate: {rate}/h, sync: lease}}]");
    let engine = node(&policy(100), &redis.url(), &clock);
    assert_eq!(admitted(&engine, &Request::new(), 10), 10);
    engine.reload(policy(10_000).parse().unwrap()).unwrap();
    assert_eq!(admitted(&engine, &Request::new().cost(9_000), 1), 1);
    assert_eq!(admitted(&engine, &Request::new(), 270), 270);
    assert_eq!(
        admitted(&engine, &Request::new().cost(700), 1),
        1,
        "part of it is in our own lease"
    );
    clock.advance(Duration::from_secs(2));
    assert_eq!(admitted(&engine, &Request::new().cost(100), 2), 0);
}

#[test]
fn on_redis_a_flood_that_another_limit_refuses_does_not_defeat_a_lease() {
    let redis = Redis::start();
    let policy = "limits: [{name: user, key: user, rate: 1/h}, {name: total, rate: 100000/day, sync: lease}]";
    let engine = node(policy, &redis.url(), &clock());
    let total: usize = (0..5_000)
        .map(|_| admitted(&engine, &user("flood"), 3) + admitted(&engine, &Request::new(), 1))
        .sum();
    assert!(
        total == 5_001 && redis.script_calls() < 50,
        "{total} in {} calls",
        redis.script_calls()
    );
}
