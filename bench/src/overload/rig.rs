//! Tidegate in front of the backend, as the proxy or beside a gateway that runs its file from `deploy/`.

use std::{
    path::Path,
    process::{Command, Stdio},
    sync::Arc,
};

use tempfile::TempDir;
use tidegate_testkit::{Program, free_port};
use tokio::runtime::Runtime;

use super::backend::Backend;
use crate::process::{NGINX_FLAGS, folder_with, nginx_folder, tidegate};

/// What the clients connect to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Front {
    Proxy,
    Nginx,
    Envoy,
    Haproxy,
}

pub(super) struct Rig {
    /// The backend and the clients share it.
    pub(super) runtime: Runtime,
    pub(super) port: u16,
    pub(super) tidegate: Program,
    _gateway: Option<(Program, TempDir)>,
    _folder: TempDir,
}

impl Rig {
    pub(super) fn start(front: Front, limit: &str, backend: &Arc<Backend>) -> Self {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        let app = runtime.block_on(backend.clone().listen()).port();
        let folder = folder_with(&[("policy.yaml", &format!("limits: [{limit}]"))]);
        let [proxy, listen, grpc, spoe, public] = [(); 5].map(|()| free_port());
        let arguments = format!(
            "serve policy.yaml --admin off --state off --refusal-log off --threads 1 --listen {listen} \
             --grpc {grpc} --spoe {spoe} --proxy {proxy} --upstream http://127.0.0.1:{app}"
        );
        let mut command = Command::new(tidegate());
        command.args(arguments.split(' ')).current_dir(folder.path()).stderr(Stdio::null());
        let tidegate = Program::start(&mut command, spoe);
        let ports = [(8000, public), (8080, listen), (8081, grpc), (8083, spoe), (3000, app)];
        let gateway = start_gateway(front, &ports, public);
        let port = if gateway.is_some() { public } else { proxy };
        Self { runtime, port, tidegate, _gateway: gateway, _folder: folder }
    }
}

/// A file from `deploy/`, on loopback, with each of its usual ports replaced.
fn shipped(file: &str, ports: &[(u16, u16)]) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(file);
    let text = std::fs::read_to_string(path).expect("a shipped file");
    let text = text
        .replace("0.0.0.0", "127.0.0.1")
        .replace("listen 8000", "listen 127.0.0.1:8000")
        .replace("bind :8000", "bind 127.0.0.1:8000");
    ports.iter().fold(text, |text, (usual, ours)| {
        text.replace(&format!(":{usual}"), &format!(":{ours}"))
            .replace(&format!(": {usual}"), &format!(": {ours}"))
    })
}

fn start_gateway(front: Front, ports: &[(u16, u16)], port: u16) -> Option<(Program, TempDir)> {
    let (name, arguments, folder) = match front {
        Front::Proxy => return None,
        Front::Nginx => {
            ("nginx", NGINX_FLAGS, nginx_folder(&shipped("nginx/tidegate.conf", ports)))
        }
        Front::Envoy => (
            "envoy",
            "--concurrency 1 --disable-hot-restart -l critical -c envoy.yaml",
            folder_with(&[("envoy.yaml", &shipped("envoy/envoy.yaml", ports))]),
        ),
        Front::Haproxy => (
            "haproxy",
            "-db -n 2000 -f haproxy.cfg",
            folder_with(&[
                ("haproxy.cfg", &shipped("haproxy/haproxy.cfg", ports)),
                ("tidegate.spoe", &shipped("haproxy/tidegate.spoe", ports)),
            ]),
        ),
    };
    let mut command = Program::command(name);
    command.args(arguments.split(' ')).current_dir(folder.path());
    Some((Program::start(&mut command, port), folder))
}
