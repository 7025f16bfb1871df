//! The reverse proxy.

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use tonic::transport::{Channel, server::TcpIncoming};
use tonic_health::{
    ServingStatus,
    pb::{HealthCheckRequest, health_client::HealthClient},
};

use crate::support::{Backend, Server, Wire, client, soon, status};

pub(crate) const GENEROUS: &str = "limits: [{name: l, key: ip, rate: 100000/day}]";
const TWO_AN_HOUR: &str = "limits: [{name: l, key: ip, rate: 2/h}]";

async fn listener() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// The response's head, and what the backend says it received.
async fn exchange(server: &Server, request: &str) -> (String, Value) {
    let response =
        Wire::send(&server.proxy, request).await.read_until("the end of the connection").await;
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.to_owned(), serde_json::from_str(body).unwrap())
}

#[tokio::test]
async fn the_request_passes_untouched_but_for_its_hop() {
    let backend = Backend::start().await;
    let server = Server::proxying(GENEROUS, &backend.url, "").await;
    let (head, received) = exchange(
        &server,
        "GET /A//b/../%63?q=%20 HTTP/1.1\nHost: api.example\nConnection: close, X-Hop, Upgrade, Host\nX-Hop: 1\n\
         Keep-Alive: timeout=5\nUpgrade: h2c\nProxy-Authorization: secret\nAuthorization: theirs\n\
         X-Forwarded-For: 198.51.100.9\nX-Forwarded-Proto: https\nX-Real-IP: 198.51.100.9\n\
         Transfer-Encoding: chunked\n\n2\nhi\n0\n\n",
    )
    .await;
    assert_eq!(
        (&received["target"], &received["body"]),
        (&json!("/A//b/../%63?q=%20"), &json!("hi"))
    );
    assert_eq!(
        received["headers"],
        json!({
            "host": "api.example", "authorization": "theirs", "transfer-encoding": "chunked",
            "x-forwarded-for": "127.0.0.1", "x-forwarded-host": "api.example", "x-forwarded-proto": "http",
        })
    );
    assert!(head.contains("x-backend: 1") && head.contains("x-ratelimit-limit: 100000"), "{head}");
    assert!(!head.contains("x-backend-hop"), "{head}");
}

#[tokio::test]
async fn a_trusted_proxys_word_is_passed_on_and_the_host_can_be_replaced() {
    let backend = Backend::start().await;
    let server = Server::proxying(
        &format!("trusted_proxies: 127.0.0.1\n{GENEROUS}"),
        &backend.url,
        "--upstream-host inner",
    )
    .await;
    let request = "GET http://outer/ HTTP/1.0\nHost: decoy\nX-Forwarded-For: 192.0.2.1\nX-Forwarded-Proto: https\n\n";
    assert_eq!(
        exchange(&server, request).await.1["headers"],
        json!({"host": "inner", "x-forwarded-for": "192.0.2.1, 127.0.0.1", "x-forwarded-host": "outer", "x-forwarded-proto": "https"})
    );
}

#[tokio::test]
async fn what_is_refused_or_malformed_never_reaches_the_backend() {
    let backend = Backend::start().await;
    let server = Server::proxying(TWO_AN_HOUR, &backend.url, "--threads 1").await;
    for (request, status) in [
        ("GET / HTTP/1.1\nHost: a\nHost: b\n\n", "400"),
        ("GET / HTTP/1.1\nHost: a@b\n\n", "400"),
        ("GET / HTTP/1.1\n\n", "400"),
        ("CONNECT a:1 HTTP/1.1\nHost: a\n\n", "405"),
    ] {
        assert_eq!(&Wire::send(&server.proxy, request).await.read_until("}").await[9..12], status);
    }
    for expected in [200, 200, 429] {
        assert_eq!(status(server.through_proxy("/")).await, expected);
    }
    assert_eq!((backend.requests(), backend.connections()), (2, 1));
}

#[tokio::test]
async fn bodies_stream_both_ways_at_once() {
    let backend = Backend::start().await;
    let server = Server::proxying(GENEROUS, &backend.url, "").await;
    let mut wire =
        Wire::send(&server.proxy, "POST /echo HTTP/1.1\nHost: a\nTransfer-Encoding: chunked\n\n")
            .await;
    for event in ["data: one", "data: two"] {
        wire.write(&format!("9\n{event}\n")).await;
        assert!(wire.read_until(event).await.contains(event));
    }

    let large = vec![7u8; 20 << 20];
    let echoed = server
        .client
        .post(format!("{}/echo", server.proxy))
        .body(large.clone())
        .send()
        .await
        .unwrap();
    assert!(echoed.bytes().await.unwrap() == large);
}

#[tokio::test]
async fn http2_is_carried_to_either_kind_of_backend() {
    let backend = Backend::start().await;
    let http2 = client().http2_prior_knowledge().build().unwrap();
    for (scheme, version) in [("http", "HTTP/1.1"), ("h2c", "HTTP/2.0")] {
        let server = Server::proxying(GENEROUS, &backend.url.replace("http", scheme), "").await;
        let request = http2
            .put(format!("{}/x", server.proxy))
            .header("cookie", "a=1")
            .header("cookie", "b=2");
        let received: Value = request.body("hi").send().await.unwrap().json().await.unwrap();
        assert_eq!(
            [&received["version"], &received["body"], &received["headers"]["cookie"]],
            [version, "hi", "a=1; b=2"]
        );
        assert!(received.to_string().contains(server.proxy.trim_start_matches("http://")));
    }
}

