//! Four times a backend's capacity through the real proxy, under each way of limiting it.

mod backend;
mod capacity;
mod fairness;
mod gradient2;
mod load;
mod plot;
mod queueing;

use std::{
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use tidegate_testkit::{free_port, wait_until};
use tokio::runtime::Runtime;

use backend::Backend;
pub(crate) use capacity::run as capacity;
pub(crate) use fairness::run as fairness;

const SERVICE: Duration = Duration::from_millis(40);
const WORKERS: usize = 16;
const OFFERED: f64 = 4.0 * WORKERS as f64 / SERVICE.as_secs_f64();

/// The proxy in front of a backend, and the runtime that the backend and the clients share.
struct Rig {
    runtime: Runtime,
    port: u16,
    proxy: Child,
    _folder: tempfile::TempDir,
}

impl Rig {
    fn start(limit: &str, backend: &Arc<Backend>) -> Self {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        let upstream = runtime.block_on(backend.clone().listen());
        let (folder, port) = (tempfile::tempdir().expect("a folder"), free_port());
        let policy = folder.path().join("policy.yaml");
        std::fs::write(&policy, format!("limits: [{limit}]")).expect("a policy file");
        let mut command =
            Command::new(std::env::current_exe().expect("our own path").with_file_name("tidegate"));
        command.arg("serve").arg(policy);
        command.args(
            "--grpc off --admin off --state off --refusal-log off --listen 0 --threads 1"
                .split(' '),
        );
        command.args(["--proxy", &port.to_string(), "--upstream", &format!("http://{upstream}")]);
        let proxy =
            command.stderr(Stdio::null()).spawn().expect("`cargo build --release` has been run");
        let rig = Self { runtime, port, proxy, _folder: folder };
        wait_until("the proxy", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        rig
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _ = self.proxy.kill().and_then(|()| self.proxy.wait());
    }
}

fn p99(mut latencies: Vec<Duration>) -> Option<Duration> {
    latencies.sort_unstable();
    latencies.get(latencies.len() * 99 / 100).copied()
}

fn save_plot(name: &str, svg: String) {
    let path = std::env::current_exe().expect("our own path").with_file_name(name);
    std::fs::write(&path, svg).expect("a plot");
    println!("The plot is in {}", path.display());
}
