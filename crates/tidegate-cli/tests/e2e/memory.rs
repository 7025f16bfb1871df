//! Whatever clients make the server hold, it stays within the memory that it has, and refuses the rest.

use http::Request;
use serde_json::{Value, json};

use crate::{
    delivery::http2,
    support::{Backend, Server, Wire, eventually, status},
};

const LIMIT_MIB: u64 = 160;
const FLAGS: &str = "--memory-limit 160MiB --threads 2 --refusal-log off";
const QUEUEING: &str = "limits: [{name: l, concurrency: 1, queue: 100000, max_wait: 1h}]";

async fn stays_within_its_memory(server: &Server) {
    assert_eq!(status(server.get("/healthz")).await, 200);
    assert!(server.peak_memory() < LIMIT_MIB, "{} MiB", server.peak_memory());
}

#[tokio::test]
async fn slow_connections_and_waiters_are_turned_away() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let backend = Backend::start().await;
    let large = format!("x-large: {}\r\n", "a".repeat(60_000));
    for rest in ["", "\r\n", &large, &format!("{large}\r\n")] {
        let mut server = Server::proxying(QUEUEING, &backend.url, FLAGS).await;
        let mut wires = Vec::new();
        for _ in 0..5_000 {
            let mut wire = Wire::send(&server.proxy, "").await;
            wire.try_write(format!("GET /held HTTP/1.1\r\nhost: a\r\n{rest}").as_bytes()).await;
            wires.push(wire);
        }
        server.logs("there is no memory for more").await;
        stays_within_its_memory(&server).await;
        let health = Request::get("http://a/healthz").body(()).unwrap();
        let (health, _) = http2(&server.api).await.send_request(health, true).unwrap();
        assert_eq!(health.await.unwrap().status(), 200, "the other ports have a reserve");

        drop(wires);
        let is_served =
            async || server.through_proxy("/").send().await.is_ok_and(|it| it.status() == 200);
        eventually("room again", is_served).await;
    }
}

#[tokio::test]
async fn http2_uploads_that_wait_are_turned_away() {
    let backend = Backend::start().await;
    let server = Server::proxying(QUEUEING, &backend.url, FLAGS).await;
    let (body, mut streams) = (bytes::Bytes::from(vec![b'a'; 1 << 20]), Vec::new());
    for _ in 0..20 {
        let sender = http2(&server.proxy).await;
        for _ in 0..200 {
            let request = Request::post("http://a/held").body(()).unwrap();
            let (response, mut upload) = sender.clone().send_request(request, false).unwrap();
            upload.send_data(body.clone(), true).unwrap();
            streams.push(response);
        }
    }
    let (first_answer, ..) =
        crate::support::soon("a refusal", futures_util::future::select_all(&mut streams)).await;
    assert_eq!(first_answer.unwrap().status(), 503);
    stays_within_its_memory(&server).await;
}

#[tokio::test]
async fn unfinished_tickets_are_refused_and_none_is_given_up() {
    let server =
        Server::serving("limits: [{name: l, key: user, concurrency: 1, hold: 1h}]", FLAGS).await;
    let ask = async |users: std::ops::Range<u32>| {
        let requests: Value = users.map(|user| json!({"attributes": {"user": user}})).collect();
        server.check(requests).await.1[0].take()
    };
    let first = ask(0..1).await;
    let mut next = 1;
    while ask(next..next + 1_000).await["status"] == 200 {
        next += 1_000;
        assert!(next < 100_000);
    }
    assert_eq!(ask(next..next + 1).await["status"], 503);
    assert_eq!(status(server.post("/v1/finish", json!({"ticket": first["ticket"]}))).await, 200);
    stays_within_its_memory(&server).await;
}

#[tokio::test]
async fn idle_connections_make_way_for_new_clients() {
    let backend = Backend::start().await;
    let server = Server::proxying("limits: []", &backend.url, FLAGS).await;
    let large = format!("GET / HTTP/1.1\nhost: a\nx-large: {}\n\n", "a".repeat(50_000));
    let mut idle = Vec::new();
    for _ in 0..300 {
        let mut wire = Wire::send(&server.proxy, &large).await;
        let answer = wire.read_until("\r\n\r\n").await;
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
        if !answer.contains("connection: close") {
            idle.push(wire);
        }
    }
    assert!(idle.len() < 300);
}