#[tokio::test]
async fn a_websocket_is_charged_once_and_carried() {
    let (listener, url) = listener().await;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (sink, messages) = tokio_tungstenite::accept_async(stream).await.unwrap().split();
            tokio::spawn(messages.forward(sink));
        }
    });
    let server = Server::proxying(TWO_AN_HOUR, &url, "").await;
    let connect = || tokio_tungstenite::connect_async(server.proxy.replace("http", "ws"));
    for remaining in ["1", "0"] {
        let (mut socket, response) = connect().await.unwrap();
        assert_eq!(response.headers()["x-ratelimit-remaining"], remaining);
        for text in ["one", "two", "three"] {
            socket.send(text.into()).await.unwrap();
            assert_eq!(soon("an echo", socket.next()).await.unwrap().unwrap(), text.into());
        }
    }
    assert!(connect().await.unwrap_err().to_string().contains("429"));
}

#[tokio::test]
async fn grpc_calls_and_streams_are_carried_and_refused_in_grpcs_terms() {
    let (listener, url) = listener().await;
    let (reporter, service) = tonic_health::server::health_reporter();
    tokio::spawn(
        tonic::transport::Server::builder()
            .serve_with_incoming(service, TcpIncoming::from(listener)),
    );
    let server = Server::proxying(
        "limits: [{name: l, match: {path: /grpc.health.v1.Health/*}, rate: 3/h}]",
        &url,
        "",
    )
    .await;
    let mut health = HealthClient::new(
        Channel::from_shared(server.proxy.clone()).unwrap().connect().await.unwrap(),
    );
    let about = |service: &str| HealthCheckRequest { service: service.to_owned() };

    assert_eq!(health.check(about("")).await.unwrap().into_inner().status, 1);
    assert_eq!(health.check(about("other")).await.unwrap_err().code(), tonic::Code::NotFound);
    let mut updates = health.watch(about("")).await.unwrap().into_inner();
    assert_eq!(updates.message().await.unwrap().unwrap().status, 1);
    reporter.set_service_status("", ServingStatus::NotServing).await;
    assert_eq!(updates.message().await.unwrap().unwrap().status, 2);

    let refused = health.check(about("")).await.unwrap_err();
    assert_eq!(refused.code(), tonic::Code::ResourceExhausted);
    assert!(refused.metadata().contains_key("grpc-retry-pushback-ms"));
}

#[tokio::test]
async fn a_dead_backend_is_a_502_and_a_silent_one_a_504() {
    // Bound and never listening, so that no other test can be given the port.
    let dead = tokio::net::TcpSocket::new_v4().unwrap();
    dead.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let mut server =
        Server::proxying(GENEROUS, &format!("http://{}", dead.local_addr().unwrap()), "").await;
    let response = server.through_proxy("/").send().await.unwrap();
    assert_eq!(response.status(), 502);
    assert!(!response.text().await.unwrap().contains("127.0.0.1"));
    server.logs("Connection refused").await;

    let backend = Backend::start().await;
    let server = Server::proxying(GENEROUS, &backend.url, "--upstream-timeout 100ms").await;
    assert_eq!(status(server.through_proxy("/held")).await, 504);
    assert_eq!(backend.requests(), 1);
}

#[tokio::test]
async fn a_stream_that_stalls_is_closed() {
    let backend = Backend::start().await;
    let server = Server::proxying(GENEROUS, &backend.url, "--idle-timeout 500ms").await;
    let mut wire = Wire::send(
        &server.proxy,
        "POST /echo HTTP/1.1\nHost: a\nTransfer-Encoding: chunked\n\n2\nhi\n",
    )
    .await;
    assert!(wire.read_until("never sent").await.ends_with("hi\r\n"));
}

#[tokio::test]
async fn a_connection_closed_under_a_request_is_retried_only_if_that_is_harmless() {
    let (listener, url) = listener().await;
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            // Answers one request, and hangs up on the next.
            let mut request = [0; 1_024];
            assert!(stream.read(&mut request).await.unwrap() > 0);
            stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
            let _ = stream.read(&mut request).await;
        }
    });
    let server = Server::proxying(GENEROUS, &url, "--threads 1").await;
    assert_eq!(status(server.through_proxy("/")).await, 204);
    assert_eq!(status(server.through_proxy("/")).await, 204);
    assert_eq!(status(server.client.post(&server.proxy)).await, 502);
}

#[tokio::test]
async fn the_policy_does_not_see_a_header_that_the_backend_would_not() {
    let backend = Backend::start().await;
    let server = Server::proxying(
        "allow: {header.x-dry-run: '*'}\nlimits: [{name: l, rate: 0/s}]",
        &backend.url,
        "",
    )
    .await;
    let dry_run = || server.through_proxy("/").header("x-dry-run", "1");
    assert_eq!(status(dry_run()).await, 200);
    assert_eq!(status(dry_run().header("connection", "x-dry-run")).await, 429);
}

#[tokio::test]
async fn clients_that_stop_reading_do_not_hold_up_others_on_a_shared_connection() {
    let backend = Backend::start().await;
    backend.publish("x".repeat(16 << 20));
    let server =
        Server::proxying(GENEROUS, &backend.url.replace("http", "h2c"), "--threads 1").await;
    let mut stalled = Vec::new();
    for _ in 0..5 {
        stalled.push(server.through_proxy("/document").send().await.unwrap());
    }
    let last = server.through_proxy("/document").send().await.unwrap();
    assert_eq!((last.bytes().await.unwrap().len(), backend.connections()), (16 << 20, 1));
}
