//! Starts real programs on free loopback ports, and stops them when dropped.

#![allow(clippy::unwrap_used, reason = "a failure here should fail the test")]

mod program;
mod resolver;
mod server;
mod topology;

use std::{
    net::TcpListener,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

pub use program::{Program, tool};
pub use resolver::Resolver;
pub use server::{Flavour, Redis};
pub use topology::{Cluster, Sentinels};

/// A port below those that the system hands out, so that nothing takes it while its server is down.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let candidate =
        || (10_000 + (std::process::id() % 40 * 500 + TAKEN.fetch_add(1, Relaxed)) % 20_000) as u16;
    std::iter::repeat_with(candidate)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// Polls for something that another process is about to bring about.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
