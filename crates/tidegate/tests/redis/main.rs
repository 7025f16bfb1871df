//! Engines that share a real Redis.

#![allow(clippy::unwrap_used)]

mod calls;
mod modes;
mod same_answers;

use std::time::{Duration, SystemTime};

use tidegate::{Engine, ManualClock, RedisSettings, Request};

fn settings(url: &str) -> RedisSettings {
    url.parse::<RedisSettings>().unwrap().timeout(Duration::from_secs(30))
}

fn clock() -> ManualClock {
    ManualClock::new(SystemTime::UNIX_EPOCH + Duration::from_secs(1_798_761_600))
}

fn node(policy: &str, url: &str, clock: &ManualClock) -> Engine {
    Engine::builder(policy.parse().unwrap()).redis(settings(url)).clock(clock).build().unwrap()
}

/// Nodes that all know of each other.
fn fleet<const N: usize>(policy: &str, url: &str, clock: &ManualClock) -> [Engine; N] {
    let nodes = std::array::from_fn(|_| node(policy, url, clock));
    tidegate_testkit::wait_until("the node count", || {
        nodes.iter().all(|node: &Engine| node.nodes() == Some(N as u64))
    });
    nodes
}

fn user(name: &str) -> Request<'_> {
    Request::new().with("user", name)
}

fn admitted(engine: &Engine, request: &Request<'_>, times: usize) -> usize {
    (0..times).filter(|_| engine.check(request).unwrap().is_allowed()).count()
}
