//! Backends and loads drawn at random, so that the controller is not tuned to a list of cases.
//!
//! `TIDEGATE_SEEDS=0..5000` makes a longer run.

use std::{ops::Range, panic::catch_unwind};

use tidegate_core::{Micros, SECOND};

use crate::world::{Backend, Load, UNLIMITED, World};

/// Names every seed that fails.
fn for_each_seed(check: fn(World)) {
    let seeds: Range<u64> = std::env::var("TIDEGATE_SEEDS").map_or(0..100, |range| {
        let (first, end) = range.split_once("..").expect("write TIDEGATE_SEEDS as FIRST..END");
        first.parse().expect("a number")..end.parse().expect("a number")
    });
    let failed: Vec<u64> =
        seeds.filter(|&seed| catch_unwind(|| check(World::new(seed))).is_err()).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed");
}

impl World {
    /// Each order of magnitude is as likely as the next.
    fn between(&mut self, least: f64, most: f64) -> f64 {
        least * (most / least).powf(self.uniform())
    }

    fn any_backend(&mut self, workers: usize) -> Backend {
        let service = self.between(2e3, 2e6);
        let mut backend =
            Backend { jitter: 0.9 * self.uniform(), ..Backend::new(workers, service as Micros) };
        if self.uniform() < 0.4 {
            backend.slow = (self.between(0.02, 0.5), (service * self.between(2.0, 30.0)) as Micros);
        }
        backend
    }

    fn add_any_streams(&mut self, backend: Backend) {
        if self.uniform() < 0.4 {
            let (count, lasts) = (
                self.between(1.0, 500.0),
                (backend.mean() * self.between(100.0, 5_000.0)).max(30e6),
            );
            self.open_streams(count as u64, lasts as Micros);
            self.streams = (self.between(0.001, 0.01), lasts as Micros);
        }
    }
}

#[test]
fn a_backend_with_no_limit_is_served_through_any_change() {
    for_each_seed(|mut world| {
        let (mut offered, mut refused) = (0.0, 0.0);
        let first = world.any_backend(UNLIMITED);
        world.add_any_streams(first);
        for phase in 0..4 {
            let backend = if phase == 0 { first } else { world.any_backend(UNLIMITED) };
            let load = match (3.0 * world.uniform()) as u8 {
                0 => Load::Bursts(
                    world.between(5.0, 200.0) as u64,
                    world.between(3e5, 5e6) as Micros,
                ),
                _ => Load::Random(world.between(2.0, 500.0)),
            };
            let report = world.run(backend, load, (60 * SECOND).max(20 * backend.mean() as Micros));
            (offered, refused) = (offered + 1.0, refused + report.share_refused());
        }
        assert!(refused <= 0.05 * offered, "{:.3} was refused", refused / offered);
    });
}

#[test]
fn an_overloaded_backend_is_kept_busy_and_quick() {
    for_each_seed(|mut world| {
        let workers = world.between(4.0, 100.0);
        let backend = world.any_backend(workers as usize);
        world.add_any_streams(backend);
        let (quiet, overload) = (0.7 * world.uniform(), world.between(1.3, 6.0));
        // Rounds grow with the latency of the slowest requests.
        let unit = (backend.service.max(backend.slow.1 / 2)).max(25_000);
        let lead = (100.0 * world.uniform()) as Micros * unit;
        world.load(backend, 0.01 + quiet, lead);
        world.load(backend, overload, 200 * unit);
        let report = world.load(backend, overload, 500 * unit);
        let (busy, slowdown) = (
            report.served / (500.0 * unit as f64 / 1e6) / backend.capacity(),
            report.slowdown(backend),
        );
        assert!(
            busy >= 0.85 && slowdown <= 2.5,
            "{backend:?} at {overload:.1} with {:?}: {busy:.2} busy, {slowdown:.2} times slower",
            world.streams
        );
    });
}
