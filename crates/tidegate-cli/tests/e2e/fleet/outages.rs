//! What keys have used survives each fault of Redis.

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use nix::sys::signal::Signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};
use tidegate_testkit::{Redis, Sentinels};

use super::{ask, fleet, relay::Relay};
use crate::support::{Server, eventually, status};

const POLICY: &str = "limits:
  - {name: quota, key: user, rate: 10k/month}
  - {name: login, key: account, rate: 2/10min, ban: {after: 2, within: 10m, for: 30m}}";

fn flags(url: &str) -> String {
    format!("--threads 1 --redis {url} --redis-timeout 500ms")
}

async fn spend(server: &Server, user: &str, cost: u64) -> (u16, Value) {
    server.check(json!({"attributes": {"user": user}, "cost": cost})).await
}

/// How much a node admits, ten at a time.
async fn drain(server: &Server, user: &str) -> u64 {
    let mut admitted = 0;
    while spend(server, user, 10).await.0 == 200 {
        admitted += 10;
    }
    admitted
}

/// Waits until a new node, which knows nothing but what Redis says, finds this much used.
async fn assert_stored(url: &str, expected: &[(&str, u64)]) {
    let reader = Server::serving(POLICY, &flags(url)).await;
    for (user, used) in expected {
        eventually(&format!("{user} to have used {used}"), async || {
            let (_, peeked) =
                reader.check(json!({"attributes": {"user": user}, "cost": 0, "peek": true})).await;
            println!("{peeked}");
            peeked["remaining"] == 10_000 - used
        })
        .await;
    }
}

async fn settled(server: &Server) {
    eventually("the debts to be paid", async || {
        let page = server.metrics().await;
        page.contains("tidegate_redis_up 1") && page.contains("tidegate_redis_unsettled_counters 0")
    })
    .await;
}

#[tokio::test]
async fn on_redis_frozen_no_quota_or_ban_is_given_away_and_all_is_charged() {
    let redis = Redis::start();
    let [one, other] = fleet(POLICY, &flags(&redis.url())).await;
    assert_eq!(spend(&one, "spent", 10_000).await.0, 200);
    assert_eq!(spend(&other, "spent", 1).await.0, 429);
    assert_eq!(spend(&one, "known", 100).await.0, 200);
    for _ in 0..6 {
        ask(&one, json!({"account": "guessed"})).await;
    }

    redis.freeze(true);
    assert_eq!(spend(&one, "known", 600).await.0, 200);
    let by_each = [drain(&one, "new").await, drain(&other, "new").await];
    assert_eq!(by_each, [250, 250]);
    let rationed =
        one.post("/v1/check", json!({"attributes": {"user": "new"}})).send().await.unwrap();
    assert_eq!(rationed.headers()["retry-after"], "5");
    // A refusal is cached for a second in any case.
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!([drain(&one, "spent").await, drain(&other, "spent").await], [0, 0]);
    assert_eq!(ask(&one, json!({"account": "guessed"})).await.0, 429);

    redis.freeze(false);
    settled(&one).await;
    settled(&other).await;
    assert_stored(&redis.url(), &[("spent", 10_000), ("known", 700), ("new", 500)]).await;
}

#[tokio::test]
async fn on_redis_down_a_node_that_restarts_keeps_its_debts_its_bans_and_the_fleets_size() {
    for signal in [SIGTERM, SIGKILL] {
        let redis = Redis::start();
        let [one, _other] = fleet(POLICY, &flags(&redis.url())).await;
        assert_eq!(spend(&one, "spent", 10_000).await.0, 200);
        assert_eq!(
            one.admin("ban", json!({"attributes": {"user": "banned"}, "for": "1h"})).await.0,
            200
        );
        redis.freeze(true);
        assert_eq!(drain(&one, "new").await, 250);
        // A crash may lose the last second.
        tokio::time::sleep(Duration::from_secs(2)).await;

        let one = one.restart(signal, &format!("serve policy.yaml {}", flags(&redis.url()))).await;
        for (user, admitted) in [("spent", 0), ("banned", 0), ("new", 0), ("newer", 250)] {
            assert_eq!(drain(&one, user).await, admitted, "{user} after {signal}");
        }
        redis.freeze(false);
        settled(&one).await;
        assert_stored(&redis.url(), &[("new", 250), ("newer", 250)]).await;
    }
}

#[tokio::test]
async fn on_redis_restarted_empty_usage_is_put_back_and_a_reset_holds() {
    let mut redis = Redis::start();
    let [one, other] = fleet(POLICY, &flags(&redis.url())).await;
    for (server, user, cost) in
        [(&one, "ann", 4_000), (&other, "ann", 30), (&other, "reset", 10_000)]
    {
        assert_eq!(spend(server, user, cost).await.0, 200);
    }
    for _ in 0..6 {
        ask(&one, json!({"account": "guessed"})).await;
    }
    assert_eq!(one.admin("reset", json!({"attributes": {"user": "reset"}})).await.0, 200);

    redis.kill();
    assert_eq!(spend(&one, "ann", 7).await.0, 200);
    redis.restart();
    settled(&one).await;
    settled(&other).await;
    assert_stored(&redis.url(), &[("ann", 4_037), ("reset", 0)]).await;
    let reader = Server::serving(POLICY, &flags(&redis.url())).await;
    let (_, banned) = ask(&reader, json!({"account": "guessed"})).await;
    assert!(banned["retry_after_ms"].as_u64().unwrap() > 1_500_000, "{banned}");
}

