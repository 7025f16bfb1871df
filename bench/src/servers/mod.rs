//! Benchmarks of servers. Each server has the first core, and the load, Redis and any backend share the second.

mod callers;
mod flood;
mod grid;
mod load;
mod peers;
mod setup;
mod soak;

use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};

pub(crate) fn beside_peers() {
    on_second_core(peers::run);
}

pub(crate) fn grid() {
    on_second_core(grid::run);
}

pub(crate) fn variations() {
    on_second_core(grid::vary);
}

pub(crate) fn flood() {
    on_second_core(flood::run);
}

pub(crate) use soak::run as soak;

fn on_second_core(run: fn()) {
    let pinned = std::thread::spawn(move || {
        let mut cores = CpuSet::new();
        cores.set(1).and_then(|()| sched_setaffinity(Pid::from_raw(0), &cores)).expect("two cores");
        run();
    });
    pinned.join().expect("right answers");
}
