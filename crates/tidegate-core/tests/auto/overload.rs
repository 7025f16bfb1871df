//! Backends that are offered more than they can serve.

use tidegate_core::SECOND;

use crate::{
    MS, SEEDS,
    world::{Backend, Load, UNLIMITED, World},
};

#[test]
fn it_finds_the_knee_from_a_start_under_overload_and_stays_there() {
    for seed in SEEDS {
        for (workers, service) in [
            (1, 5 * MS),
            (4, MS),
            (16, 20 * MS),
            (300, 200 * MS),
            (8, 2 * SECOND),
            (200, 2 * SECOND),
        ] {
            let (settling, watching) =
                ((3 * SECOND).max(40 * service), (12 * SECOND).max(300 * service));
            let report =
                World::new(seed).assert_copes(Backend::new(workers, service), settling, watching);
            assert!(
                report.highest_limit <= 4 * workers as u64 + 2,
                "{workers} workers: {report:?}"
            );
        }
    }
}

#[test]
fn it_does_not_drift_in_an_hour_of_overload() {
    let report =
        World::new(1).assert_copes(Backend::new(10, 100 * MS), 3_300 * SECOND, 300 * SECOND);
    assert!(report.highest_limit <= 42, "{report:?}");
}

#[test]
fn mixed_fast_and_slow_requests_and_steady_timeouts_do_not_collapse_it() {
    for seed in SEEDS {
        let mixed = Backend { slow: (0.1, 500 * MS), ..Backend::new(40, 10 * MS) };
        World::new(seed).assert_copes(mixed, 60 * SECOND, 200 * SECOND);
        let very_mixed = Backend { slow: (0.1, 2 * SECOND), ..Backend::new(40, 5 * MS) };
        World::new(seed).assert_copes(very_mixed, 120 * SECOND, 300 * SECOND);
        let timing_out =
            Backend { slow: (0.05, SECOND), timeout: 780 * MS, ..Backend::new(40, 20 * MS) };
        World::new(seed).assert_copes(timing_out, 60 * SECOND, 200 * SECOND);
    }
}

#[test]
fn it_follows_a_capacity_that_halves_and_returns_within_ten_seconds() {
    let full = Backend::new(32, 40 * MS);
    for seed in SEEDS {
        let mut world = World::new(seed);
        for backend in [
            full,
            Backend::new(16, 40 * MS),
            full,
            Backend::new(32, 80 * MS),
            full,
            Backend::new(4, 40 * MS),
            full,
        ] {
            world.assert_copes(backend, 10 * SECOND, 10 * SECOND);
        }
    }
}

#[test]
fn it_copes_when_clients_give_up_before_a_queue_can_show() {
    for seed in SEEDS {
        let backend = Backend { timeout: 250 * MS, ..Backend::new(16, 100 * MS) };
        World::new(seed).assert_copes(backend, 20 * SECOND, 60 * SECOND);
    }
}

#[test]
fn it_comes_back_after_everything_has_timed_out() {
    let (well, mut world) = (Backend::new(32, 20 * MS), World::new(1));
    world.assert_copes(well, 5 * SECOND, 10 * SECOND);
    let hung = Backend { timeout: SECOND, ..Backend::new(UNLIMITED, 2 * SECOND) };
    let report = world.run(hung, Load::Random(2_000.0), 60 * SECOND);
    assert!(report.highest_limit < 100, "{report:?}");
    world.assert_copes(well, 10 * SECOND, 10 * SECOND);
}

#[test]
fn a_cold_start_into_steady_timeouts_brings_it_down() {
    for (rate, timeout) in [(20.0, 200 * MS), (200.0, SECOND), (200.0, 5 * SECOND)] {
        let mut world = World::new(1);
        world.run(
            Backend { timeout, ..Backend::new(UNLIMITED, 60 * SECOND) },
            Load::Random(rate),
            timeout + SECOND,
        );
        assert_eq!(world.auto.found(), Some(1));
    }
}

#[test]
fn it_refuses_next_to_nothing_that_the_backend_could_serve() {
    let mixed = Backend { slow: (0.1, 500 * MS), ..Backend::new(100, 10 * MS) };
    for seed in SEEDS {
        for backend in
            [Backend::new(4, 5 * MS), Backend::new(4, 50 * MS), Backend::new(500, 500 * MS), mixed]
        {
            let report = World::new(seed).load(backend, 0.7, 80 * SECOND);
            assert!(report.share_refused() < 0.002, "{backend:?}: {report:?}");
        }
    }
}

