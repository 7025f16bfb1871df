//! Several servers on one Redis.

mod chaos;
mod connecting;
mod dialling;
mod outages;
mod racing;
mod relay;
mod services;

use serde_json::{Value, json};
use tidegate_testkit::{Cluster, Flavour, Redis};

use crate::{
    commands::{assert_timelines_pass, timelines},
    support::{Folder, Server},
};

/// So that a busy test machine is not taken for an outage.
pub(crate) const PATIENT: &str = "--threads 1 --redis-timeout 20s";

/// Servers that all know of each other.
pub(crate) async fn fleet<const N: usize>(policy: &str, flags: &str) -> [Server; N] {
    let mut servers = Vec::new();
    for _ in 0..N {
        servers.push(Server::serving(policy, flags).await);
    }
    for server in &mut servers[..N - 1] {
        server.logs(&format!("nodes={N}")).await;
    }
    servers.try_into().ok().unwrap()
}

async fn ask(server: &Server, attributes: Value) -> (u16, Value) {
    server.check(json!({"attributes": attributes})).await
}

#[tokio::test]
async fn on_redis_7_every_timeline_passes_and_nothing_is_left() {
    let redis = Redis::start();
    redis.run::<()>("SET someone-elses 1");
    assert_timelines_pass(&timelines(), &format!("--redis {}", redis.url())).await;
    assert_eq!(redis.run::<Vec<String>>("KEYS *"), ["someone-elses"]);
}

#[tokio::test]
async fn on_valkey_every_timeline_passes() {
    let valkey = Redis::start_with(Flavour::Valkey, "");
    assert_timelines_pass(&timelines(), &format!("--redis {}/5", valkey.url())).await;
}

#[tokio::test]
async fn on_redis_8_cluster_every_timeline_passes_and_nothing_is_left() {
    let cluster = Cluster::start(Flavour::Redis8);
    assert_timelines_pass(&timelines(), &format!("--redis {}", cluster.url())).await;
    assert!(
        cluster
            .nodes
            .iter()
            .all(|node| node.script_calls() > 100 && node.run::<u64>("DBSIZE") == 0)
    );
}

#[tokio::test]
async fn a_timeline_does_not_pass_for_want_of_redis() {
    let folder =
        Folder::with(&[("t.yaml", "[{name: t, policy: {limits: []}, steps: [{request: {}}]}]")]);
    let (code, output) = folder
        .run(&format!("test t.yaml --redis redis://127.0.0.1:{}", tidegate_testkit::free_port()))
        .await;
    assert!(code == 2 && output.contains("Redis at 127.0.0.1"), "{output}");
}
