//! Ten modest tenants beside some that flood, under each way of sharing the backend.

use std::{sync::Arc, time::Duration};

use super::{
    Front, OFFERED, Rig, SERVICE, WORKERS,
    backend::{Backend, DEAR_TENANT, Gate},
    load::{self, Answer},
    p99,
    plot::{Chart, svg},
    queueing::Queues,
    save_plot,
};

const CAPACITY: f64 = WORKERS as f64 / SERVICE.as_secs_f64();
const MODEST: usize = 10;
const FLOODS: [usize; 3] = [1, 16, 100];
/// Figures are taken over the rest of a run.
const SETTLING: Duration = Duration::from_secs(5);
const LENGTH: Duration = Duration::from_secs(20);
/// The baselines are told the lowest even concurrency that keeps the backend busy.
const SEATS: usize = 18;

/// A name, the proxy's limits, and what stands behind the proxy.
type Way = (&'static str, &'static str, fn() -> Gate);

const WAYS: [Way; 4] = [
    ("first come", "", || Gate::Queues(Queues::new(SEATS, 1, 1, 50))),
    (
        "caps",
        "{name: each, key: header.x-tenant, concurrency: 4}, {name: all, concurrency: 18}",
        || Gate::None,
    ),
    // Kubernetes's queues hold 50 by default, which here would be a wait of eight seconds.
    ("shuffle sharding", "", || Gate::Queues(Queues::new(SEATS, 64, 8, 4))),
    FAIR,
];
const FAIR: Way =
    ("fair_by", "{name: l, concurrency: auto, fair_by: header.x-tenant}", || Gate::None);

struct Figures {
    /// Of the modest tenants' requests.
    served: f64,
    p99: Option<Duration>,
    /// The share of the backend's capacity that went to answers which came in time.
    busy: f64,
}

impl Figures {
    fn slowdown(&self, unloaded: Duration) -> Option<f64> {
        self.p99.map(|p99| p99.div_duration_f64(unloaded))
    }
}

/// Sends each tenant's requests at random times, at its rate. Returns who sent what after settling, and the answers to those.
fn offer(
    front: Front,
    limit: &str,
    gate: Gate,
    rates: &[(usize, f64)],
) -> (Vec<usize>, Vec<Answer>) {
    let (mut random, mut schedule) = (fastrand::Rng::with_seed(1), Vec::new());
    for &(tenant, rate) in rates {
        let times =
            (0..(rate * LENGTH.as_secs_f64()) as usize).map(|_| LENGTH.mul_f64(random.f64()));
        schedule.extend(times.map(|due| (due, tenant)));
    }
    schedule.sort_unstable();
    let sent =
        schedule.iter().filter(|(due, _)| *due >= SETTLING).map(|(_, tenant)| *tenant).collect();
    let backend = Arc::new(Backend::new(gate));
    backend.set_workers(WORKERS);
    let rig = Rig::start(front, limit, &backend);
    (sent, rig.runtime.block_on(load::offer(rig.port, schedule)))
}

fn measure(front: Front, (_, limit, gate): Way, floods: usize) -> Figures {
    // A modest tenant asks for half of an equal share, and the floods make up the rest of the load.
    let modest_rate = CAPACITY / (MODEST + floods.max(1)) as f64 / 2.0;
    let flood_rate = (OFFERED - MODEST as f64 * modest_rate) / floods as f64;
    let rates: Vec<_> = (0..MODEST + floods)
        .map(|tenant| (tenant, if tenant < MODEST { modest_rate } else { flood_rate }))
        .collect();
    let (sent, answers) = offer(front, limit, gate(), &rates);
    let modest = answers.iter().filter(|answer| answer.tenant < MODEST && answer.due >= SETTLING);
    let latencies: Vec<_> = modest.map(|answer| answer.latency).collect();
    let in_period = answers.iter().filter(|answer| (SETTLING..LENGTH).contains(&answer.at)).count();
    Figures {
        served: latencies.len() as f64
            / sent.iter().filter(|tenant| **tenant < MODEST).count() as f64,
        p99: p99(latencies),
        busy: in_period as f64 / (LENGTH - SETTLING).as_secs_f64() / CAPACITY,
    }
}