#[tokio::test]
async fn on_redis_an_evicted_counter_is_put_back_before_it_admits_anything() {
    let redis = Redis::start();
    let [one, other] = fleet(POLICY, &flags(&redis.url())).await;
    for _ in 0..9 {
        assert_eq!(
            [spend(&one, "ann", 1_000).await.0, spend(&one, "bob", 1_000).await.0],
            [200, 200]
        );
    }
    for key in redis.run::<Vec<String>>("KEYS *:*:*:*") {
        redis.run::<()>(&format!("DEL {key}"));
    }
    assert_eq!(spend(&one, "ann", 2_000).await.0, 429);
    // This node never knew the key, and the one that did hears that it has come again.
    assert_eq!(spend(&other, "bob", 5).await.0, 200);
    assert_stored(&redis.url(), &[("ann", 9_000), ("bob", 9_005)]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_sentinel_what_the_replica_missed_is_put_back() {
    let mut sentinels = Sentinels::start();
    let [server] = fleet(POLICY, &flags(&sentinels.url())).await;
    assert_eq!(spend(&server, "ann", 100).await.0, 200);
    tidegate_testkit::wait_until("the replica", || {
        !sentinels.replica.run::<Vec<String>>("KEYS *:*:*:*").is_empty()
    });
    sentinels.replica.freeze(true);
    sentinels.primary.run::<u64>("CLIENT KILL TYPE replica");
    assert_eq!(spend(&server, "ann", 5_000).await.0, 200);
    sentinels.primary.kill();
    sentinels.replica.freeze(false);
    sentinels.wait_for_failover();
    assert_stored(&sentinels.url(), &[("ann", 5_100)]).await;
}

#[tokio::test]
async fn on_redis_a_late_answer_leaves_no_permit_taken_and_nothing_charged_twice() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, |_| None).await;
    let policy = format!("{POLICY}\n  - {{name: running, key: user, concurrency: 1}}");
    let [server] = fleet(&policy, &flags(&relay.url)).await;
    relay.delay_once.store(900, SeqCst);
    let (code, decision) = spend(&server, "ann", 3).await;
    assert_eq!(code, 200);
    assert_eq!(status(server.post("/v1/finish", json!({"ticket": decision["ticket"]}))).await, 200);

    let direct = Server::serving(&policy, &flags(&redis.url())).await;
    let peek = json!({"attributes": {"user": "ann"}, "peek": true});
    eventually("the permit", async || direct.check(&peek).await.0 == 200).await;
    settled(&server).await;
    assert_stored(&redis.url(), &[("ann", 3)]).await;
}

#[tokio::test]
async fn on_redis_that_is_slow_no_caller_waits_much_past_the_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let redis = Redis::start();
    let relay = Relay::start(redis.port, |_| None).await;
    let [server] =
        fleet(POLICY, &format!("--threads 1 --redis {} --redis-timeout {TIMEOUT:?}", relay.url))
            .await;
    // Each answer comes within the timeout, and most callers first wait for another's.
    relay.delay.store(1_800, SeqCst);
    let wait = async |nth: u64| {
        tokio::time::sleep(Duration::from_millis(50 * nth)).await;
        let sent = Instant::now();
        assert_eq!(spend(&server, "ann", 1).await.0, 200);
        sent.elapsed()
    };
    let longest = join_all((0..20).map(wait)).await.into_iter().max().unwrap();
    assert!(longest < TIMEOUT * 3 / 2, "{longest:?}");
    relay.delay.store(0, SeqCst);
    settled(&server).await;
    assert_stored(&redis.url(), &[("ann", 20)]).await;
}

#[tokio::test]
async fn on_redis_nodes_with_different_rates_admit_no_more_than_the_more_generous() {
    let redis = Redis::start();
    let start = async |count: u64| {
        let policy = format!("limits: [{{name: l, key: user, rate: {count}/day, burst: {count}}}]");
        Server::serving(&policy, &format!("{} --redis {}", super::PATIENT, redis.url())).await
    };
    let (generous, strict) = (start(600).await, start(60).await);
    let mut admitted = 0;
    for _ in 0..5 {
        admitted += drain(&generous, "ann").await + drain(&strict, "ann").await;
        // Each node remembers a refusal for a second.
        tokio::time::sleep(Duration::from_millis(1_000)).await;
    }
    assert_eq!(admitted, 600);
}
