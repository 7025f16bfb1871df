//! The proxy behind a load balancer: who the client is, and whether its refusal reaches it.

use futures_util::future::join_all;
use serde_json::Value;
use tidegate_testkit::{Program, free_port};

use crate::support::{Backend, Folder, Server, Wire, client, start_nginx, status};

const USED_UP: &str = "limits: [{name: l, rate: 0/s}]";
const PER_ADDRESS: &str = "trusted_proxies: 127.0.0.1\nlimits: [{name: l, key: ip, rate: 1/h}]";

fn start_haproxy(folder: &Folder, port: u16, mode: &str, server: &str) -> Program {
    let timeouts = "timeout connect 30s\ntimeout client 30s\ntimeout server 30s";
    let listener = format!("listen l\nmode {mode}\nbind 127.0.0.1:{port}\n{timeouts}\n");
    folder.write("haproxy.cfg", &format!("global\nmaxconn 200\n{listener}server s {server}\n"));
    Program::start(
        Program::command("haproxy").args(["-db", "-q", "-f"]).arg(folder.path("haproxy.cfg")),
        port,
    )
}

async fn every_upload_is_told_429(url: &str) {
    let client = client().build().unwrap();
    for (size, rounds) in [(5 << 20, 6), (100 << 10, 20)] {
        let body = bytes::Bytes::from(vec![b'a'; size]);
        for _ in 0..rounds {
            let statuses = join_all((0..10).map(|_| status(client.post(url).body(body.clone()))));
            assert_eq!(statuses.await, [429; 10], "{size} bytes");
        }
    }
}

#[tokio::test]
async fn a_refused_upload_gets_its_refusal() {
    let server = Server::proxying(USED_UP, "http://127.0.0.1:1", "").await;
    every_upload_is_told_429(&server.proxy).await;
    // Many clients read nothing until they have sent it all.
    for (head, expected) in [
        ("", "429"),
        ("connection: close\n", "429"),
        ("expect: 100-continue\n", "429"),
        ("x: y\nbad header\n", "400"),
    ] {
        let head = format!("POST / HTTP/1.1\nhost: a\ncontent-length: {}\n{head}\n", 30 << 20);
        let mut wire = Wire::send(&server.proxy, &head).await;
        wire.write_bytes(&vec![b'a'; 30 << 20]).await;
        assert!(
            wire.read_until("\r\n\r\n").await.starts_with(&format!("HTTP/1.1 {expected}")),
            "{head}"
        );
    }
}

#[tokio::test]
async fn a_refused_upload_gets_its_refusal_in_nginx() {
    let server = Server::proxying(USED_UP, "http://127.0.0.1:1", "").await;
    let (folder, port) = (Folder::with(&[]), free_port());
    let config = format!(
        "upstream kept {{ server {}; keepalive 8; }}
        server {{ listen 127.0.0.1:{port}; client_max_body_size 10m; client_body_buffer_size 6m;
            location /plain {{ proxy_pass {}; }}
            location /kept {{ proxy_pass http://kept; proxy_http_version 1.1; proxy_set_header Connection ''; }}
        }}",
        server.proxy.trim_start_matches("http://"),
        server.proxy,
    );
    let _nginx = start_nginx(&folder, "", &config, port);
    for location in ["plain", "kept"] {
        every_upload_is_told_429(&format!("http://127.0.0.1:{port}/{location}")).await;
    }
}

#[tokio::test]
async fn a_refused_upload_gets_its_refusal_in_haproxy() {
    let server = Server::proxying(USED_UP, "http://127.0.0.1:1", "").await;
    for protocol in ["", "proto h2"] {
        let (folder, port) = (Folder::with(&[]), free_port());
        let backend = format!("{} {protocol}", server.proxy.trim_start_matches("http://"));
        let _haproxy = start_haproxy(&folder, port, "http", &backend);
        every_upload_is_told_429(&format!("http://127.0.0.1:{port}/")).await;
    }
}

#[tokio::test]
async fn the_proxy_protocol_names_each_client_in_haproxy() {
    let backend = Backend::start().await;
    for version in ["send-proxy", "send-proxy-v2"] {
        let server = Server::proxying(PER_ADDRESS, &backend.url, "--proxy-protocol").await;
        let (folder, port) = (Folder::with(&[]), free_port());
        let proxy = format!("{} {version}", server.proxy.trim_start_matches("http://"));
        let _haproxy = start_haproxy(&folder, port, "tcp", &proxy);
        for (address, is_http2) in [("127.0.0.2", false), ("127.0.0.3", true)] {
            let from = client().local_address(address.parse::<std::net::IpAddr>().unwrap());
            let from = if is_http2 { from.http2_prior_knowledge() } else { from }.build().unwrap();
            let get = || {
                from.get(format!("http://127.0.0.1:{port}/")).header("x-forwarded-for", "192.0.2.1")
            };
            let seen: Value = get().send().await.unwrap().json().await.unwrap();
            assert_eq!(seen["headers"]["x-forwarded-for"], address);
            assert_eq!(status(get()).await, 429);
        }
    }
}

#[tokio::test]
async fn a_proxy_header_is_required_and_taken_only_from_trusted_proxies() {
    let backend = Backend::start().await;
    let (header, request) = ("PROXY TCP4 192.0.2.1 192.0.2.2 1 2\n", "GET / HTTP/1.1\nhost: a\n\n");
    for (trusted, start, complaint) in [
        ("127.0.0.1", "", "sent no valid PROXY header"),
        ("10.0.0.1", header, "is not in `trusted_proxies`"),
    ] {
        let policy = PER_ADDRESS.replace("127.0.0.1", trusted);
        let mut server = Server::proxying(&policy, &backend.url, "--proxy-protocol").await;
        let mut wire = Wire::send(&server.proxy, &format!("{start}{request}")).await;
        assert_eq!(wire.read_until("HTTP").await, "");
        server.logs(complaint).await;
    }
    let flags = "serve policy.yaml --proxy 0 --upstream http://127.0.0.1:1 --proxy-protocol";
    let (code, said) = Folder::with(&[("policy.yaml", USED_UP)]).run(flags).await;
    assert!(code == 2 && said.contains("the policy lists none"), "{said}");
}

#[tokio::test]
async fn the_operator_is_told_of_a_balancer_that_is_not_trusted() {
    for (header, before) in [("x-forwarded-for", ""), ("forwarded", "for="), ("x-real-ip", "")] {
        let policy = "limits: [{name: l, key: ip, rate: 0/h}]";
        let mut server = Server::proxying(policy, "http://127.0.0.1:1", "").await;
        for client in 1..10 {
            status(server.through_proxy("/").header(header, format!("{before}192.0.2.{client}")))
                .await;
        }
        assert!(server.logs("list it in `trusted_proxies`").await.contains("from 127.0.0.1"));
    }
}
