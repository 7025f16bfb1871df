//! The configurations under `deploy/`, in the real gateways. Only their ports are changed.

mod completions;
mod reports;
mod shipped;
mod tokens;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tidegate_testkit::free_port;

use crate::support::{Backend, Server, Wire, repository, status};
use shipped::Gateway;

const POLICY: &str = "
deny: {path: /secret}
allow: {path: /health}
attributes:
  account: {from: header.x-api-key, table: {c: acme}}
backend_headers: account
limits:
  - {name: login, match: {path: /login, method: POST, host: 127.0.0.1}, key: ip, rate: 3/h}
  - {name: per-key, match: {path: /data}, key: header.x-api-key, rate: 1/h}
";

/// How the gateways differ.
struct Expected {
    tells_the_allowed: bool,
    tells_the_backend: bool,
    denies_with: u16,
    when_down: u16,
}

const USUAL: Expected =
    Expected { tells_the_allowed: true, tells_the_backend: true, denies_with: 403, when_down: 200 };

async fn enforces_the_policy(start: shipped::Start, expected: Expected) {
    let (mut server, app) = (Server::serving(POLICY, "").await, Backend::start().await);
    let gateway = start(&[&server], &app.url).ready().await;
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
        let answer =
            login().header(name, forged).send().await.ok().map(|answer| answer.status().as_u16());
        // Envoy takes the last for a broken request, and closes the connection.
        let is_broken = name == "connection" && matches!(answer, Some(400) | None);
        assert!(answer == Some(429) || is_broken, "{name}: {answer:?}");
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
    if expected.tells_the_backend {
        tells_the_backend_the_account(&gateway).await;
    }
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

async fn tells_the_backend_the_account(gateway: &Gateway) {
    for (key, account) in [("c", json!("acme")), ("unknown", Value::Null)] {
        let request = || gateway.request("GET", "/who").header("x-api-key", key);
        let response = request().send().await.unwrap();
        assert!(!response.headers().keys().any(|name| name.as_str().contains("tidegate")));
        assert_eq!(
            response.json::<Value>().await.unwrap()["headers"]["x-tidegate-account"],
            account
        );
        let response = request().header("connection", "x-tidegate-account").send().await.unwrap();
        let seen = response.json::<Value>().await.unwrap();
        assert_eq!(seen["headers"]["x-tidegate-account"], account, "named in `Connection`");
        for name in ["x-tidegate-account", "x_tidegate_account"] {
            let response = request().header(name, "forged").send().await.unwrap();
            assert!([200, 400].contains(&response.status().as_u16()), "{name}: {response:?}");
            assert!(!response.text().await.unwrap().contains("forged"), "{name}");
        }
    }
}

#[tokio::test]
async fn the_shipped_config_works_in_envoy() {
    enforces_the_policy(Gateway::envoy, USUAL).await;
}

#[tokio::test]
async fn the_rate_limit_filter_works_in_envoy() {
    enforces_the_policy(
        Gateway::envoy_rate_limit,
        Expected { denies_with: 429, tells_the_backend: false, ..USUAL },
    )
    .await;
}

#[tokio::test]
async fn the_shipped_config_works_in_haproxy() {
    enforces_the_policy(Gateway::haproxy, USUAL).await;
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
    let gateway = Gateway::caddy(&[&server], &format!("http://127.0.0.1:{}", free_port()));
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
    let gateway = Gateway::envoy(&[&server], &app.url);
    let edge = Gateway::nginx(&[&server], &gateway.url);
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
