//! Tidegate's benchmarks. Each runs beside its peer, checks the answers, and prints ratios.

mod engine;

mod layer;
mod limiter;
mod measure;
mod on_redis;
mod overload;
mod polite;
mod process;
mod replay;
mod servers;

use std::{alloc::System, process::ExitCode};

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const BENCHMARKS: &[(&str, fn())] = &[
    ("limiter", limiter::run),
    ("engine", engine::run),
    ("engine-grid", engine::grid),
    ("redis", on_redis::run),
    ("layer", layer::run),
    ("polite", polite::run),
    ("servers", servers::beside_peers),
    ("server-grid", servers::grid),
    ("variations", servers::variations),
    ("replay", replay::run),
    ("overload", overload::capacity),
    ("fairness", overload::fairness),
    ("gateways", overload::gateways),
];

/// These take minutes, and run only when they are named.
const TRIALS: &[(&str, fn())] = &[("flood", servers::flood), ("soak", servers::soak)];

fn main() -> ExitCode {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let names: Vec<&str> = BENCHMARKS.iter().chain(TRIALS).map(|(name, _)| *name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("no benchmark `{unknown}`; there are: {}", names.join(", "));
        return ExitCode::from(2);
    }
    for (name, run) in BENCHMARKS.iter().chain(TRIALS.iter().filter(|_| !wanted.is_empty())) {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            run();
            println!();
        }
    }
    ExitCode::SUCCESS
}
