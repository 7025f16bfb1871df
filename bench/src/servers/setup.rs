//! Starts Tidegate, nginx and Limitador with the same job: a limit for each user that is never reached.

use std::{path::PathBuf, process::Command};

use tempfile::TempDir;
use tidegate_testkit::{Program, free_port, tool};

use super::callers::{Frontend, Target};
use crate::process::{NGINX_FLAGS, folder_with, nginx_folder, pinned, tidegate};

pub(super) const WINDOW: &str = "rate: 100000000/h, algorithm: fixed_window";

pub(super) struct Server {
    pub(super) program: Program,
    /// For HTTP decisions, gRPC and the proxy.
    ports: [u16; 3],
    pub(super) folder: TempDir,
}

pub(super) fn policy(numbers: &str) -> String {
    format!(
        "attributes: {{user: {{from: header.x-user}}}}\nlimits:\n- {{name: per-user, key: user, {numbers}}}\n"
    )
}

impl Server {
    pub(super) fn target(&self, frontend: Frontend) -> Target {
        let nth = match frontend {
            Frontend::Grpc => 1,
            Frontend::Proxy => 2,
            _ => 0,
        };
        Target::new(frontend, self.ports[nth])
    }

    /// With its defaults, metrics and the state file among them. `files` has its `policy.yaml`.
    pub(super) fn tidegate(files: &[(&str, &str)], backend: &Self, flags: &str) -> Self {
        let (folder, ports @ [http, grpc, proxy]) =
            (folder_with(files), [(); 3].map(|()| free_port()));
        let backend = backend.ports[0];
        let arguments = format!(
            "serve policy.yaml --admin 0 --spoe 0 --listen {http} --grpc {grpc} --proxy {proxy} --upstream http://127.0.0.1:{backend} {flags}"
        );
        Self { program: pinned(&tidegate(), &arguments, grpc, folder.path()), ports, folder }
    }

    /// `None` if `LIMITADOR_BIN` is not set.
    pub(super) fn limitador(store: &str) -> Option<Self> {
        let program = PathBuf::from(std::env::var_os("LIMITADOR_BIN")?);
        let limits = "[{namespace: api, max_value: 100000000, seconds: 3600, conditions: [], variables: ['descriptors[0].user']}]";
        let (folder, [http, grpc]) =
            (folder_with(&[("limits.yaml", limits)]), [(); 2].map(|()| free_port()));
        let arguments =
            format!("-b 127.0.0.1 -p {grpc} -B 127.0.0.1 -P {http} limits.yaml {store}");
        let program = pinned(&program, &arguments, grpc, folder.path());
        tidegate_testkit::wait_until("Limitador", || {
            std::net::TcpStream::connect(("127.0.0.1", http)).is_ok()
        });
        Some(Self { program, ports: [http, grpc, 0], folder })
    }

    /// It sends the five headers too, though as constants, since it has no figures to put in them.
    pub(super) fn nginx(backend: &Self) -> Self {
        let ports @ [http, _, proxy] = [(); 3].map(|()| free_port());
        let folder = nginx_folder(&format!(
            r#"access_log off;
            limit_req_zone $http_x_user zone=users:64m rate=100000r/s;
            limit_req zone=users burst=1000000 nodelay;
            add_header X-RateLimit-Limit 100000000;
            add_header X-RateLimit-Remaining 99999999;
            add_header X-RateLimit-Reset 1800000000;
            add_header RateLimit-Policy '"per-user";q=100000000;w=3600';
            add_header RateLimit '"per-user";r=99999999;t=3600';
            upstream app {{ server 127.0.0.1:{}; keepalive 128; keepalive_requests 1000000000; }}
            # `return` would answer before the limit is looked at.
            server {{ listen 127.0.0.1:{http}; location / {{ empty_gif; }} }}
            server {{ listen 127.0.0.1:{proxy}; location / {{
                proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection "";
                proxy_set_header Host $host; proxy_set_header X-Forwarded-Host $host;
                proxy_set_header X-Forwarded-For $remote_addr; proxy_set_header X-Forwarded-Proto $scheme;
            }} }}"#,
            backend.ports[0]
        ));
        Self {
            program: pinned(&tool("nginx/bin/nginx"), NGINX_FLAGS, proxy, folder.path()),
            ports,
            folder,
        }
    }

    /// What the proxies pass requests on to.
    pub(super) fn backend() -> Self {
        let port = free_port();
        let folder = nginx_folder(&format!(
            "access_log off; server {{ listen 127.0.0.1:{port}; return 200 ok; }}"
        ));
        let mut command = Command::new(tool("nginx/bin/nginx"));
        let program =
            Program::start(command.args(NGINX_FLAGS.split(' ')).current_dir(folder.path()), port);
        Self { program, ports: [port; 3], folder }
    }
}
