//! The overload and the floods again, behind each gateway, and what it costs Tidegate to hear how requests end.

use std::{sync::Arc, time::Duration};

use super::{
    Front, Rig,
    backend::{Backend, Gate},
    capacity, fairness, load,
};
use crate::process::{cpu_micros, threads_cpu_micros};

const FRONTS: [Front; 4] = [Front::Proxy, Front::Nginx, Front::Envoy, Front::Haproxy];

/// Tidegate's CPU time for each request in µs, and the part of that which went to reading reports.
fn cost(front: Front, limit: &str) -> (f64, f64) {
    // A backend with no workers answers at once.
    let rig = Rig::start(front, limit, &Arc::new(Backend::new(Gate::None)));
    let spent = || (cpu_micros(&rig.tidegate), threads_cpu_micros(&rig.tidegate, "datagrams"));
    let before = spent();
    let period = Duration::ZERO..Duration::from_secs(3);
    let served = rig.runtime.block_on(load::keep_busy(rig.port, &[0, 1, 2], period));
    let (after, served) = (spent(), served.iter().sum::<usize>() as f64);
    ((after.0 - before.0) / served, (after.1 - before.1) / served)
}

pub(crate) fn run() {
    println!(
        "Tidegate's µs of CPU time for a request: with a rate; with a permit; of that, for its report"
    );
    for front in FRONTS {
        let (rate, _) = cost(front, "{name: l, key: header.x-tenant, rate: 1000000/s}");
        let (permit, report) = cost(front, "{name: l, key: header.x-tenant, concurrency: 1000}");
        println!("{:<12} {rate:>6.1} {permit:>6.1} {report:>6.1}", format!("{front:?}"));
    }
    capacity::behind_each(&FRONTS);
    fairness::behind_each(&FRONTS);
}
