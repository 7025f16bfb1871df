//! The load generator: closed loop for cost and peak rate, open loop for latency.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use tidegate_testkit::Program;
use tokio::task::{JoinSet, LocalSet, spawn_local, yield_now};

use super::callers::Target;
use crate::{measure::Keys, process::cpu_micros};

/// Over gRPC that is 4 connections of 16 streams, and otherwise 64 connections.
const IN_FLIGHT: usize = 64;

fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    LocalSet::new().block_on(&runtime, work)
}

pub(super) struct Cost {
    /// Of the server's CPU time, for each decision.
    pub(super) micros: f64,
    pub(super) calls_a_second: f64,
}

/// Each caller sends its next call as soon as it has an answer.
pub(super) fn closed_loop(server: &Program, target: &Target, keys: Keys, calls: u64) -> Cost {
    block_on(async {
        let (keys, left, mut tasks) =
            (Rc::new(RefCell::new(keys)), Rc::new(Cell::new(calls)), JoinSet::new());
        let callers = target.callers(IN_FLIGHT).await;
        let (before, start) = (cpu_micros(server), Instant::now());
        for mut caller in callers {
            let (keys, left) = (keys.clone(), left.clone());
            tasks.spawn_local(async move {
                while left.replace(left.get().saturating_sub(1)) > 0 {
                    caller.call(&keys).await;
                }
                // Its connection is closed after the clock has stopped.
                caller
            });
        }
        let _callers = tasks.join_all().await;
        let micros = (cpu_micros(server) - before) / (calls * target.decisions_per_call()) as f64;
        Cost { micros, calls_a_second: calls as f64 / start.elapsed().as_secs_f64() }
    })
}

/// Calls are due at random, `rate` a second, whatever the server does, and each is timed from when it was due. So a
/// stall counts for every call that it holds up. Returns p50, p99 and p99.9, in microseconds.
pub(super) fn open_loop(target: &Target, keys: Keys, rate: f64, length: Duration) -> [f64; 3] {
    let mut waits = block_on(async {
        let (keys, idle) =
            (Rc::new(RefCell::new(keys)), Rc::new(RefCell::new(target.callers(IN_FLIGHT).await)));
        let (calls, mut random) =
            ((rate * length.as_secs_f64()) as usize, fastrand::Rng::with_seed(1));
        let (waits, mut due) = (Rc::new(RefCell::new(Vec::with_capacity(calls))), Instant::now());
        for _ in 0..calls {
            due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / rate);
            // A timer is a thousand times too coarse.
            let mut caller = loop {
                if Instant::now() >= due
                    && let Some(caller) = idle.borrow_mut().pop()
                {
                    break caller;
                }
                yield_now().await;
            };
            let (keys, idle, waits) = (keys.clone(), idle.clone(), waits.clone());
            spawn_local(async move {
                caller.call(&keys).await;
                waits.borrow_mut().push(due.elapsed());
                idle.borrow_mut().push(caller);
            });
        }
        while waits.borrow().len() < calls {
            assert!(due.elapsed() < 10 * length, "calls were lost, or answered wrongly");
            yield_now().await;
        }
        waits.take()
    });
    waits.sort_unstable();
    [0.5, 0.99, 0.999].map(|share| waits[(share * waits.len() as f64) as usize].as_secs_f64() * 1e6)
}