/// Three tenants that always have requests waiting, with weights of 1, 2 and 5. The first one's take 100 times as long.
fn shares(concurrency: &str) {
    let (dear, weights) = (DEAR_TENANT, [1.0, 2.0, 5.0]);
    let overrides = [1, 2].map(|nth| {
        format!("{{match: {{header.x-tenant: '{}'}}, weight: {}}}", dear + nth, weights[nth])
    });
    let limit = format!(
        "{{name: l, concurrency: {concurrency}, fair_by: header.x-tenant, overrides: [{}]}}",
        overrides.join(", ")
    );
    let backend = Arc::new(Backend::new(Gate::None));
    backend.set_workers(WORKERS);
    let rig = Rig::start(Front::Proxy, &limit, &backend);
    let served = rig.runtime.block_on(load::keep_busy(
        rig.port,
        &[dear, dear + 1, dear + 2],
        SETTLING..3 * LENGTH,
    ));
    let work: Vec<_> = (dear..)
        .zip(served)
        .map(|(tenant, count)| count as f64 * Backend::service_time(tenant).as_secs_f64())
        .collect();
    let shares: Vec<_> =
        work.iter().map(|one| format!("{:.1}%", 100.0 * one / work.iter().sum::<f64>())).collect();
    println!(
        "With `concurrency: {concurrency}`, weights of 12.5%, 25% and 62.5% got {}",
        shares.join(", ")
    );
}

/// Prints the heading, and returns the p99 of an unloaded backend.
fn begin_table() -> Duration {
    let unloaded = measure(Front::Proxy, ("", "", || Gate::None), 0).p99.expect("answers");
    println!(
        "{OFFERED} requests a second, to {WORKERS} workers that take {SERVICE:?}; unloaded p99 {unloaded:.0?}"
    );
    println!(
        "The modest tenants' share served and p99 over unloaded, and how busy the backend is, with {FLOODS:?} floods"
    );
    unloaded
}

fn measure_row(name: &str, front: Front, way: Way, unloaded: Duration) -> [Figures; 3] {
    let row = FLOODS.map(|floods| measure(front, way, floods));
    let cell = |one: &Figures| {
        let slowdown = one.slowdown(unloaded).unwrap_or(f64::NAN);
        format!("{:>6.1}% {slowdown:>5.1}x {:>4.0}%", 100.0 * one.served, 100.0 * one.busy)
    };
    println!("{name:<17}{}", row.each_ref().map(cell).join("  |"));
    row
}

pub(super) fn behind_each(fronts: &[Front]) {
    let unloaded = begin_table();
    for &front in fronts {
        measure_row(&format!("{front:?}"), front, FAIR, unloaded);
    }
}

pub(crate) fn run() {
    let unloaded = begin_table();
    let rows = WAYS.map(|way| measure_row(way.0, Front::Proxy, way, unloaded));
    let chart = |title, most, figure: &dyn Fn(&Figures) -> Option<f64>| {
        let line = |row: &[Figures; 3]| {
            (0..row.len()).filter_map(|at| Some((at as f64, figure(&row[at])?))).collect()
        };
        Chart { title, most, lines: rows.iter().map(line).collect() }
    };
    let charts = [
        chart("The modest tenants' requests that were served, in %", 100.0, &|one| {
            Some(100.0 * one.served)
        }),
        chart("Their 99th percentile, over that of an unloaded backend", 20.0, &|one| {
            one.slowdown(unloaded)
        }),
        chart("How busy the backend was, in %", 100.0, &|one| Some(100.0 * one.busy)),
    ];
    let ticks: Vec<_> = FLOODS
        .iter()
        .enumerate()
        .map(|(at, floods)| (at as f64, format!("{floods} flooding")))
        .collect();
    save_plot("fairness.svg", svg(&WAYS.map(|way| way.0), &charts, &ticks, None));
    ["16", "auto"].into_iter().for_each(shares);
}
