//! What a call means, in memory and on Redis.

use std::time::{Duration, Instant};

use envoy_types::pb::{
    envoy::{
        extensions::common::ratelimit::v3::{
            RateLimitDescriptor, rate_limit_descriptor::RateLimitOverride,
        },
        service::ratelimit::v3::{RateLimitRequest, rate_limit_response::rate_limit::Unit},
        r#type::v3::RateLimitUnit,
    },
    google::protobuf::UInt64Value,
};
use tidegate_testkit::{Cluster, Flavour, Redis};

use super::{Envoy, descriptor, request};
use crate::support::{Server, eventually};

const POLICY: &str = r#"
deny: {user: mallory}
allow: {user: monitor}
limits:
  - {name: per-user, key: user, rate: 3/h}
  - {name: per-team, key: team, rate: 10/5h, fallback: {status: 429, headers: {x-why: team}, body: Slow down}}
  - {name: window, key: window, rate: 5/365day}
  - {name: log, key: log, rate: 5/h, algorithm: sliding_log}
  - {name: slices, key: slices, rate: 5/h, algorithm: sliding_window}
  - {name: paced, key: paced, rate: 1/min, algorithm: leaky_bucket, max_wait: 1h}
  - {name: quick, key: quick, rate: 4/s, algorithm: leaky_bucket}
  - {name: tokens, key: tokens, rate: 100/365day, charge_refused: true}
  - {name: small, match: {model: small}, rate: 1/h, quota_mode: true}
  - {name: large, match: {model: large}, rate: 2/day, burst: 2, quota_mode: true}
  - {name: vip, match: {plan: vip}, rate: unlimited, replaces: per-user}
  - {name: priced, match: {price: "*"}, rate: 10/h, cost: price}
  - {name: jail, key: jail, rate: 1/min, ban: {after: 1, within: 1h, for: 1h}}
  - {name: sharded, key: sharded, rate: 8/365day, shards: 4}
  - {name: permits, concurrency: 0}
"#;

fn costing(entries: &str, value: u64) -> RateLimitDescriptor {
    RateLimitDescriptor { hits_addend: Some(UInt64Value { value }), ..descriptor(entries) }
}

fn refunding(entries: &str, amount: u64) -> RateLimitDescriptor {
    RateLimitDescriptor { is_negative_hits: true, ..costing(entries, amount) }
}

fn limited(entries: &str, requests_per_unit: u32) -> RateLimitDescriptor {
    let limit = RateLimitOverride { requests_per_unit, unit: RateLimitUnit::Year.into() };
    RateLimitDescriptor { limit: Some(limit), ..descriptor(entries) }
}

fn within(seconds: f64, request: RateLimitRequest) -> tonic::Request<RateLimitRequest> {
    let mut request = tonic::Request::new(request);
    request.set_timeout(Duration::from_secs_f64(seconds));
    request
}

