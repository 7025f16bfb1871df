//! Tickets and reports: what is lost, late or malformed, and what differs between the gateways.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tidegate_testkit::Redis;
use tokio::net::UdpSocket;

use super::shipped::{Gateway, Start};
use crate::support::{Backend, Folder, Server, Wire, client, eventually, status};

const ONE_AT_ONCE: &str = "limits: [{name: l, except: {path: /health}, concurrency: 1, hold: 1h}]";

fn ask(server: &Server, route: &str, request_id: &str) -> reqwest::RequestBuilder {
    server.get(route).header("x-forwarded-uri", "/").header("x-tidegate-request", request_id)
}

async fn ticket(server: &Server, request_id: &str) -> String {
    let response = ask(server, "/v1/start", request_id).send().await.unwrap();
    response.headers()["x-tidegate-ticket"].to_str().unwrap().to_owned()
}

async fn report(server: &Server, line: &[u8]) {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    socket.send_to(line, server.api.trim_start_matches("http://")).await.unwrap();
}

async fn counts(server: &Server, series: &str) {
    eventually(series, async || server.metrics().await.contains(&format!("tidegate_{series}\n")))
        .await;
}

#[tokio::test]
async fn a_gateway_that_reports_nothing_takes_no_permit_and_is_pointed_out() {
    let policy =
        "limits: [{name: l, concurrency: 1}, {name: m, rate: 9/h, settle_from: header.x-cost}]";
    let server = Server::serving(policy, "").await;
    for route in ["/v1/auth", "/v1/auth-nginx", "/v1/auth/../start"] {
        let mut wire = Wire::send(
            &server.api,
            &format!(
                "GET {route} HTTP/1.1\nhost: a\nx-forwarded-uri: /\nx-tidegate-request: a\n\n"
            ),
        )
        .await;
        let answer = wire.read_until("\r\n\r\n").await;
        assert!(answer.contains("200 OK") && !answer.contains("ticket"), "{answer}");
    }
    for limit in ["l", "m"] {
        counts(&server, &format!("skipped_total{{limit=\"{limit}\",reason=\"no_outcome\"}} 3"))
            .await;
    }
    // This gateway is not set to report the header.
    report(&server, format!("ticket={} status=200", ticket(&server, "b").await).as_bytes()).await;
    counts(&server, "skipped_total{limit=\"m\",reason=\"no_outcome\"} 4").await;
}

#[tokio::test]
async fn a_lost_report_costs_its_permit_until_the_hold_has_passed() {
    let server = Server::serving("limits: [{name: l, concurrency: 1, hold: 2s}]", "").await;
    ticket(&server, "a").await;
    assert_eq!(status(ask(&server, "/v1/start", "b")).await, 503);
    counts(&server, "tickets_total{end=\"lapsed\"} 1").await;
    assert_eq!(status(ask(&server, "/v1/start", "c")).await, 200);
}

#[tokio::test]
async fn what_is_malformed_is_dropped_and_counted() {
    let server = Server::serving(ONE_AT_ONCE, "").await;
    for line in [&b""[..], b"\xff\x00", b"ticket=12 status=200", &[b'='; 20_000]] {
        report(&server, line).await;
    }
    report(&server, format!("ticket={} status=200", "0".repeat(32)).as_bytes()).await;
    counts(&server, "reports_total{result=\"malformed\"} 4").await;
    counts(&server, "reports_total{result=\"unknown_ticket\"} 1").await;
    for frame in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"\0\0\0\x02\x01\0"] {
        let mut wire = Wire::send(server.spoe.trim_start_matches("spop://"), "").await;
        wire.write_bytes(frame).await;
        assert_eq!(wire.read_until("anything").await, "");
    }
    counts(&server, "spoe_malformed_frames_total 2").await;
}

