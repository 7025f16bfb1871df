//! Past each stated limit comes a quick, clear refusal, and the server goes on.

use std::{process::Stdio, time::Duration};

use serde_json::json;
use tokio::process::Command;

use crate::support::{Folder, Server, Wire, eventually, soon, status};

const POLICY: &str = "limits: [{name: l, key: user, rate: 1000/s}]";

/// Runs the binary under these `ulimit`s.
fn confined(folder: &Folder, limits: &str, arguments: &str) -> Command {
    let limits: String = limits.split(',').map(|limit| format!("ulimit {limit}; ")).collect();
    let mut command = Command::new("/bin/sh");
    command.args([
        "-ec",
        &format!("{limits}exec \"$0\" {arguments}"),
        env!("CARGO_BIN_EXE_tidegate"),
    ]);
    // The allocator would otherwise reserve more than the cap at once.
    command
        .env_clear()
        .env("MIMALLOC_ARENA_RESERVE", "32M")
        .env("XDG_STATE_HOME", folder.path("state"));
    command.current_dir(folder.path("")).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// One gibibyte, and twenty seconds of an unoptimised build's time.
const CAPPED: &str = "-d 1048576,-t 20";

#[tokio::test]
async fn a_file_past_a_limit_is_refused_within_a_cap_on_memory_and_time() {
    let laughs: String = (1..30)
        .map(|nth| format!("  - &a{nth} {{match: [*m, *m], overrides: [*a{0}, *a{0}]}}\n", nth - 1))
        .collect();
    let wide = format!("deny: [{{a: &v [{}]}}, {}]", "x,".repeat(2_000), "{a: *v},".repeat(2_000));
    let chain: String =
        (1..=30).map(|nth| format!("a{nth}: {{from: [a{0}, a{0}, a{0}]}},", nth - 1)).collect();
    let routes: String = (0..5_000).map(|nth| format!("'/{nth}/{{i}}',")).collect();
    for (command, text, words) in [
        ("check", format!("limits: []\n#{}", "x".repeat(16 << 20)), "larger than 16 MiB"),
        ("check", format!("deny: {}", "[".repeat(100_000)), "error"),
        (
            "check",
            format!("deny: &m {{a: b}}\nlimits:\n  - &a0 {{name: a, rate: 1/s}}\n{laughs}"),
            "error",
        ),
        ("check", wide, "too large or too complex"),
        (
            "check",
            format!("deny: [{}]", r"{a: {regex: '\w{2000}'}},".repeat(500)),
            "too much memory",
        ),
        (
            "check",
            format!("attributes: {{{chain}}}\ndeny: [{{a30: v}}, {{}}]"),
            "holds for every request",
        ),
        (
            "check",
            format!(
                "limits: [{{name: l, match: {{path: [{routes}]}}, key: [{}]}}]",
                "path.i,".repeat(5_000)
            ),
            "error",
        ),
        ("import nginx", "a {".repeat(100_000), "nest too deep"),
        ("suggest", "x".repeat(20 << 20), "longer than 256 KiB"),
    ] {
        let folder = Folder::with(&[("file", &text)]);
        let output = confined(&folder, CAPPED, &format!("{command} file")).output().await.unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && said.contains(words) && said.len() < 20_000,
            "{words}: {:?} {said:.600}",
            output.status
        );
    }
}

#[tokio::test]
async fn one_matcher_can_be_used_by_a_thousand_limits() {
    let limits: String =
        (0..1_000).map(|nth| format!("- {{name: l{nth}, except: *staff, rate: 1/s}}\n")).collect();
    let folder =
        Folder::with(&[("file", &format!("allow: &staff {{ip: 10.0.0.0/8}}\nlimits:\n{limits}"))]);
    assert!(folder.output("check file").await.contains("1000 limits"));
}

async fn capped_server(limits: &str, flags: &str) -> Server {
    let folder = Folder::with(&[("policy.yaml", POLICY)]);
    let command = confined(&folder, limits, &format!("serve policy.yaml --threads 1 {flags}"));
    Server::spawn(folder, command).await
}

async fn is_well(server: &Server) -> bool {
    server
        .post("/v1/check", "{}")
        .timeout(Duration::from_secs(2))
        .send()
        .await
        .is_ok_and(|response| response.status() == 200)
}

