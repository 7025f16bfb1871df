//! Starts each gateway on its file from `deploy/`.

use std::process::Stdio;

use tidegate_testkit::{Program, free_port, tool};

use crate::support::{Folder, Server, client, eventually, repository, start_nginx, status};

/// In front of an app, asking these servers in turn. Reports go to the first.
pub(super) type Start = fn(&[&Server], &str) -> Gateway;

pub(super) struct Gateway {
    pub(super) url: String,
    pub(super) folder: Folder,
    _program: Option<Program>,
}

fn port_of(url: &str) -> &str {
    url.rsplit(':').next().unwrap()
}

/// A shipped file, to listen on loopback and reach these servers.
fn shipped(file: &str, port: u16, servers: &[&Server], app: &str) -> String {
    let text = std::fs::read_to_string(repository().join("deploy").join(file)).unwrap();
    let text = text
        .replace("0.0.0.0", "127.0.0.1")
        .replace("listen 8000", "listen 127.0.0.1:8000")
        .replace("bind :8000", "bind 127.0.0.1:8000")
        .replace("\":8000", "\"127.0.0.1:8000");
    let (port, numbers) =
        (port.to_string(), regex::Regex::new(r"\b(800[01]|808[013]|3000)\b").unwrap());
    let for_server = |line: &str, nth: usize| {
        let new = |old: &regex::Captures<'_>| match &old[0] {
            "8001" => port_of(&servers[nth].proxy),
            "8080" => port_of(&servers[nth].api),
            "8081" => port_of(&servers[nth].grpc),
            "8083" => port_of(&servers[nth].spoe),
            "3000" => port_of(app),
            _ => &port,
        };
        numbers.replace_all(line, new).replace("server tidegate ", &format!("server node{nth} "))
            + "\n"
    };
    let names_a_node = regex::Regex::new(r"^ *(server |- endpoint).*808[013]").unwrap();
    let copies = |line| if names_a_node.is_match(line) { servers.len() } else { 1 };
    text.lines()
        .flat_map(|line| (0..copies(line)).map(move |nth| (line, nth)))
        .map(|(line, nth)| for_server(line, nth))
        .collect()
}

impl Gateway {
    fn start(start: impl FnOnce(&Folder, u16) -> Program) -> Self {
        let (folder, port) = (Folder::with(&[]), free_port());
        Self {
            url: format!("http://127.0.0.1:{port}"),
            _program: Some(start(&folder, port)),
            folder,
        }
    }

    /// Tidegate's own proxy, to compare the others with.
    pub(super) fn none(servers: &[&Server], _: &str) -> Self {
        Self { url: servers[0].proxy.clone(), folder: Folder::with(&[]), _program: None }
    }

    pub(super) fn envoy(servers: &[&Server], app: &str) -> Self {
        Self::envoy_with("envoy.yaml", servers, app, |config| config)
    }

    pub(super) fn envoy_rate_limit(servers: &[&Server], app: &str) -> Self {
        Self::envoy_with("ratelimit.yaml", servers, app, |config| config)
    }

    /// With the settings that Envoy Gateway makes of `envoy-gateway/extension.yaml`.
    pub(super) fn envoy_streamed(servers: &[&Server], app: &str) -> Self {
        Self::envoy_with("envoy.yaml", servers, app, |config| {
            config
                .replace("response_trailer_mode: SEND", "response_body_mode: STREAMED")
                .replace("message_timeout: 1s", "message_timeout: 10s")
                .replace("max_message_timeout: 300s", "")
                .replace("request_attributes: [source.address]", "")
        })
    }

    pub(super) fn envoy_with(
        file: &str,
        servers: &[&Server],
        app: &str,
        edit: impl FnOnce(String) -> String,
    ) -> Self {
        Self::start(|folder, port| {
            folder.write(file, &edit(shipped(&format!("envoy/{file}"), port, servers, app)));
            let mut command = Program::command("envoy");
            command.args(["--concurrency", "1", "--disable-hot-restart", "-l", "critical", "-c"]);
            Program::start(command.arg(folder.path(file)), port)
        })
    }

