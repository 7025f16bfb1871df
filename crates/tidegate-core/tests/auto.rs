//! `AutoLimit` in front of simulated backends, on virtual time.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use tidegate_core::{
    Micros, SECOND,
    control::{AutoLimit, Sample},
};

const MS: Micros = 1_000;

/// Workers that take requests from one queue.
#[derive(Clone, Copy, Debug)]
struct Backend {
    workers: usize,
    /// Each request takes within a fifth of this.
    service: Micros,
    /// But for this share, which take this long instead.
    slow: (f64, Micros),
    /// Whether those end as errors.
    slow_ones_fail: bool,
}

impl Backend {
    fn new(workers: usize, service: Micros) -> Self {
        Self { workers, service, slow: (0.0, 0), slow_ones_fail: false }
    }

    fn mean(self) -> f64 {
        (1.0 - self.slow.0) * self.service as f64 + self.slow.0 * self.slow.1 as f64
    }

    /// Requests per microsecond.
    fn capacity(self) -> f64 {
        self.workers as f64 / self.mean()
    }
}

struct World {
    auto: AutoLimit,
    random: u64,
    now: Micros,
    queue: VecDeque<Micros>,
    /// When each ends, when it came, and whether it fails.
    working: BinaryHeap<Reverse<(Micros, Micros, bool)>>,
}

#[derive(Debug)]
struct Report {
    /// Of the capacity.
    served: f64,
    /// Of what was offered.
    refused: f64,
    /// Mean latency over mean service time.
    slowdown: f64,
    highest_limit: u64,
}

impl World {
    fn new(seed: u64) -> Self {
        let random = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
        Self {
            auto: AutoLimit::default(),
            random,
            now: 0,
            queue: VecDeque::new(),
            working: BinaryHeap::new(),
        }
    }

    fn uniform(&mut self) -> f64 {
        self.random ^= self.random << 13;
        self.random ^= self.random >> 7;
        self.random ^= self.random << 17;
        (self.random >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Offers `load` times the capacity, arriving at random, for `length`.
    fn run(&mut self, backend: Backend, load: f64, length: Micros) -> Report {
        let (end, mut arrival) = (self.now + length, self.now as f64);
        let (mut offered, mut refused, mut served, mut latency, mut highest_limit) =
            (0.0, 0.0, 0.0, 0.0, 0);
        while self.now < end {
            match self.working.peek() {
                Some(&Reverse((ends, came, failed))) if ends as f64 <= arrival => {
                    self.working.pop();
                    self.now = ends;
                    self.auto.end(Sample { latency: ends - came, failed: Some(failed) }, ends);
                    (served, latency) = (served + 1.0, latency + (ends - came) as f64);
                }
                _ => {
                    self.now = arrival as Micros;
                    arrival -= (1.0 - self.uniform()).ln() / (load * backend.capacity());
                    let limit = self.auto.limit(1, 10_000);
                    (offered, highest_limit) = (offered + 1.0, highest_limit.max(limit));
                    if ((self.queue.len() + self.working.len()) as u64) < limit {
                        self.auto.begin();
                        self.queue.push_back(self.now);
                    } else {
                        self.auto.turn_away();
                        refused += 1.0;
                    }
                }
            }
            while self.working.len() < backend.workers
                && let Some(came) = self.queue.pop_front()
            {
                let is_slow = self.uniform() < backend.slow.0;
                let takes = if is_slow { backend.slow.1 } else { backend.service } as f64
                    * (0.8 + 0.4 * self.uniform());
                self.working.push(Reverse((
                    self.now + takes as Micros,
                    came,
                    is_slow && backend.slow_ones_fail,
                )));
            }
        }
        Report {
            served: served / length as f64 / backend.capacity(),
            refused: refused / offered,
            slowdown: latency / served / backend.mean(),
            highest_limit,
        }
    }

    /// After `settling`, four times the capacity is served nearly in full and with little queueing.
    #[track_caller]
    fn assert_copes(&mut self, backend: Backend, settling: Micros, watching: Micros) {
        self.run(backend, 4.0, settling);
        let report = self.run(backend, 4.0, watching);
        let holds = report.served >= 0.9
            && report.slowdown <= 2.2
            && report.highest_limit <= 4 * backend.workers as u64 + 2;
        assert!(holds, "{backend:?}: {report:?}");
    }
}

const SEEDS: std::ops::Range<u64> = 1..21;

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
            World::new(seed).assert_copes(Backend::new(workers, service), settling, watching);
        }
    }
}

#[test]
fn it_does_not_drift_in_an_hour_of_overload() {
    World::new(1).assert_copes(Backend::new(10, 100 * MS), 3_300 * SECOND, 300 * SECOND);
}

#[test]
fn mixed_fast_and_slow_requests_and_steady_timeouts_do_not_collapse_it() {
    for seed in SEEDS {
        let mixed = Backend { slow: (0.1, 500 * MS), ..Backend::new(40, 10 * MS) };
        World::new(seed).assert_copes(mixed, 60 * SECOND, 200 * SECOND);
        let timing_out =
            Backend { slow: (0.05, SECOND), slow_ones_fail: true, ..Backend::new(40, 20 * MS) };
        World::new(seed).assert_copes(timing_out, 60 * SECOND, 200 * SECOND);
    }
}