#[tokio::test]
async fn a_request_past_a_limit_is_refused_within_a_cap_on_memory_and_time() {
    let server = capped_server(CAPPED, "").await;
    let attributes: serde_json::Map<_, _> =
        (0..257).map(|nth| (format!("a{nth}"), json!(1))).collect();
    let descriptors = json!({"domain": "d", "descriptors": vec![json!({}); 257]});
    for (route, body, words) in [
        ("/v1/check", json!(vec![json!({}); 10_001]).to_string(), "at most 10000 requests"),
        ("/v1/check", json!({"attributes": attributes}).to_string(), "at most 256 attributes"),
        ("/v1/check", format!("{{\"attributes\": {{\"a\": {}", "[".repeat(500_000)), "not JSON"),
        ("/json", descriptors.to_string(), "at most 256 descriptors"),
    ] {
        let response = server.post(route, body).send().await.unwrap();
        assert!(
            response.status() == 400 && response.text().await.unwrap().contains(words),
            "{words}"
        );
    }
    let head = |more: &str| format!("POST /v1/check HTTP/1.1\nhost: a\n{more}\n");
    for (request, answer) in [
        (head("content-length: 1048577\n"), " 413 "),
        (head(&format!("a: {}\n", "a".repeat(140_000))), " 431 "),
        (head(&"a: b\n".repeat(101)), " 431 "),
    ] {
        let mut wire = Wire::send(&server.api, "").await;
        wire.try_write(request.replace('\n', "\r\n").as_bytes()).await;
        assert!(wire.read_until("\r\n").await.contains(answer), "{answer}");
    }

    let mut unfinished = Vec::new();
    let large = || server.post("/v1/check", format!("{{{}}}", " ".repeat(900_000)));
    for _ in 0..70 {
        let mut wire = Wire::send(&server.api, &head("content-length: 1048576\n")).await;
        wire.try_write(&[b' '; 1_000_000]).await;
        unfinished.push(wire);
    }
    eventually("no room", async || {
        large().send().await.map_or(true, |response| response.status() == 503)
    })
    .await;
    let small = crate::support::client()
        .build()
        .unwrap()
        .post(format!("{}/v1/check", server.api))
        .body("{}");
    assert_eq!(status(small).await, 200);
    drop(unfinished);
    eventually("room", async || {
        large().send().await.is_ok_and(|response| response.status() == 200)
    })
    .await;
}

#[tokio::test]
async fn connections_past_the_limit_are_told_so_and_idle_ones_are_closed() {
    let mut server = capped_server(CAPPED, "--max-connections 3 --idle-timeout 2s").await;
    let mut slow = Vec::new();
    for _ in 0..3 {
        slow.push(Wire::send(&server.api, "GET /healthz HTTP/1.1\n").await);
    }
    let answer = Wire::send(&server.api, "").await.read_until("connections.").await;
    assert!(answer.starts_with("HTTP/1.1 503") && answer.contains("retry-after"), "{answer}");
    server.logs("--max-connections").await;
    assert!(
        server.metrics().await.contains("tidegate_tasks"),
        "the other ports have room of their own"
    );
    for mut wire in slow {
        assert_eq!(soon("the close", wire.read_until("HTTP")).await, "");
    }
    eventually("room", async || is_well(&server).await).await;
}

#[tokio::test]
async fn a_connection_is_told_its_limit_on_streams() {
    let server = Server::serving(POLICY, "").await;
    for url in [&server.api, &server.grpc] {
        let socket =
            tokio::net::TcpStream::connect(url.trim_start_matches("http://")).await.unwrap();
        let (sender, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        eventually("its settings", async || sender.current_max_send_streams() == 256).await;
    }
}

#[tokio::test]
async fn running_out_of_file_descriptors_passes() {
    let mut server = capped_server("-n 64", "").await;
    assert_eq!(status(server.get("/healthz")).await, 200);
    let mut held = Vec::new();
    for _ in 0..100 {
        held.push(Wire::send(&server.api, "").await);
    }
    server.logs("cannot accept").await;
    assert!(is_well(&server).await, "a connection that is open is still served");
    server.folder.write("policy.yaml", "limits: [{name: changed, rate: 5/s}]");
    server.logs("reload failed").await;
    drop(held);
    assert!(
        Wire::send(&server.api, "GET /healthz HTTP/1.1\nhost: a\n\n")
            .await
            .read_until("ok")
            .await
            .contains("200 OK")
    );
    eventually("the reload", async || server.check("{}").await.1["limit"] == "changed").await;
}

#[tokio::test]
async fn a_drain_tells_a_busy_client_to_close_instead_of_cutting_it() {
    let mut server = Server::serving(POLICY, "").await;
    let request = "GET /healthz HTTP/1.1\nhost: a\n\n";
    let mut wire = Wire::send(&server.api, request).await;
    wire.read_until("ok\n").await;
    server.signal(nix::sys::signal::Signal::SIGTERM);
    loop {
        wire.write(request).await;
        let answer = wire.read_until("ok\n").await;
        assert!(answer.contains("200 OK"), "{answer}");
        if answer.contains("connection: close") {
            break;
        }
    }
    assert_eq!(server.exit_code().await, Some(0));
}