    pub(super) fn nginx(servers: &[&Server], app: &str) -> Self {
        Self::nginx_with(servers, app, |config| config)
    }

    pub(super) fn nginx_with(
        servers: &[&Server],
        app: &str,
        edit: impl FnOnce(String) -> String,
    ) -> Self {
        Self::start(|folder, port| {
            start_nginx(folder, "", &edit(shipped("nginx/tidegate.conf", port, servers, app)), port)
        })
    }

    pub(super) fn haproxy(servers: &[&Server], app: &str) -> Self {
        Self::start(|folder, port| {
            for file in ["haproxy.cfg", "tidegate.spoe"] {
                folder.write(file, &shipped(&format!("haproxy/{file}"), port, servers, app));
            }
            let mut command = Program::command("haproxy");
            Program::start(
                command.args(["-db", "-n", "500", "-f"]).arg(folder.path("haproxy.cfg")),
                port,
            )
        })
    }

    pub(super) fn traefik(servers: &[&Server], app: &str) -> Self {
        Self::traefik_on("traefik/routes.yaml", servers, app)
    }

    pub(super) fn traefik_chain(servers: &[&Server], app: &str) -> Self {
        Self::traefik_on("traefik/chain.yaml", servers, app)
    }

    fn traefik_on(routes: &str, servers: &[&Server], app: &str) -> Self {
        Self::start(|folder, port| {
            folder.write("traefik.yaml", &shipped("traefik/traefik.yaml", port, servers, app));
            folder.write("routes.yaml", &shipped(routes, port, servers, app));
            let mut command = Program::command("traefik");
            command.args(["--configFile", "traefik.yaml"]).stdout(Stdio::null());
            Program::start(command.current_dir(folder.path("")), port)
        })
    }

    pub(super) fn caddy(servers: &[&Server], app: &str) -> Self {
        Self::caddy_on("caddy/Caddyfile", servers, app)
    }

    pub(super) fn caddy_chain(servers: &[&Server], app: &str) -> Self {
        Self::caddy_on("caddy/chain.Caddyfile", servers, app)
    }

    fn caddy_on(file: &str, servers: &[&Server], app: &str) -> Self {
        Self::start(|folder, port| {
            let alone = "{\nadmin off\ndefault_bind 127.0.0.1\nlog {\nlevel fatal\n}\n}\n";
            folder.write("Caddyfile", &(alone.to_owned() + &shipped(file, port, servers, app)));
            let mut command = Program::command("caddy");
            command.env_clear().env("HOME", folder.path("")).args(["run", "--config", "Caddyfile"]);
            Program::start(command.current_dir(folder.path("")), port)
        })
    }

    pub(super) fn kong_plugin(servers: &[&Server], app: &str) -> Self {
        Self::start(|folder, port| {
            folder.write("kong.lua", include_str!("kong.lua"));
            for file in ["tidegate/handler.lua", "tidegate/schema.lua"] {
                folder.write(file, &shipped(&format!("kong/{file}"), port, servers, app));
            }
            let modules = ["ndk_http_module", "ngx_http_lua_module"]
                .map(|name| format!("load_module {}/{name}.so;", tool("nginx/modules").display()));
            let http = format!(
                "lua_package_path '$prefix/?.lua;;';
                init_by_lua_block {{ require('kong') }}
                server {{ listen 127.0.0.1:{port}; location / {{
                    access_by_lua_block {{ require('tidegate.handler'):access(require('kong')) }}
                    log_by_lua_block {{ require('tidegate.handler'):log(require('kong')) }}
                    proxy_pass {app};
                }} }}"
            );
            start_nginx(folder, &modules.concat(), &http, port)
        })
    }

    pub(super) fn request(&self, method: &str, target: &str) -> reqwest::RequestBuilder {
        client().build().unwrap().request(method.parse().unwrap(), format!("{}{target}", self.url))
    }

    pub(super) async fn ready(self) -> Self {
        eventually("the gateway's routes", async || {
            status(self.request("GET", "/health")).await == 200
        })
        .await;
        self
    }
}