#[tokio::test]
async fn on_redis_a_request_is_abandoned_at_any_node_before_or_after_its_check() {
    let redis = Redis::start();
    let flags = format!("--redis {} --redis-timeout 10s", redis.url());
    let servers =
        [Server::serving(ONE_AT_ONCE, &flags).await, Server::serving(ONE_AT_ONCE, &flags).await];
    let is_free = async || servers[0].check(json!({"peek": true})).await.0 == 200;
    for (nth, hearer) in servers.iter().enumerate() {
        report(hearer, format!("ticket=- request=early{nth}").as_bytes()).await;
        counts(hearer, "reports_total{result=\"accepted\"} 1").await;
        ticket(&servers[0], &format!("early{nth}")).await;
        assert!(is_free().await);

        let first = ticket(&servers[0], &format!("late{nth}")).await;
        assert_eq!(
            ticket(&servers[0], &format!("late{nth}")).await,
            first,
            "it is asked about twice"
        );
        assert!(!is_free().await);
        report(hearer, format!("ticket=- request=late{nth}").as_bytes()).await;
        eventually("the permit", is_free).await;
    }
}

#[tokio::test]
async fn on_redis_a_report_outlasts_an_outage() {
    let redis = Redis::start();
    let mut server =
        Server::serving(ONE_AT_ONCE, &format!("--redis {} --redis-timeout 500ms", redis.url()))
            .await;
    let line = format!("ticket={} status=200", ticket(&server, "a").await);
    redis.freeze(true);
    report(&server, line.as_bytes()).await;
    server.logs("on_store_error is in force").await;
    redis.freeze(false);
    counts(&server, "reports_total{result=\"accepted\"} 1").await;
    assert_eq!(server.check(json!({"peek": true})).await.0, 200);
}

async fn both_servers_hear_their_reports_during_a_restart(store: &str) {
    const TWO_AT_ONCE: &str = "limits: [{name: l, concurrency: 2, hold: 1h}]";
    let port = tidegate_testkit::free_port();
    let flags = format!("{store} --reports {port}");
    let finish = async |ticket: String| {
        let line = format!("ticket={ticket} status=200");
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        socket.send_to(line.as_bytes(), ("127.0.0.1", port)).await.unwrap();
    };
    let mut old = Server::serving(TWO_AT_ONCE, &flags).await;
    finish(ticket(&old, "a").await).await;
    counts(&old, "reports_total{result=\"accepted\"} 1").await;
    let running = ticket(&old, "b").await;
    old.signal(Signal::SIGTERM);
    old.logs("draining").await;

    let mut new = Server::serving(TWO_AT_ONCE, &flags).await;
    // The new server asks for copies a moment after it starts, so this report is repeated until one arrives.
    let line = ticket(&new, "c").await;
    eventually("a copy", async || {
        finish(line.clone()).await;
        new.metrics().await.contains("tickets_total{end=\"finished\"} 1")
    })
    .await;
    finish(running).await;
    assert_eq!(old.exit_code().await, Some(0));
    new.logs("reports is on udp:").await;
    finish(ticket(&new, "d").await).await;
    counts(&new, "tickets_total{end=\"finished\"} 2").await;
    eventually("both permits", async || new.check(json!({"peek": true})).await.1["remaining"] == 1)
        .await;
}

#[tokio::test]
async fn reports_are_heard_during_a_restart() {
    both_servers_hear_their_reports_during_a_restart("").await;
}

#[tokio::test]
async fn on_redis_reports_are_heard_during_a_restart() {
    let redis = Redis::start();
    let folder = Folder::with(&[]);
    let store = format!(
        "--redis {} --redis-timeout 10s --state {}",
        redis.url(),
        folder.path("state").display()
    );
    both_servers_hear_their_reports_during_a_restart(&store).await;
}

#[tokio::test]
async fn a_check_that_its_gateway_gives_up_on_stays_charged() {
    let policy = "limits:
  - {name: pace, rate: 2/min, burst: 1, max_wait: 1h}
  - {name: quota, rate: 9/year}";
    let server = Server::serving(policy, "").await;
    let left =
        async || server.check(json!({"peek": true})).await.1["limits"][1]["remaining"].clone();
    ticket(&server, "a").await;
    let before = left().await;
    let waiting =
        Wire::send(&server.api, "GET /v1/start HTTP/1.1\nhost: a\nx-forwarded-uri: /\n\n").await;
    eventually("the charge", async || left().await != before).await;
    waiting.reset();
    // A refund would be made as soon as the server has seen the reset.
    tokio::time::sleep(Duration::from_millis(300)).await;
    assert_ne!(left().await, before);
}