#[test]
fn it_is_lifted_when_the_overload_has_passed_and_comes_back_with_it() {
    let (backend, mut world) = (Backend::new(50, 20 * MS), World::new(1));
    world.assert_copes(backend, 5 * SECOND, 10 * SECOND);
    world.load(backend, 0.3, 12 * SECOND);
    assert_eq!(world.auto.found(), None);
    assert_eq!(world.load(backend, 0.001, 6 * 3_600 * SECOND).refused, 0.0);
    assert_eq!(world.load(backend, 0.7, SECOND).refused, 0.0);
    world.assert_copes(backend, SECOND, 10 * SECOND);
}

#[test]
fn a_load_that_creeps_past_the_capacity_does_not_drag_it_upward() {
    for seed in SEEDS {
        let (backend, mut world) = (Backend::new(20, 20 * MS), World::new(seed));
        for percent in 50..110 {
            world.load(backend, f64::from(percent) / 100.0, 2 * SECOND);
        }
        let report = world.load(backend, 1.1, 20 * SECOND);
        assert!(
            report.served >= 0.9 * 20.0 * backend.capacity() && report.slowdown(backend) <= 2.2,
            "{report:?}"
        );
    }
}

#[test]
fn a_fixed_pool_of_clients_does_not_drag_it_upward() {
    let backend = Backend { jitter: 0.1, ..Backend::new(4, 50 * MS) };
    for seed in SEEDS {
        for (quiet_start, pools) in
            [(0, [40, 120]), (2, [40, 120]), (0, [30, 60]), (0, [22, 50]), (2, [15, 30])]
        {
            let mut world = World::new(seed);
            world.load(backend, 0.25, quiet_start * SECOND);
            for clients in pools {
                world.run(backend, Load::Pool(clients), 20 * SECOND);
                let report = world.run(backend, Load::Pool(clients), 10 * SECOND);
                assert!(
                    report.served > 700.0 && report.slowdown(backend) <= 2.2,
                    "{seed}, {quiet_start} s, {clients} clients: {report:?}"
                );
            }
        }
    }
}

#[test]
fn a_small_pool_of_much_slower_requests_is_limited() {
    for seed in SEEDS {
        let (slow, mut world) = (Backend::new(4, 2 * SECOND), World::new(seed));
        world.load(Backend::new(4, 100 * MS), 0.1, 20 * SECOND);
        world.run(slow, Load::Pool(16), 90 * SECOND);
        assert!(world.auto.found().is_some_and(|limit| limit <= 8), "{seed}");
    }
}

#[test]
fn streams_take_nothing_from_the_limit_and_their_end_changes_nothing() {
    for seed in SEEDS {
        let (backend, mut world) = (Backend::new(20, 12 * MS), World::new(seed));
        world.open_streams(500, 12 * SECOND);
        world.assert_copes(backend, 5 * SECOND, 5 * SECOND);
        world.assert_copes(backend, 0, 5 * SECOND);
    }
}

#[test]
fn a_reserve_is_a_share_of_the_limit_without_the_streams() {
    let (well, mut world) = (Backend::new(20, 20 * MS), World::new(1));
    world.reserved = 200_000;
    world.open_streams(500, 600 * SECOND);
    world.assert_copes(well, 10 * SECOND, 10 * SECOND);
    world.run(
        Backend { timeout: SECOND, ..Backend::new(UNLIMITED, 2 * SECOND) },
        Load::Random(100.0),
        10 * SECOND,
    );
    world.assert_copes(well, 10 * SECOND, 10 * SECOND);
}

#[test]
fn a_limit_that_timeouts_brought_down_is_lifted_after_a_quiet_spell() {
    let mut world = World::new(1);
    world.run(
        Backend { timeout: SECOND, ..Backend::new(UNLIMITED, 60 * SECOND) },
        Load::Random(100.0),
        3 * SECOND,
    );
    assert_eq!(world.auto.in_force(1, 500, world.now), 1);
    assert_eq!(world.auto.in_force(1, 500, world.now + 11 * SECOND), 500);
}
