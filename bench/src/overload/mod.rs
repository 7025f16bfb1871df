//! Four times a backend's capacity through the real proxy or a gateway, under each way of limiting it.

mod backend;
mod capacity;
mod fairness;
mod gateways;
mod gradient2;
mod load;
mod plot;
mod queueing;
mod rig;

use std::time::Duration;

pub(crate) use capacity::run as capacity;
pub(crate) use fairness::run as fairness;
pub(crate) use gateways::run as gateways;
use rig::{Front, Rig};

const SERVICE: Duration = Duration::from_millis(40);
const WORKERS: usize = 16;
const OFFERED: f64 = 4.0 * WORKERS as f64 / SERVICE.as_secs_f64();

fn p99(mut latencies: Vec<Duration>) -> Option<Duration> {
    latencies.sort_unstable();
    latencies.get(latencies.len() * 99 / 100).copied()
}

fn save_plot(name: &str, svg: String) {
    let path = std::env::current_exe().expect("our own path").with_file_name(name);
    std::fs::write(&path, svg).expect("a plot");
    println!("The plot is in {}", path.display());
}
