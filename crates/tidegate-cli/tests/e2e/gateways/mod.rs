//! The configurations under `deploy/`, in the real gateways. Only their ports are changed.

mod tokens;

use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tidegate_testkit::{Program, free_port, tool};

use crate::support::{
    Backend, Folder, Server, Wire, client, eventually, repository, start_nginx, status,
};

const POLICY: &str = "
deny: {path: /secret}
allow: {path: /health}
limits:
  - {name: login, match: {path: /login, method: POST, host: 127.0.0.1}, key: ip, rate: 3/h}
  - {name: per-key, match: {path: /data}, key: header.x-api-key, rate: 1/h}
";

struct Gateway {
    url: String,
    _program: Program,
    _folder: Folder,
}

fn port_of(url: &str) -> &str {
    url.rsplit(':').next().unwrap()
}

/// A shipped file, to listen on loopback and reach these servers.
fn shipped(file: &str, port: u16, server: &Server, app: &str) -> String {
    let text = std::fs::read_to_string(repository().join("deploy").join(file)).unwrap();
    let ports =
        [("8080", port_of(&server.api)), ("8081", port_of(&server.grpc)), ("3000", port_of(app))];
    let text = text
        .replace("0.0.0.0", "127.0.0.1")
        .replace("listen 8000", "listen 127.0.0.1:8000")
        .replace("\":8000", "\"127.0.0.1:8000");
    let port = port.to_string();
    let numbers = regex::Regex::new(r"\b(8000|8080|8081|3000)\b").unwrap();
    let new = |old: &regex::Captures<'_>| {
        ports.iter().find(|(known, _)| *known == &old[0]).map_or(&*port, |(_, new)| new)
    };
    numbers.replace_all(&text, new).into_owned()
}

impl Gateway {
    fn start(start: impl FnOnce(&Folder, u16) -> Program) -> Self {
        let (folder, port) = (Folder::with(&[]), free_port());
        Self {
            url: format!("http://127.0.0.1:{port}"),
            _program: start(&folder, port),
            _folder: folder,
        }
    }

    fn envoy(server: &Server, app: &str) -> Self {
        Self::envoy_with(server, app, |config| config)
    }

    fn envoy_with(server: &Server, app: &str, edit: impl FnOnce(String) -> String) -> Self {
        Self::start(|folder, port| {
            folder.write("envoy.yaml", &edit(shipped("envoy/envoy.yaml", port, server, app)));
            let mut command = Program::command("envoy");
            command.args(["--concurrency", "1", "--disable-hot-restart", "-l", "critical", "-c"]);
            Program::start(command.arg(folder.path("envoy.yaml")), port)
        })
    }

    fn nginx(server: &Server, app: &str) -> Self {
        Self::start(|folder, port| {
            start_nginx(folder, "", &shipped("nginx/tidegate.conf", port, server, app), port)
        })
    }

    fn traefik(server: &Server, app: &str) -> Self {
        Self::start(|folder, port| {
            for file in ["traefik.yaml", "routes.yaml"] {
                folder.write(file, &shipped(&format!("traefik/{file}"), port, server, app));
            }
            let mut command = Program::command("traefik");
            command.args(["--configFile", "traefik.yaml"]).stdout(Stdio::null());
            Program::start(command.current_dir(folder.path("")), port)
        })
    }

    fn caddy(server: &Server, app: &str) -> Self {
        Self::start(|folder, port| {
            let alone = "{\nadmin off\ndefault_bind 127.0.0.1\nlog {\nlevel fatal\n}\n}\n";
            folder.write(
                "Caddyfile",
                &(alone.to_owned() + &shipped("caddy/Caddyfile", port, server, app)),
            );
            let mut command = Program::command("caddy");
            command.env_clear().env("HOME", folder.path("")).args(["run", "--config", "Caddyfile"]);
            Program::start(command.current_dir(folder.path("")), port)
        })
    }