#[test]
fn it_follows_a_capacity_that_halves_and_returns_within_ten_seconds() {
    let full = Backend::new(32, 40 * MS);
    for seed in SEEDS {
        let mut world = World::new(seed);
        for backend in [full, Backend::new(16, 40 * MS), full, Backend::new(32, 80 * MS), full] {
            world.assert_copes(backend, 10 * SECOND, 10 * SECOND);
        }
    }
}

#[test]
fn it_comes_back_after_everything_has_timed_out() {
    let (well, mut world) = (Backend::new(32, 20 * MS), World::new(1));
    world.assert_copes(well, 5 * SECOND, 10 * SECOND);
    let hung = world.run(
        Backend { slow: (1.0, SECOND), slow_ones_fail: true, ..Backend::new(10_000, 0) },
        0.2,
        60 * SECOND,
    );
    assert!(hung.highest_limit < 100, "{hung:?}");
    world.assert_copes(well, 10 * SECOND, 10 * SECOND);
}

#[test]
fn it_refuses_next_to_nothing_that_the_backend_could_serve() {
    let mixed = Backend { slow: (0.1, 500 * MS), ..Backend::new(100, 10 * MS) };
    for seed in SEEDS {
        for backend in [Backend::new(4, 5 * MS), Backend::new(500, 500 * MS), mixed] {
            let mut world = World::new(seed);
            world.run(backend, 0.7, 20 * SECOND);
            let report = world.run(backend, 0.7, 60 * SECOND);
            assert!(report.refused < 0.002, "{backend:?}: {report:?}");
        }
    }
}

#[test]
fn hours_of_idling_leave_it_where_it_was() {
    let (backend, mut world) = (Backend::new(50, 20 * MS), World::new(1));
    world.assert_copes(backend, 5 * SECOND, 10 * SECOND);
    let idle = world.run(backend, 0.001, 6 * 3_600 * SECOND);
    assert!(idle.refused < 0.001 && idle.highest_limit <= 100, "{idle:?}");
    assert!(world.run(backend, 0.7, SECOND).refused < 0.002);
    world.assert_copes(backend, SECOND, 10 * SECOND);
}

#[test]
fn a_load_that_creeps_past_the_capacity_does_not_drag_it_upward() {
    for seed in SEEDS {
        let (backend, mut world) = (Backend::new(20, 20 * MS), World::new(seed));
        for percent in 50..110 {
            world.run(backend, f64::from(percent) / 100.0, 2 * SECOND);
        }
        let report = world.run(backend, 1.1, 20 * SECOND);
        assert!(report.served >= 0.9 && report.slowdown <= 2.2, "{report:?}");
    }
}

/// Clients that each send again as soon as they are answered, or 100 ms after a refusal, to four
/// workers. Returns the mean slowdown over the last ten of thirty seconds.
fn slowdown_of_a_pool(world: &mut World, clients: u64) -> f64 {
    const SERVICE: Micros = 50 * MS;
    let (start, mut served, mut waited) = (world.now, 0, 0);
    let mut workers_free_at = BinaryHeap::from([Reverse(start); 4]);
    let mut events: BinaryHeap<_> = (0..clients).map(|nth| Reverse((start + nth, None))).collect();
    while let Some(Reverse((now, came))) = events.pop() {
        world.now = now;
        if let Some(came) = came {
            world.auto.end(Sample { latency: now - came, failed: Some(false) }, now);
            if now > start + 20 * SECOND {
                (served, waited) = (served + 1, waited + now - came);
            }
        }
        let in_flight = events.iter().filter(|Reverse((_, came))| came.is_some()).count() as u64;
        if now > start + 30 * SECOND {
            continue;
        } else if in_flight < world.auto.limit(1, 10_000) {
            world.auto.begin();
            let takes = (SERVICE as f64 * (0.9 + 0.2 * world.uniform())) as Micros;
            let ends = workers_free_at.pop().map_or(now, |free| free.0.max(now)) + takes;
            workers_free_at.push(Reverse(ends));
            events.push(Reverse((ends, Some(now))));
        } else {
            world.auto.turn_away();
            events.push(Reverse((now + 100 * MS, None)));
        }
    }
    assert!(served > 700, "{clients} clients were served {served} times");
    waited as f64 / (served * SERVICE) as f64
}

#[test]
fn a_fixed_pool_of_clients_does_not_drag_it_upward() {
    for seed in SEEDS {
        for (quiet_start, pools) in
            [(0, [40, 120]), (2, [40, 120]), (0, [30, 60]), (0, [22, 50]), (2, [15, 30])]
        {
            let mut world = World::new(seed);
            world.run(Backend::new(4, 50 * MS), 0.25, quiet_start * SECOND);
            for Reverse((ends, came, _)) in std::mem::take(&mut world.working) {
                world.auto.end(Sample { latency: ends - came, failed: None }, world.now);
            }
            for clients in pools {
                let slowdown = slowdown_of_a_pool(&mut world, clients);
                assert!(slowdown <= 2.2, "{seed}, {quiet_start} s, {clients} clients: {slowdown}");
            }
        }
    }
}

#[test]
fn the_end_of_one_long_stream_changes_little() {
    for seed in SEEDS {
        let (backend, mut world) = (Backend::new(20, 12 * MS), World::new(seed));
        world.auto.begin();
        world.assert_copes(backend, 5 * SECOND, 5 * SECOND);
        world.auto.end(Sample { latency: 600 * SECOND, failed: Some(false) }, world.now);
        world.assert_copes(backend, 2 * SECOND, 5 * SECOND);
    }
}
