//! The gRPC port itself: framing, guards, health and reflection.

use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};

use nix::sys::signal::Signal;
use prost::Message;
use serde_json::{Value, json};
use tidegate_testkit::{Program, free_port};
use tonic::{Code, Status};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{Envoy, channel, descriptor, request};
use crate::support::{Folder, Server, client, eventually};

const POLICY: &str = "limits: [{name: per-user, key: user, rate: 3/h}]";
const METHOD: &str = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";

pub(super) fn framed(request: &RateLimitRequest) -> Vec<u8> {
    [&[0][..], &(request.encoded_len() as u32).to_be_bytes(), &request.encode_to_vec()].concat()
}

pub(super) fn call(body: Vec<u8>) -> http::Request<Vec<u8>> {
    let call = http::Request::post(format!("/{METHOD}")).header("content-type", "application/grpc");
    call.body(body).unwrap()
}

pub(super) async fn exchange(
    server: &Server,
    call: http::Request<Vec<u8>>,
) -> Result<RateLimitResponse, Code> {
    let (head, body) = call.into_parts();
    let client = client().http2_prior_knowledge().build().unwrap();
    let sent = client.post(format!("{}{}", server.grpc, head.uri)).headers(head.headers).body(body);
    let response = sent.send().await.unwrap();
    match Status::from_header_map(response.headers()) {
        Some(status) => Err(status.code()),
        None => Ok(RateLimitResponse::decode(&response.bytes().await.unwrap()[5..]).unwrap()),
    }
}

#[tokio::test]
async fn a_malformed_or_oversized_message_is_an_error_and_charges_nothing() {
    let server = Server::serving(POLICY, "").await;
    let with = |more: Vec<_>| framed(&request([vec![descriptor("user=ann")], more].concat()));
    let (good, mut unitless) = (with(Vec::new()), descriptor("user=bob"));
    unitless.limit = Some(Default::default());
    let mut garbled = with(vec![descriptor("user=bob")]);
    garbled[good.len() + 1] = 0x7F;
    for (body, code) in [
        (Vec::new(), Code::InvalidArgument),
        (good[..good.len() - 1].to_vec(), Code::InvalidArgument),
        (good.repeat(2), Code::InvalidArgument),
        (garbled, Code::InvalidArgument),
        ([&[1], &good[1..]].concat(), Code::Unimplemented),
        ([&[0, 255, 255, 255, 255], &good[5..]].concat(), Code::ResourceExhausted),
        (with(vec![descriptor(&format!("user={}", "a".repeat(1 << 20)))]), Code::ResourceExhausted),
        (with(vec![descriptor("a=b"); 256]), Code::InvalidArgument),
        (with(vec![descriptor(&["a=b"; 257].join(" "))]), Code::InvalidArgument),
        (with(vec![unitless]), Code::InvalidArgument),
        (framed(&request([])), Code::InvalidArgument),
        (
            framed(&RateLimitRequest {
                domain: String::new(),
                ..request([descriptor("user=ann")])
            }),
            Code::InvalidArgument,
        ),
    ] {
        let start = body[..body.len().min(40)].escape_ascii().to_string();
        assert_eq!(exchange(&server, call(body)).await.map(drop), Err(code), "{start}");
    }
    // Many windows' worth, on one connection.
    let envoy = Envoy::of(&server).await;
    for _ in 0..12 {
        assert_eq!(envoy.ask(&format!("other={}", "a".repeat(300_000))).await, "ok: ok");
    }
    assert_eq!(envoy.ask("user=ann").await, "ok: ok 2");
}

#[tokio::test]
async fn grpcurl_finds_the_service_by_reflection_and_calls_it() {
    let server = Server::serving(POLICY, "").await;
    let grpcurl = |data: &str, words: &str| {
        let mut command = Program::command("grpcurl");
        command.args(["-plaintext", "-d", data, server.grpc.trim_start_matches("http://"), words]);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    assert!(grpcurl("", "list").contains("envoy.service.ratelimit.v3.RateLimitService"));
    assert!(grpcurl("", "grpc.health.v1.Health/Check").contains("\"SERVING\""));
    let call = r#"{"domain": "api", "descriptors": [{"entries": [{"key": "user", "value": "ann"}], "hits_addend": 2}]}"#;
    let first: Value = serde_json::from_str(&grpcurl(call, METHOD)).unwrap();
    let limit = json!({"name": "per-user", "requestsPerUnit": 3, "unit": "HOUR"});
    let status = json!({"code": "OK", "currentLimit": limit, "limitRemaining": 1, "durationUntilReset": "2400s"});
    assert_eq!((&first["overallCode"], &first["statuses"]), (&json!("OK"), &json!([status])));
    assert!(grpcurl(call, METHOD).contains(r#""overallCode": "OVER_LIMIT""#));
}

#[tokio::test]
async fn the_port_has_the_same_guard_as_the_api() {
    let server = Server::serving(POLICY, "--token sesame --grpc-bare").await;
    let (envoy, ann) = (Envoy::of(&server).await, || request([descriptor("user=ann")]));
    assert_eq!(envoy.send(ann()).await.unwrap_err().code(), Code::Unauthenticated);
    let mut signed = tonic::Request::new(ann());
    signed.metadata_mut().insert("x-tidegate-token", "sesame".parse().unwrap());
    let response = envoy.send(signed).await.unwrap();
    assert_eq!(
        (response.statuses[0].limit_remaining, response.response_headers_to_add.len()),
        (2, 0)
    );

    let flags = format!("serve policy.yaml --listen 0 --grpc 0.0.0.0:{}", free_port());
    let (code, output) = Folder::with(&[("policy.yaml", POLICY)]).run(&flags).await;
    assert!(code == 2 && output.contains("could spend anyone's quota"), "{output}");
}

#[tokio::test]
async fn a_drain_finishes_calls_and_ends_health_watches() {
    let mut server =
        Server::serving("limits: [{name: a, rate: 1/s, algorithm: leaky_bucket}]", "").await;
    let (envoy, mut health) = (Envoy::of(&server).await, HealthClient::new(channel(&server).await));
    let unknown = health.check(HealthCheckRequest { service: "other".into() }).await;
    assert_eq!(unknown.unwrap_err().code(), Code::NotFound);
    let huge = health.watch(HealthCheckRequest { service: "a".repeat(2_000) }).await;
    assert_eq!(huge.unwrap_err().code(), Code::OutOfRange);
    let mut watch = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);

    envoy.ask("a=1").await;
    let stop = async {
        let is_waiting =
            async || server.check(r#"{"cost": 0}"#).await.1["reset_ms"].as_u64() > Some(1_000);
        eventually("the second call", is_waiting).await;
        server.signal(Signal::SIGTERM);
    };
    assert_eq!(tokio::join!(envoy.ask("a=1"), stop).0, "ok: ok 0");
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    server.logs("INFO stopped").await;
    assert_eq!(server.exit_code().await, Some(0));
}