#[tokio::test]
async fn a_quiet_stream_keeps_its_permit_past_the_idle_timeout_in_envoy() {
    let server = Server::serving(ONE_AT_ONCE, "--idle-timeout 1500ms").await;
    let app = Backend::start().await;
    let gateway = Gateway::envoy(&[&server], &app.url).ready().await;
    let mut stream = Wire::send(&gateway.url, "GET /stream HTTP/1.1\nhost: a\n\n").await;
    stream.read_until("first").await;
    tokio::time::sleep(Duration::from_millis(3_500)).await;
    assert_eq!(status(gateway.request("GET", "/")).await, 503);
}

#[tokio::test]
async fn a_request_that_would_outwait_its_gateway_is_refused() {
    let server = Server::serving("limits: [{name: l, concurrency: 1, max_wait: 1h}]", "").await;
    ticket(&server, "a").await;
    assert_eq!(
        status(ask(&server, "/v1/start", "b").header("x-tidegate-timeout", "200ms")).await,
        503
    );
}

#[tokio::test]
async fn the_access_log_keeps_its_lines_and_a_redirect_takes_one_permit_in_nginx() {
    let (server, app) = (Server::serving(ONE_AT_ONCE, "").await, Backend::start().await);
    let gateway = Gateway::nginx_with(&[&server], &app.url, |config| {
        config.replace(
            "error_page 403 =",
            "proxy_intercept_errors on; error_page 404 = /moved; error_page 403 =",
        )
    });
    let response = gateway.request("GET", "/status/404").send().await.unwrap();
    assert_eq!(response.json::<Value>().await.unwrap()["target"], "/moved");
    counts(&server, "tickets_total{end=\"finished\"} 1").await;
    counts(&server, "in_flight{limit=\"l\"} 0").await;
    let log = std::fs::read_to_string(gateway.folder.path("access.log")).unwrap();
    assert!(log.contains("\"GET /status/404 HTTP/1.1\" 200") && !log.contains("ticket"), "{log}");
}

const REFUSING: &str = "limits:
  - {name: cached, match: {path: /cached}, rate: 0/s, fallback: {status: 200, body: cached}}
  - {name: closed, match: {path: /closed}, rate: 0/s}";

async fn sends_the_fallback(start: Start) {
    let (server, app) = (Server::serving(REFUSING, "").await, Backend::start().await);
    let gateway = start(&[&server], &app.url).ready().await;
    let response = gateway.request("GET", "/cached").send().await.unwrap();
    assert_eq!((response.status().as_u16(), &*response.text().await.unwrap()), (200, "cached"));
}

#[tokio::test]
async fn a_fallback_is_sent_in_envoy() {
    sends_the_fallback(Gateway::envoy).await;
}

#[tokio::test]
async fn a_fallback_is_sent_in_haproxy() {
    sends_the_fallback(Gateway::haproxy).await;
}

async fn tells_a_grpc_client(start: Start, client: reqwest::ClientBuilder) {
    let (server, app) = (Server::serving(REFUSING, "").await, Backend::start().await);
    let gateway = start(&[&server], &app.url).ready().await;
    let call = client.build().unwrap().post(format!("{}/closed", gateway.url));
    let response = call.header("content-type", "application/grpc").send().await.unwrap();
    assert_eq!(response.headers()["grpc-status"], "8");
}

#[tokio::test]
async fn a_grpc_client_gets_a_grpc_error_in_envoy() {
    tells_a_grpc_client(Gateway::envoy, client().http2_prior_knowledge()).await;
}

#[tokio::test]
async fn a_grpc_error_is_left_to_kong() {
    tells_a_grpc_client(Gateway::kong_plugin, client()).await;
}

async fn needs_the_token(start: Start, refusal: u16) {
    let (server, app) =
        (Server::serving(REFUSING, "--token 0123456789abcdef").await, Backend::start().await);
    let gateway = start(&[&server], &app.url);
    assert_eq!(
        status(gateway.request("GET", "/closed").header("x-tidegate-token", "0123456789abcdef"))
            .await,
        refusal
    );
}

#[tokio::test]
async fn a_client_cannot_give_the_token_in_haproxy() {
    needs_the_token(Gateway::haproxy, 401).await;
}

#[tokio::test]
async fn without_the_token_nothing_is_decided_in_envoy() {
    needs_the_token(Gateway::envoy, 200).await;
}