async fn calls_mean_what_envoy_says(flags: &str) {
    let server = Server::serving(POLICY, flags).await;
    let envoy = Envoy::of(&server).await;
    let send = async |descriptors: &[RateLimitDescriptor]| {
        envoy.brief(request(descriptors.to_vec())).await
    };

    for (descriptors, expected) in [
        // Each has its own status, and a counter that is reached twice is charged once.
        ("user=ann, other=x, user=bob, user=ann", "ok: ok 2, ok, ok 2, ok 2"),
        ("user=ann team=red", "ok: ok 1"),
        ("user=ann", "ok: ok 0"),
        ("user=bob, user=mallory", "over: ok, over"),
        ("user=monitor team=red", "ok: ok"),
        ("user=ann, plan=vip", "ok: ok, unlimited"),
        ("price=cheap, user=bob", "over: over, over"),
        ("model=small, model=large", "ok: ok 0, ok 1"),
        ("model=small, model=large", "ok: over 0, ok 0"),
        ("model=small, model=large", "over: over 0, over 0"),
        ("jail=a", "ok: ok 0"),
        ("other=x, jail=a", "over: ok, over 0"),
    ] {
        assert_eq!(envoy.ask(descriptors).await, expected, "{descriptors}");
    }
    assert!(envoy.ask("user=bob, user=ann").await.ends_with("over 0"));
    assert_eq!(envoy.ask("user=bob").await, "ok: ok 1", "no refused call was charged");

    let header = async |descriptors: &str, name: &str| {
        let response = envoy.send(request(descriptors.split(", ").map(descriptor))).await.unwrap();
        response
            .response_headers_to_add
            .into_iter()
            .find(|header| header.key == name)
            .unwrap()
            .value
    };
    let wait = async |descriptors| header(descriptors, "retry-after").await.parse::<u64>().unwrap();
    assert!(
        (3_500..=3_600).contains(&wait("model=large, model=small").await),
        "the sooner of the two"
    );
    assert!(wait("jail=a").await > 3_500);
    assert_eq!(header("user=c, user=d", "ratelimit-policy").await, "\"per-user\";q=3;w=3600");

    let both = RateLimitRequest {
        hits_addend: 4,
        ..request([descriptor("team=a"), costing("team=b", 10)])
    };
    assert_eq!(envoy.brief(both).await, "ok: ok 6, ok 0");
    assert_eq!(send(&[costing("team=a", 0)]).await, "ok: ok 6");
    let refused = envoy.send(request([costing("team=b", 0)])).await.unwrap();
    let limit = refused.statuses[0].current_limit.clone().unwrap();
    assert_eq!((&*limit.name, limit.requests_per_unit, limit.unit()), ("per-team", 48, Unit::Day));
    assert!((17_900..=18_000).contains(&refused.statuses[0].duration_until_reset.unwrap().seconds));
    assert_eq!(
        (&*refused.raw_body, header("team=b", "x-why").await),
        (&b"Slow down"[..], "team".into())
    );

    for (key, whole) in [("team", 10), ("window", 5), ("log", 5), ("slices", 5)] {
        let entries = format!("{key}=refunded");
        for cost in [whole - 3, 2, 1] {
            assert!(send(&[costing(&entries, cost)]).await.starts_with("ok"));
        }
        assert!(envoy.ask(&entries).await.starts_with("over"));
        assert!(send(&[refunding(&entries, 1), descriptor("user=ann")]).await.starts_with("over"));
        assert_eq!(send(&[refunding(&entries, 2)]).await, "ok: ok 2", "{key}");
        assert_eq!(envoy.ask(&entries).await, "ok: ok 1", "{key}");
        assert_eq!(
            send(&[refunding(&entries, u64::MAX)]).await,
            format!("ok: ok {whole}"),
            "{key}"
        );
    }

    let admitted = async || {
        let mut admitted = 0;
        while envoy.ask("sharded=a").await.starts_with("ok") {
            admitted += 1;
        }
        admitted
    };
    assert_eq!(admitted().await, 8);
    assert!(send(&[refunding("sharded=a", 5)]).await.starts_with("ok"));
    assert_eq!(admitted().await, 5);

    assert_eq!(send(&[limited("user=ann", 2), limited("user=eve", 7)]).await, "ok: ok 1, ok 6");
    assert_eq!(send(&[limited("user=ann", 2)]).await, "ok: ok 0");
    assert_eq!(send(&[limited("user=ann", 2)]).await, "over: over 0");
    assert_eq!(send(&[limited("user=ann", 4)]).await, "ok: ok 1");
    assert_eq!(send(&[limited("user=zed", 0)]).await, "over: over 0");
    let own = envoy.send(request([limited("user=eve", 7)])).await.unwrap();
    let limit = own.statuses[0].current_limit.clone().unwrap();
    assert_eq!((limit.requests_per_unit, limit.unit()), (7, Unit::Year));
    assert!(
        own.response_headers_to_add
            .iter()
            .any(|header| header.value == "\"descriptor\";q=7;w=31536000")
    );

    // A cost that is reported afterwards counts even when it is more than what is left.
    assert_eq!(send(&[costing("tokens=a", 60)]).await, "ok: ok 40");
    assert_eq!(send(&[costing("tokens=a", 60)]).await, "over: over 0");
    assert_eq!(send(&[costing("tokens=a", 0)]).await, "over: over 0");

    let paced = || within(20.0, request([descriptor("paced=a"), descriptor("team=paced")]));
    assert_eq!(envoy.brief(paced()).await, "ok: ok 0, ok 9");
    for _ in 0..2 {
        let late = envoy.send(paced()).await.unwrap();
        assert_eq!(late.statuses[1].limit_remaining, 9);
        let wait =
            late.response_headers_to_add.iter().find(|header| header.key == "retry-after").unwrap();
        assert!((30..=41).contains(&wait.value.parse().unwrap()), "{wait:?}");
    }
    let start = Instant::now();
    for _ in 0..2 {
        assert!(
            envoy.brief(within(20.0, request([descriptor("quick=a")]))).await.starts_with("ok")
        );
    }
    assert!(start.elapsed() >= Duration::from_millis(240));

    let most = (0..256).map(|nth| descriptor(&format!("user=u{nth} team=t{nth}")));
    assert_eq!(envoy.brief(request(most)).await, format!("ok: {}", ["ok 2"; 256].join(", ")));
}