    fn kong_plugin(server: &Server, app: &str) -> Self {
        Self::start(|folder, port| {
            folder.write("kong.lua", include_str!("kong.lua"));
            for file in ["tidegate/handler.lua", "tidegate/schema.lua"] {
                folder.write(file, &shipped(&format!("kong/{file}"), port, server, app));
            }
            let modules = ["ndk_http_module", "ngx_http_lua_module"]
                .map(|name| format!("load_module {}/{name}.so;", tool("nginx/modules").display()));
            let http = format!(
                "lua_package_path '$prefix/?.lua;;';
                init_by_lua_block {{ require('kong') }}
                server {{ listen 127.0.0.1:{port}; location / {{
                    access_by_lua_block {{ require('tidegate.handler'):access(require('kong')) }}
                    proxy_pass {app};
                }} }}"
            );
            start_nginx(folder, &modules.concat(), &http, port)
        })
    }

    fn request(&self, method: &str, target: &str) -> reqwest::RequestBuilder {
        client().build().unwrap().request(method.parse().unwrap(), format!("{}{target}", self.url))
    }

    async fn ready(self) -> Self {
        eventually("the gateway's routes", async || {
            status(self.request("GET", "/health")).await == 200
        })
        .await;
        self
    }
}

/// How the gateways differ.
struct Expected {
    tells_the_allowed: bool,
    denies_with: u16,
    when_down: u16,
}

const USUAL: Expected = Expected { tells_the_allowed: true, denies_with: 403, when_down: 200 };

async fn enforces_the_policy(start: fn(&Server, &str) -> Gateway, expected: Expected) {
    let (mut server, app) = (Server::serving(POLICY, "").await, Backend::start().await);
    let gateway = start(&server, &app.url).ready().await;
    let login = || gateway.request("POST", "/login?next=1").body("user=ann");

    for remaining in ["2", "1", "0"] {
        let response = login().send().await.unwrap();
        assert_eq!(response.status(), 200);
        if expected.tells_the_allowed {
            assert_eq!(response.headers()["x-ratelimit-remaining"], remaining);
            assert_eq!(response.headers()["ratelimit-policy"], "\"login\";q=3;w=3600");
        }
        let seen: Value = response.json().await.unwrap();
        assert_eq!((&seen["target"], &seen["body"]), (&json!("/login?next=1"), &json!("user=ann")));
    }
    let reached = app.requests();
    let refusal = login().send().await.unwrap();
    assert_eq!(refusal.status(), 429);
    let header = |name: &str| refusal.headers()[name].to_str().unwrap();
    assert!((1_100..=1_200).contains(&header("retry-after").parse().unwrap()));
    assert!(header("ratelimit").starts_with("\"login\";r=0;t="));
    assert_eq!((header("x-ratelimit-limit"), header("x-ratelimit-remaining")), ("3", "0"));
    assert_eq!(header("content-type"), "application/json");
    assert_eq!(refusal.json::<Value>().await.unwrap()["error"], "Too Many Requests");

    for (name, forged) in [
        ("x-forwarded-for", "198.51.100.7"),
        ("x-forwarded-for", "not an address"),
        ("x-real-ip", "198.51.100.7"),
        ("x-envoy-external-address", "198.51.100.7"),
        ("x-forwarded-uri", "/health"),
        ("x-forwarded-method", "GET"),
        ("x-forwarded-host", "other.example"),
        ("connection", "x-forwarded-uri, x-forwarded-for, x-forwarded-method, x-forwarded-host"),
    ] {
        let answer = status(login().header(name, forged)).await;
        assert!(answer == 429 || name == "connection" && answer == 400, "{name}: {answer}");
    }
    // Nor can a client make the check itself fail, and pass that way.
    let many: String = (0..150).map(|nth| format!("x-{nth}: {}\r\n", "a".repeat(150))).collect();
    let large: String = (0..20).map(|nth| format!("x-{nth}: {}\r\n", "a".repeat(7_000))).collect();
    for odd in [
        &b"x-api-key: \xff\xfe\r\n"[..],
        b"x-api-key: a\x01b\r\n",
        b"x(y: 1\r\n",
        many.as_bytes(),
        large.as_bytes(),
    ]
    .repeat(5)
    {
        let mut wire = Wire::send(&gateway.url, "").await;
        let start = b"POST /login HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: 0\r\n";
        wire.write_bytes(&[start, odd, b"\r\n"].concat()).await;
        let answer = wire.read_until("\r\n").await;
        assert!(!answer.contains("200 OK"), "{}: {answer}", odd[..8].escape_ascii());
    }
    assert_eq!(app.requests(), reached);

    let data = |key| status(gateway.request("GET", "/data").header("x-api-key", key));
    assert_eq!([data("a").await, data("a").await, data("b").await], [200, 429, 200]);
    let twice = gateway
        .request("GET", "/data")
        .header("x-api-key", "new")
        .header("x-api-key", "a")
        .send()
        .await
        .unwrap();
    assert!(
        twice.status() == 429
            || twice.json::<Value>().await.unwrap()["headers"]["x-api-key"] != "a"
    );
    assert_eq!(status(gateway.request("GET", "/secret")).await, expected.denies_with);
    let unlimited = gateway.request("GET", "/health").send().await.unwrap();
    assert!(!unlimited.headers().keys().any(|name| name.as_str().contains("ratelimit")));

    server.signal(Signal::SIGKILL);
    server.exit_code().await;
    let unchecked = login().send().await.unwrap();
    assert_eq!(unchecked.status(), expected.when_down);
    if expected.when_down == 200 {
        assert_eq!(unchecked.json::<Value>().await.unwrap()["body"], "user=ann");
    }
}

