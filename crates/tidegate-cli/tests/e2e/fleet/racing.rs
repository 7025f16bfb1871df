//! Three processes race on one key.

use futures_util::future::join_all;
use serde_json::json;
use tidegate_testkit::{Cluster, Flavour, Redis};

use super::{PATIENT, ask, fleet};
use crate::support::{Folder, Server};

/// Every algorithm, and both kinds of lease. Each admits 200, beside a limit for each user.
const POLICY: &str = "limits:
  - {name: token_bucket, match: {on: token_bucket}, rate: 200/year, algorithm: token_bucket}
  - {name: leaky_bucket, match: {on: leaky_bucket}, rate: 1/h, algorithm: leaky_bucket, queue: 199}
  - {name: fixed_window, match: {on: fixed_window}, rate: 200/year, timezone: Asia/Tokyo}
  - {name: sliding_log, match: {on: sliding_log}, rate: 200/h, algorithm: sliding_log}
  - {name: sliding_window, match: {on: sliding_window}, rate: 200/h, algorithm: sliding_window}
  - {name: leased_bucket, match: {on: leased_bucket}, rate: 1/h, burst: 200, sync: lease}
  - {name: leased_window, match: {on: leased_window}, rate: 200/year, sync: lease}
  - {name: user, key: user, rate: 100000/year}";

async fn assert_each_admits_its_limit(servers: &[Server]) {
    for limit in POLICY.split("on: ").skip(1).map(|rest| rest.split('}').next().unwrap()) {
        let client = async |nth: usize| {
            let mut admitted = 0;
            for _ in 0..12 {
                let (status, _) =
                    ask(&servers[nth % servers.len()], json!({"on": limit, "user": nth})).await;
                assert!(status == 200 || status == 429);
                admitted += usize::from(status == 200);
            }
            admitted
        };
        let admitted: usize = join_all((0..48).map(client)).await.into_iter().sum();
        assert!(
            admitted == 200 || limit.starts_with("leased") && (190..200).contains(&admitted),
            "{limit}: {admitted}"
        );
    }
}

#[tokio::test]
async fn on_redis_three_servers_admit_exactly_the_limit() {
    let redis = Redis::start();
    assert_each_admits_its_limit(
        &fleet::<3>(POLICY, &format!("{PATIENT} --redis {}", redis.url())).await,
    )
    .await;
}

#[tokio::test]
async fn on_valkey_cluster_three_servers_admit_exactly_the_limit() {
    let cluster = Cluster::start(Flavour::Valkey);
    assert_each_admits_its_limit(
        &fleet::<3>(POLICY, &format!("{PATIENT} --redis {}", cluster.url())).await,
    )
    .await;
}

#[tokio::test]
async fn on_redis_servers_with_faketime_an_hour_apart_admit_the_same() {
    let redis = Redis::start();
    let library = crate::support::repository().join("target/tools/libfaketime.so");
    assert!(library.exists(), "scripts/test installs libfaketime");
    let (mut servers, mut hours) = (Vec::new(), Vec::new());
    for skew in ["-1h", "+0h", "+1h"] {
        let faked = format!(
            "LD_PRELOAD={} FAKETIME={skew} FAKETIME_DONT_FAKE_MONOTONIC=1",
            library.display()
        );
        let command = format!("{faked} serve policy.yaml {PATIENT} --redis {}", redis.url());
        let server = Server::start(Folder::with(&[("policy.yaml", POLICY)]), &command).await;
        let health = server.get("/healthz").send().await.unwrap();
        hours.push(health.headers()["date"].to_str().unwrap()[17..19].to_owned());
        servers.push(server);
    }
    assert!(hours[0] != hours[1] && hours[1] != hours[2], "the clocks are in step: {hours:?}");
    assert_each_admits_its_limit(&servers).await;
}