#[tokio::test]
async fn calls_mean_what_envoy_says_in_memory() {
    calls_mean_what_envoy_says("").await;
}

#[tokio::test]
async fn calls_mean_what_envoy_says_on_redis() {
    let redis = Redis::start();
    calls_mean_what_envoy_says(&format!("--redis {} --redis-timeout 10s", redis.url())).await;
}

#[tokio::test]
async fn calls_mean_what_envoy_says_on_redis_cluster() {
    let cluster = Cluster::start(Flavour::Redis7);
    calls_mean_what_envoy_says(&format!("--redis {} --redis-timeout 10s", cluster.url())).await;
}

#[tokio::test]
async fn a_call_is_answered_before_its_deadline_on_redis_that_is_silent() {
    let policy = "limits: [{name: a, key: a, rate: 1/h}, {name: b, key: b, rate: 9/h, on_store_error: deny}, {name: own, key: own, rate: 9/h, sync: local}]";
    let redis = Redis::start();
    let server =
        Server::serving(policy, &format!("--redis {} --redis-timeout 1h", redis.url())).await;
    let envoy = Envoy::of(&server).await;
    redis.freeze(true);
    for (descriptors, expected) in [
        (vec![descriptor("a=1"), descriptor("own=1")], "ok: ok 0, ok 8"),
        (vec![descriptor("a=1")], "over: over 0"),
        (vec![descriptor("c=1"), descriptor("b=1")], "over: ok, over"),
        (vec![limited("c=1", 1)], "ok: ok 0"),
        (vec![limited("c=1", 1)], "over: over 0"),
    ] {
        // Written by hand, so that the client does not give up if this machine is slow.

        let mut call = super::wire::call(super::wire::framed(&request(descriptors)));
        call.headers_mut().insert("grpc-timeout", "20m".parse().unwrap());
        let response = super::wire::exchange(&server, call).await.unwrap();
        assert_eq!(super::brief(&response), expected);
    }
    redis.freeze(false);
    assert_eq!(envoy.ask("a=1").await, "over: over 0", "what was allowed stays charged");
    let is_whole = async || envoy.brief(request([costing("b=1", 0)])).await == "ok: ok 9";
    eventually("the refused call's charge to come back", is_whole).await;
    assert_eq!(envoy.ask("own=1").await, "ok: ok 7");
}

#[tokio::test]
async fn a_tenant_goes_ahead_of_a_flood_on_a_fair_rate() {
    let policy = "limits: [{name: l, rate: 2/s, burst: 1, fair_by: tenant, max_wait: 1m}]";
    let server = Server::serving(policy, "").await;
    let envoy = Envoy::of(&server).await;
    let send = |envoy: Envoy, tenant| tokio::spawn(async move { envoy.ask(tenant).await });
    let flood = [(); 60].map(|()| send(envoy.clone(), "tenant=a"));
    let answered = || flood.iter().filter(|one| one.is_finished()).count();
    crate::support::eventually("the flood's third turn", async || answered() >= 3).await;
    let answer = send(envoy.clone(), "tenant=b").await.unwrap();
    assert!(answer.to_lowercase().starts_with("ok") && answered() < 30, "{answer}");
}
