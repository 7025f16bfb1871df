//! One client's overload, while the backend's capacity halves and returns.

use std::{sync::Arc, time::Duration};

use super::{
    Front, OFFERED, Rig, SERVICE, WORKERS,
    backend::{Backend, Gate},
    load::{self, Answer, TIMEOUT},
    p99,
    plot::{Chart, svg},
    save_plot,
};

/// The backend's workers in each phase: its capacity halves, and returns.
const PHASES: [usize; 3] = [WORKERS, WORKERS / 2, WORKERS];
const PHASE_SECONDS: usize = 20;
/// Figures are taken over the rest of each phase.
const SETTLING_SECONDS: usize = 10;
const AUTO: &str = "{name: l, concurrency: auto}";

/// One run, second by second.
struct Run {
    name: String,
    /// The latencies of the requests served in each second, in order.
    seconds: Vec<Vec<Duration>>,
}

impl Run {
    /// Requests served a second, and their 99th percentile.
    fn over(&self, seconds: std::ops::Range<usize>) -> (f64, Option<Duration>) {
        let latencies = self.seconds[seconds.clone()].concat();
        (latencies.len() as f64 / seconds.len() as f64, p99(latencies))
    }
}

fn measure(
    (name, front): (&str, Front),
    limit: &str,
    gradient2: bool,
    offered: f64,
    phases: &[usize],
    seconds_each: usize,
) -> Run {
    let backend = Arc::new(Backend::new(if gradient2 {
        Gate::Gradient2(Default::default())
    } else {
        Gate::None
    }));
    let rig = Rig::start(front, limit, &backend);
    let change_capacity = async {
        for &workers in phases {
            backend.set_workers(workers);
            tokio::time::sleep(Duration::from_secs(seconds_each as u64)).await;
        }
    };
    let mut seconds = vec![Vec::new(); phases.len() * seconds_each];
    let due = |nth| (Duration::from_secs_f64(f64::from(nth) / offered), 0);
    let schedule = (0..(offered * seconds.len() as f64) as u32).map(due).collect();
    let (answers, ()) = rig
        .runtime
        .block_on(async { tokio::join!(load::offer(rig.port, schedule), change_capacity) });
    for Answer { at, latency, .. } in answers {
        seconds.get_mut(at.as_secs() as usize).into_iter().for_each(|second| second.push(latency));
    }
    Run { name: name.to_owned(), seconds }
}

fn unloaded_p99() -> Duration {
    let run = measure(("", Front::Proxy), "", false, OFFERED / 40.0, &[WORKERS], 4);
    run.over(1..4).1.expect("answers")
}

fn capacity(workers: usize) -> f64 {
    workers as f64 / SERVICE.as_secs_f64()
}

fn print(runs: &[Run], unloaded: Duration) {
    println!(
        "Share of capacity served and p99 over unloaded, from {SETTLING_SECONDS} s after: the start, halving, returning"
    );
    for run in runs {
        print!("{:<12}", run.name);
        for (phase, workers) in PHASES.into_iter().enumerate() {
            let (served, p99) =
                run.over(phase * PHASE_SECONDS + SETTLING_SECONDS..(phase + 1) * PHASE_SECONDS);
            let slowdown =
                p99.map_or("-".to_owned(), |p99| format!("{:.1}x", p99.div_duration_f64(unloaded)));
            print!(" {:>6.0}% {slowdown:>6}", 100.0 * served / capacity(workers));
        }
        println!();
    }
}

pub(super) fn behind_each(fronts: &[Front]) {
    let auto = |&front| {
        measure((&format!("{front:?}"), front), AUTO, false, OFFERED, &PHASES, PHASE_SECONDS)
    };
    print(&fronts.iter().map(auto).collect::<Vec<_>>(), unloaded_p99());
}

pub(crate) fn run() {
    let unloaded = unloaded_p99();
    println!(
        "{OFFERED} requests a second through the proxy, to {WORKERS} workers that take {SERVICE:?}; unloaded p99 {unloaded:.0?}"
    );
    let fixed = |most: usize, phases: &[usize], seconds| {
        let (name, limit) =
            (format!("fixed at {most}"), format!("{{name: l, concurrency: {most}}}"));
        measure((&name, Front::Proxy), &limit, false, OFFERED, phases, seconds)
    };
    // Tuned as a person would: the lowest that keeps the healthy backend busy.
    let is_enough =
        |most: &usize| fixed(*most, &[WORKERS], 3).over(1..3).0 >= 0.98 * capacity(WORKERS);
    let tuned = (WORKERS..2 * WORKERS).step_by(2).find(is_enough).unwrap_or(2 * WORKERS);

    let in_phases = |name, limit, gradient2| {
        measure((name, Front::Proxy), limit, gradient2, OFFERED, &PHASES, PHASE_SECONDS)
    };
    let runs = [
        in_phases("no limit", "", false),
        fixed(tuned, &PHASES, PHASE_SECONDS),
        in_phases("Gradient2", "", true),
        in_phases("auto", AUTO, false),
    ];
    print(&runs, unloaded);
    save_plot("overload.svg", plot(&runs));
}

fn plot(runs: &[Run]) -> String {
    let seconds = PHASES.len() * PHASE_SECONDS;
    let chart = |title, most, figure: fn((f64, Option<Duration>)) -> Option<f64>| {
        let line = |run: &Run| {
            (0..seconds)
                .filter_map(|second| {
                    Some((second as f64 + 0.5, figure(run.over(second..second + 1))?))
                })
                .collect()
        };
        Chart { title, most, lines: runs.iter().map(line).collect() }
    };
    let charts = [
        chart("Requests served a second, within the client's timeout", 500.0, |(served, _)| {
            Some(served)
        }),
        chart("Their 99th percentile, in ms", TIMEOUT.as_millis() as f64 / 2.0, |(_, p99)| {
            Some(p99?.as_secs_f64() * 1e3)
        }),
    ];
    let ticks: Vec<_> =
        (0..=seconds).step_by(10).map(|second| (second as f64, format!("{second} s"))).collect();
    let band = (PHASE_SECONDS as f64..2.0 * PHASE_SECONDS as f64, "half the capacity");
    svg(&runs.iter().map(|run| &*run.name).collect::<Vec<_>>(), &charts, &ticks, Some(band))
}
