//! Envoy's `ShouldRateLimit`, beside Limitador: the server's CPU time for each decision.

use std::{fs, path::PathBuf};

use bytes::Bytes;
use envoy_types::pb::envoy::{
    extensions::common::ratelimit::v3::{RateLimitDescriptor, rate_limit_descriptor::Entry},
    service::ratelimit::v3::{RateLimitRequest, RateLimitResponse, rate_limit_response::Code},
};
use futures_util::future::join_all;
use prost::Message;
use tidegate_testkit::{Program, Redis, free_port};

use crate::{
    measure::{Keys, medians},
    process::{cpu_micros, pinned, tidegate},
};

const CONNECTIONS: u64 = 4;
const STREAMS: u64 = 16;
const KEYS: u64 = 10_000;
const CALLS_A_STREAM: u64 = 1_000;

/// Both count a billion a minute for each user, in fixed windows.
const POLICY: &str = "limits: [{name: per-user, match: {domain: api}, key: user, rate: 1000000000/min, algorithm: fixed_window}]";
const LIMITADOR_LIMITS: &str = "[{namespace: api, max_value: 1000000000, seconds: 60, conditions: [], variables: ['descriptors[0].user']}]";

fn message(user: &str) -> Bytes {
    let entries = vec![Entry { key: "user".into(), value: user.into() }];
    let descriptors = vec![RateLimitDescriptor { entries, ..Default::default() }];
    let request = RateLimitRequest { domain: "api".into(), descriptors, hits_addend: 1 };
    [&[0][..], &(request.encoded_len() as u32).to_be_bytes(), &request.encode_to_vec()]
        .concat()
        .into()
}

/// With the headers that Envoy sends.
async fn call(sender: h2::client::SendRequest<Bytes>, message: Bytes) -> Result<Code, h2::Error> {
    let head = hyper::Request::post(
        "http://limiter/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit",
    )
    .header("te", "trailers")
    .header("grpc-timeout", "250m")
    .header("content-type", "application/grpc")
    .header("x-envoy-internal", "true")
    .header("x-envoy-expected-rq-timeout-ms", "250");
    let (response, mut body) =
        sender.ready().await?.send_request(head.body(()).expect("a request"), false)?;
    body.send_data(message, true)?;
    let (mut body, mut answer) = (response.await?.into_body(), Vec::new());
    while let Some(frame) = body.data().await.transpose()? {
        body.flow_control().release_capacity(frame.len())?;
        answer.extend_from_slice(&frame);
    }
    Ok(RateLimitResponse::decode(&answer[5..]).expect("a response").overall_code())
}

async fn load(port: u16) {
    let connection = async |nth| {
        let socket =
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.expect("a connection");
        socket.set_nodelay(true).expect("a socket");
        let (sender, driver) = h2::client::handshake(socket).await.expect("HTTP/2");
        tokio::spawn(driver);
        let stream = |stream| {
            let (sender, mut keys) = (sender.clone(), Keys::new(KEYS, 1 + nth * STREAMS + stream));
            tokio::spawn(async move {
                for _ in 0..CALLS_A_STREAM {
                    assert_eq!(
                        call(sender.clone(), message(keys.any())).await.expect("an answer"),
                        Code::Ok
                    );
                }
            })
        };
        join_all((0..STREAMS).map(stream))
            .await
            .into_iter()
            .for_each(|done| done.expect("right answers"));
    };
    join_all((0..CONNECTIONS).map(connection)).await;
}

fn micros_per_call((server, port): &(Program, u16)) -> f64 {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let before = cpu_micros(server);
    runtime.block_on(load(*port));
    (cpu_micros(server) - before) / (CONNECTIONS * STREAMS * CALLS_A_STREAM) as f64
}

pub(crate) fn run() {
    println!(
        "gRPC, µs of the server's CPU for each decision, at {CONNECTIONS} connections × {STREAMS} streams"
    );
    let limitador = std::env::var_os("LIMITADOR_BIN").map(PathBuf::from);
    if limitador.is_none() {
        println!("LIMITADOR_BIN is not set, so there is nothing to compare with.");
    }
    let (folder, redis) = (tempfile::tempdir().expect("a folder"), Redis::start());
    let file = |name, text| {
        fs::write(folder.path().join(name), text).expect("a file");
        folder.path().join(name).display().to_string()
    };
    let (policy, limits) = (file("policy.yaml", POLICY), file("limits.yaml", LIMITADOR_LIMITS));
    let url = redis.url();
    for (store, ours, theirs) in [
        ("memory", String::new(), "memory".to_owned()),
        ("Redis", format!(" --redis {url}"), format!("redis {url}")),
    ] {
        let start = |more: &str| {
            let port = free_port();
            (
                pinned(
                    &tidegate(),
                    &format!("serve {policy} --listen 0 --admin 0 --grpc {port}{ours}{more}"),
                    port,
                    folder.path(),
                ),
                port,
            )
        };
        let (full, bare) = (start(""), start(" --grpc-bare"));
        let peer = limitador.as_ref().map(|program| {
            let (port, http) = (free_port(), free_port());
            (
                pinned(
                    program,
                    &format!("-b 127.0.0.1 -p {port} -B 127.0.0.1 -P {http} {limits} {theirs}"),
                    port,
                    folder.path(),
                ),
                port,
            )
        });
        let [full, bare, peer] =
            medians([&mut || micros_per_call(&full), &mut || micros_per_call(&bare), &mut || {
                peer.as_ref().map_or(f64::NAN, micros_per_call)
            }]);
        let beside = |ours: f64| match peer.is_nan() {
            true => format!("{ours:.1}"),
            false => format!("{ours:.1} against Limitador's {peer:.1} ({:.1}x)", peer / ours),
        };
        println!(
            "{store:8} {}; without headers, as Limitador answers, {}",
            beside(full),
            beside(bare)
        );
    }
}
