//! Logs that the real gateways wrote.

use std::process::Stdio;

use serde_json::json;
use tidegate_testkit::{Program, free_port};

use super::report;
use crate::support::{Folder, client, eventually, start_nginx};

const POLICY: &str = "
limits:
  - {name: route, match: {method: POST, path: /login, query.next: a b}, key: [ip, header.user-agent], rate: 2/h}
  - {name: running, match: {path: /login, host: 127.0.0.1}, concurrency: 100}";

/// Sends five logins, and expects each of the logs to tell of them.
async fn replays(start: impl FnOnce(&Folder, u16) -> Program, logs: &[(&str, bool)]) {
    let (folder, port) = (Folder::with(&[("p.yaml", POLICY)]), free_port());
    let _gateway = start(&folder, port);
    let client = client().user_agent("an 'odd' agent").build().unwrap();
    let is_routed = async || {
        client.get(format!("http://127.0.0.1:{port}")).send().await.unwrap().status() != 404
    };
    eventually("its routes", is_routed).await;
    for _ in 0..5 {
        client.post(format!("http://127.0.0.1:{port}/Login?next=a%20b")).send().await.unwrap();
    }
    for (log, has_durations) in logs {
        let written = || std::fs::read_to_string(folder.path(log)).unwrap_or_default();
        eventually(log, async || {
            written().lines().filter(|line| line.contains("Login")).count() >= 5
        })
        .await;
        let report = report(&folder, &format!("p.yaml {log}")).await;
        assert_eq!(
            (&report["limits"][0]["requests"], &report["refused"]),
            (&json!(5), &json!(3)),
            "{}\n{report}",
            written()
        );
        let client = &report["limits"][0]["top_clients"][0]["client"];
        // Envoy logs the machine's own address for a peer on loopback.
        let client = client.as_str().unwrap();
        assert!(
            client.starts_with("ip=") && client.ends_with(", header.user-agent=an 'odd' agent"),
            "{client}"
        );
        assert_eq!(report["limits"][1]["not_exercised"].is_null(), *has_durations, "{report}");
    }
}

#[tokio::test]
async fn what_was_logged_in_nginx() {
    let http = |port| {
        format!(
            r#"log_format lines escape=json '{{"time":"$time_iso8601","remote_addr":"$remote_addr","method":"$request_method",'
                '"uri":"$uri","args":"$args","host":"$host","status":$status,"request_time":$request_time,'
                '"http_user_agent":"$http_user_agent"}}';
            server {{ listen 127.0.0.1:{port}; access_log plain combined; access_log json lines; return 200; }}"#
        )
    };
    replays(
        |folder, port| start_nginx(folder, "", &http(port), port),
        &[("plain", false), ("json", true)],
    )
    .await;
}

#[tokio::test]
async fn what_was_logged_in_caddy() {
    let start = |folder: &Folder, port| {
        let site = format!(
            "http://127.0.0.1:{port} {{\nbind 127.0.0.1\nlog {{\noutput file json\n}}\nrespond 200\n}}"
        );
        folder.write("Caddyfile", &format!("{{\nadmin off\n}}\n{site}"));
        let mut command = Program::command("caddy");
        command.env_clear().env("HOME", folder.path("")).args(["run", "--config", "Caddyfile"]);
        Program::start(command.current_dir(folder.path("")).stderr(Stdio::null()), port)
    };
    replays(start, &[("json", true)]).await;
}

#[tokio::test]
async fn what_was_logged_in_traefik() {
    for format in ["json", "common"] {
        let start = |folder: &Folder, port| {
            folder.write(
                "routes.yaml",
                "http: {routers: {all: {rule: PathPrefix(`/`), service: noop@internal}}}",
            );
            let mut command = Program::command("traefik");
            command.args([
                "--global.checkNewVersion=false",
                "--providers.file.filename=routes.yaml",
                "--accessLog.filePath=log",
                "--accessLog.addInternals=true",
                "--accessLog.fields.headers.defaultMode=keep",
            ]);
            command.args([
                format!("--entryPoints.web.address=127.0.0.1:{port}"),
                format!("--accessLog.format={format}"),
            ]);
            Program::start(command.current_dir(folder.path("")).stdout(Stdio::null()), port)
        };
        replays(start, &[("log", format == "json")]).await;
    }
}

#[tokio::test]
async fn what_was_logged_in_envoy() {
    let start = |folder: &Folder, port| {
        let typed = |kind: &str| format!("type.googleapis.com/envoy.extensions.{kind}");
        let manager = json!({
            "@type": typed("filters.network.http_connection_manager.v3.HttpConnectionManager"),
            "stat_prefix": "in",
            "use_remote_address": true,
            "access_log": [{"name": "file", "typed_config": {"@type": typed("access_loggers.file.v3.FileAccessLog"), "path": folder.path("log")}}],
            "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [{"match": {"prefix": "/"}, "direct_response": {"status": 200}}]}]},
            "http_filters": [{"name": "router", "typed_config": {"@type": typed("filters.http.router.v3.Router")}}],
        });

        let listener = json!({
            "address": {"socket_address": {"address": "127.0.0.1", "port_value": port}},
            "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
        });
        folder.write(
            "envoy.json",
            &json!({"static_resources": {"listeners": [listener]}}).to_string(),
        );
        let mut command = Program::command("envoy");
        command.args(
            "--concurrency 1 --disable-hot-restart --file-flush-interval-msec 20 -l critical -c"
                .split(' '),
        );
        Program::start(command.arg(folder.path("envoy.json")), port)
    };
    replays(start, &[("log", true)]).await;
}
