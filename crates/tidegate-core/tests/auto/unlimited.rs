//! Backends with no limit to their capacity, where every refusal is a mistake.

use tidegate_core::{Micros, SECOND, control::Sample};

use crate::{
    MS, SEEDS,
    world::{Backend, Load, UNLIMITED, World},
};

const RATES: [f64; 4] = [5.0, 20.0, 100.0, 1_000.0];

fn unlimited(service: Micros) -> Backend {
    Backend::new(UNLIMITED, service)
}

fn for_each_load(check: impl Fn(World, Load)) {
    for seed in SEEDS {
        RATES.into_iter().for_each(|rate| check(World::new(seed), Load::Random(rate)));
    }
}

#[test]
fn open_streams_get_no_request_refused() {
    for_each_load(|mut world, load| {
        world.open_streams(20, 30 * SECOND);
        assert_eq!(world.run(unlimited(10 * MS), load, 60 * SECOND).refused, 0.0, "{load:?}");
    });
}

#[test]
fn from_cold_it_serves_long_calls_mixed_calls_and_bursts() {
    let long = Backend { jitter: 2.0 / 3.0, ..unlimited(6 * SECOND) };
    let mixed = |share| Backend { slow: (share, 2 * SECOND), ..unlimited(5 * MS) };
    for backend in [long, mixed(0.1), mixed(0.5), mixed(0.9), unlimited(100 * MS)] {
        for_each_load(|mut world, load| {
            assert_eq!(world.run(backend, load, 60 * SECOND).refused, 0.0, "{backend:?}, {load:?}");
        });
        for seed in SEEDS {
            assert_eq!(
                World::new(seed).run(backend, Load::Bursts(60, SECOND), 60 * SECOND).refused,
                0.0,
                "{backend:?}"
            );
        }
    }
}

#[test]
fn a_step_in_latency_is_not_taken_for_a_queue() {
    for (before, after) in [(10 * MS, 600 * MS), (50 * MS, 2 * SECOND), (100 * MS, 300 * MS)] {
        for_each_load(|mut world, load| {
            world.run(unlimited(before), load, 20 * SECOND);
            let report = world.run(unlimited(after), load, 30 * SECOND);
            assert!(report.share_refused() <= 0.05, "to {after} µs, {load:?}: {report:?}");
        });
    }
}

#[test]
fn nothing_is_refused_three_seconds_after_the_backend_heals() {
    for (service, timeout) in [(10 * MS, SECOND), (10 * MS, 30 * SECOND), (400 * MS, 2 * SECOND)] {
        for warm_up in [0, 10 * SECOND] {
            for_each_load(|mut world, load| {
                let well = Backend { timeout, ..unlimited(service) };
                world.run(well, load, warm_up);
                assert!(
                    world
                        .run(Backend { service: 100 * SECOND, ..well }, load, timeout + 10 * SECOND)
                        .refused
                        > 0.0
                );
                world.run(well, load, 3 * SECOND);
                assert_eq!(world.run(well, load, 40 * SECOND).refused, 0.0, "{well:?}, {load:?}");
            });
        }
    }
}

#[test]
fn nothing_is_refused_three_seconds_after_a_pause() {
    for timeout in [SECOND, Micros::MAX] {
        for_each_load(|mut world, load| {
            for _ in 0..6 {
                let backend =
                    Backend { timeout, paused_until: world.now + 2 * SECOND, ..unlimited(20 * MS) };
                world.run(backend, load, 5 * SECOND);
                assert_eq!(
                    world.run(backend, load, 5 * SECOND).refused,
                    0.0,
                    "{backend:?}, {load:?}"
                );
            }
        });
    }
}

#[test]
fn nothing_is_refused_three_seconds_after_an_overloaded_backend_has_room_again() {
    for seed in SEEDS {
        let (small, mut world) = (Backend::new(4, 40 * MS), World::new(seed));
        let load = Load::Random(4.0 * small.capacity());
        world.run(small, load, 20 * SECOND);
        world.run(unlimited(40 * MS), load, 3 * SECOND);
        assert_eq!(world.run(unlimited(40 * MS), load, 30 * SECOND).refused, 0.0);
    }
}

#[test]
fn one_client_that_hangs_up_does_not_bring_it_down() {
    let mut world = World::new(1);
    world.run(unlimited(10 * MS), Load::Random(500.0), SECOND);
    let calls = [(); 40].map(|()| world.auto.begin(0, world.now));
    world.run(unlimited(10 * MS), Load::Random(500.0), 99 * MS);
    for call in calls {
        world.auto.end(call, Sample { latency: 99 * MS, failed: Some(true) }, world.now);
        assert_eq!(world.auto.found(), None);
    }
}
