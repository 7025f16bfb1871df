//! The engine, through its public interface and on a virtual clock.

#![allow(clippy::unwrap_used)]

mod credentials;
mod errors;
mod fairness;
mod headers;
mod identity;
mod index;
mod journal;
mod ledger;
mod operate;
mod permits;
mod preflights;
mod racing;
mod resources;
mod secrets;
mod stores;
mod tokens;
mod views;

use std::time::{Duration, SystemTime};

use tidegate::{Engine, ManualClock};

/// 2027-01-01T00:00:00Z
const START: u64 = 1_798_761_600;

fn engine(policy: &str) -> (Engine, ManualClock) {
    let clock = ManualClock::new(SystemTime::UNIX_EPOCH + Duration::from_secs(START));
    let builder = stores::on_this_store(Engine::builder(policy.parse().unwrap()));
    (builder.clock(&clock).build().unwrap(), clock)
}

/// `line` is a method and a target.
fn head(line: &str, headers: &[(&str, &str)]) -> http::request::Parts {
    let (method, target) = line.split_once(' ').unwrap();
    let request = http::Request::builder().method(method).uri(target);
    let request =
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    request.body(()).unwrap().into_parts().0
}
