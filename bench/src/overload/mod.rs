//! Four times a backend's capacity through the real proxy, under each way of limiting it.

mod backend;
mod gradient2;
mod load;
mod plot;

use std::{
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use tidegate_testkit::{free_port, wait_until};

use backend::Backend;
use load::Answer;

const SERVICE: Duration = Duration::from_millis(40);
const WORKERS: usize = 16;
/// The backend's workers in each phase: its capacity halves, and returns.
const PHASES: [usize; 3] = [WORKERS, WORKERS / 2, WORKERS];
const PHASE_SECONDS: usize = 20;
/// Figures are taken over the rest of each phase.
const SETTLING_SECONDS: usize = 10;
const OFFERED: f64 = 4.0 * WORKERS as f64 / SERVICE.as_secs_f64();

/// One run, second by second.
struct Run {
    name: String,
    /// The latencies of the requests served in each second, in order.
    seconds: Vec<Vec<Duration>>,
}

impl Run {
    /// Requests served a second, and their 99th percentile.
    fn over(&self, seconds: std::ops::Range<usize>) -> (f64, Option<Duration>) {
        let mut latencies = self.seconds[seconds.clone()].concat();
        latencies.sort_unstable();
        (
            latencies.len() as f64 / seconds.len() as f64,
            latencies.get(latencies.len() * 99 / 100).copied(),
        )
    }
}

struct Proxy(Child);

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn measure(
    name: &str,
    limit: &str,
    gradient2: bool,
    offered: f64,
    phases: &[usize],
    seconds_each: usize,
) -> Run {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let backend = Arc::new(Backend::new(gradient2));
    let upstream = runtime.block_on(backend.clone().listen());

    let (folder, port) = (tempfile::tempdir().expect("a folder"), free_port());
    let policy = folder.path().join("policy.yaml");
    std::fs::write(&policy, format!("limits: [{limit}]")).expect("a policy file");
    let program = std::env::current_exe().expect("our own path").with_file_name("tidegate");
    let mut command = Command::new(program);
    command.arg("serve").arg(policy).args([
        "--grpc",
        "off",
        "--admin",
        "off",
        "--state",
        "off",
        "--refusal-log",
        "off",
    ]);
    command.args(["--listen", "0", "--threads", "1", "--proxy", &port.to_string()]);
    command.args(["--upstream", &format!("http://{upstream}")]).stderr(Stdio::null());
    let _proxy = Proxy(command.spawn().expect("`cargo build --release` has been run"));
    wait_until("the proxy", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());

    let change_capacity = async {
        for &workers in phases {
            backend.set_workers(workers);
            tokio::time::sleep(Duration::from_secs(seconds_each as u64)).await;
        }
    };
    let mut seconds = vec![Vec::new(); phases.len() * seconds_each];
    let (answers, ()) = runtime.block_on(async {
        tokio::join!(load::offer(port, offered, seconds.len()), change_capacity)
    });
    for Answer { at, latency } in answers {
        seconds.get_mut(at.as_secs() as usize).into_iter().for_each(|second| second.push(latency));
    }
    Run { name: name.to_owned(), seconds }
}

pub(crate) fn run() {
    let unloaded =
        measure("", "", false, OFFERED / 40.0, &[WORKERS], 4).over(1..4).1.expect("answers");
    println!(
        "{OFFERED} requests a second through the proxy, to {WORKERS} workers that take {SERVICE:?}; unloaded p99 {unloaded:.0?}"
    );
    let capacity = |workers: usize| workers as f64 / SERVICE.as_secs_f64();
    let fixed = |most: usize, phases: &[usize], seconds| {
        measure(
            &format!("fixed at {most}"),
            &format!("{{name: l, concurrency: {most}}}"),
            false,
            OFFERED,
            phases,
            seconds,
        )
    };
    // Tuned as a person would: the lowest that keeps the healthy backend busy.
    let is_enough =
        |most: &usize| fixed(*most, &[WORKERS], 3).over(1..3).0 >= 0.98 * capacity(WORKERS);
    let tuned = (WORKERS..2 * WORKERS).step_by(2).find(is_enough).unwrap_or(2 * WORKERS);

    let runs = [
        measure("no limit", "", false, OFFERED, &PHASES, PHASE_SECONDS),
        fixed(tuned, &PHASES, PHASE_SECONDS),
        measure("Gradient2", "", true, OFFERED, &PHASES, PHASE_SECONDS),
        measure("auto", "{name: l, concurrency: auto}", false, OFFERED, &PHASES, PHASE_SECONDS),
    ];
    println!(
        "Share of capacity served and p99 over unloaded, from {SETTLING_SECONDS} s after: the start, halving, returning"
    );
    for run in &runs {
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
    let path = std::env::current_exe().expect("our own path").with_file_name("overload.svg");
    std::fs::write(&path, plot::svg(&runs)).expect("a plot");
    println!("The plot is in {}", path.display());
}