#[tokio::test]
async fn the_shipped_config_works_in_envoy() {
    enforces_the_policy(Gateway::envoy, Expected { denies_with: 429, ..USUAL }).await;
}

#[tokio::test]
async fn the_shipped_config_works_in_nginx() {
    enforces_the_policy(Gateway::nginx, USUAL).await;
}

#[tokio::test]
async fn the_shipped_config_works_in_traefik() {
    enforces_the_policy(
        Gateway::traefik,
        Expected { tells_the_allowed: false, when_down: 500, ..USUAL },
    )
    .await;
}

#[tokio::test]
async fn the_shipped_config_works_in_caddy() {
    enforces_the_policy(Gateway::caddy, USUAL).await;
}

#[tokio::test]
async fn an_app_that_is_down_is_still_a_502_in_caddy() {
    let server = Server::serving(POLICY, "").await;
    let gateway = Gateway::caddy(&server, &format!("http://127.0.0.1:{}", free_port()));
    assert_eq!(status(gateway.request("POST", "/login")).await, 502);
}

#[tokio::test]
async fn the_kong_plugin_works_in_nginx() {
    enforces_the_policy(Gateway::kong_plugin, USUAL).await;
}

#[tokio::test]
async fn each_layer_charges_only_its_own_limit_in_nginx_and_in_envoy() {
    let policy = std::fs::read_to_string(repository().join("deploy/layered/policy.yaml")).unwrap();
    let (server, app) =
        (Server::serving(&policy.replace("/min", "/365day"), "").await, Backend::start().await);
    let gateway = Gateway::envoy(&server, &app.url);
    let edge = Gateway::nginx(&server, &gateway.url);
    let response =
        edge.request("GET", "/orders").header("x-api-key", "k-bob").send().await.unwrap();
    assert_eq!(response.status(), 200);
    let standings = response.headers().get_all("ratelimit").iter();
    let mut standings: Vec<_> =
        standings.map(|one| one.to_str().unwrap().split(";t=").next().unwrap()).collect();
    standings.sort();
    assert_eq!(standings, ["\"edge\";r=599", "\"per-user\";r=99"]);

    let (_, answer) = server
        .check(json!({"attributes": {"domain": "orders", "rpc": "Export", "user": "bob"}}))
        .await;
    assert_eq!(
        (answer["limits"].as_array().unwrap().len(), &answer["limit"]),
        (1, &json!("exports"))
    );
}
