//! Redis as managed services offer it.

use futures_util::future::join_all;
use serde_json::json;
use tidegate_testkit::{Cluster, Flavour, Redis};

use super::{PATIENT, ask, fleet, relay::Relay};
use crate::support::{Server, eventually, status};

/// Each says 200 only if Redis decided.
const NEEDS_REDIS: &str = "limits:
  - {name: user, key: user, rate: 5/day, on_store_error: deny}
  - {name: total, rate: 1000/day, on_store_error: deny}";

/// The keys of a command that runs a script.
fn keys(words: &[Vec<u8>]) -> Option<&[Vec<u8>]> {
    let count: usize = String::from_utf8_lossy(words.get(2)?).parse().ok()?;
    words[0].starts_with(b"EVAL").then(|| &words[3..3 + count])
}

/// Requests, a ticket and an operator's ban, on two nodes.
async fn assert_works(url: &str) {
    let [one, other]: [Server; 2] = fleet(NEEDS_REDIS, &format!("{PATIENT} --redis {url}")).await;
    let (_, decision) = one.check(json!({"attributes": {"user": "ann"}, "settle": true})).await;
    assert_eq!(
        status(other.post("/v1/finish", json!({"ticket": decision["ticket"], "cost": 5}))).await,
        200
    );
    assert_eq!(ask(&other, json!({"user": "ann"})).await.0, 429);
    assert_eq!(one.admin("ban", json!({"attributes": {"user": "bob"}, "for": "1h"})).await.0, 200);

    let answers =
        join_all((0..600).map(|nth| ask([&one, &other][nth % 2], json!({"user": nth / 6})))).await;
    let count = |wanted| answers.iter().filter(|(status, _)| *status == wanted).count();
    assert_eq!([count(200), count(429)], [500, 100]);
}

#[tokio::test]
async fn on_redis_sharded_behind_one_address() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, |words| {
        let tag = |key: &Vec<u8>| {
            String::from_utf8_lossy(key).split(['{', '}']).nth(1).map(str::to_owned)
        };
        let keys = keys(words)?;
        keys.iter()
            .any(|key| tag(key) != tag(&keys[0]))
            .then_some("CROSSSLOT Keys in request do not hash to the same slot")
    });
    assert_works(&relay.await.url).await;
}

#[tokio::test]
async fn on_redis_that_refuses_scripts_with_no_keys() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, |words| {
        keys(words)?.is_empty().then_some("ERR a script needs a key")
    });
    assert_works(&relay.await.url).await;
}

#[tokio::test]
async fn on_redis_that_refuses_to_tell_the_time_or_its_run() {
    let redis = Redis::start_with(Flavour::Redis7, "user default on nopass ~* +@all -time -info");
    assert_works(&redis.url()).await;
}

#[tokio::test]
async fn on_redis_cluster_that_is_down_the_node_says_so_with_no_traffic() {
    let cluster = Cluster::start_with(Flavour::Redis7, ["cluster-require-full-coverage yes"; 3]);
    let mut server =
        Server::serving(NEEDS_REDIS, &format!("{PATIENT} --redis {}", cluster.url())).await;
    cluster.nodes.iter().for_each(|node| node.run::<()>("CLUSTER DELSLOTS 0"));
    server.logs("on_store_error is in force").await;
    // It tries again five times a second, and must not take any of those tries for a recovery.
    let errors = async || {
        let page = server.metrics().await;
        assert!(page.contains("tidegate_redis_up 0"), "{page}");
        let line = page.lines().find_map(|line| line.strip_prefix("tidegate_redis_errors_total "));
        line.unwrap().parse::<f64>().unwrap()
    };
    let before = errors().await;
    eventually("five more tries", async || errors().await >= before + 5.0).await;
}
