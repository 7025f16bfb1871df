//! Each frontend beside the program that people would otherwise run.

use std::time::Duration;

use tidegate_testkit::Redis;

use super::{
    callers::Frontend,
    load::{closed_loop, open_loop},
    setup::{Server, WINDOW, policy},
};
use crate::{
    measure::{Keys, median, medians},
    process::{memory, peak_memory},
};

const KEYS: u64 = 10_000;
const DECISIONS: u64 = 60_000;

fn cost(server: Option<&Server>, frontend: Frontend) -> impl FnMut() -> f64 {
    let mut seed = 0;
    move || {
        seed += 1;
        let Some(server) = server else { return f64::NAN };
        let calls =
            if let Frontend::Array(length) = frontend { 5 * DECISIONS / length } else { DECISIONS };
        closed_loop(&server.program, &server.target(frontend), Keys::new(KEYS, seed), calls).micros
    }
}

fn row(work: &str, ours: f64, peer: &str, theirs: f64) {
    match theirs.is_nan() {
        true => println!("{work:<34} {ours:>9.2}"),
        false => {
            println!("{work:<34} {ours:>9.2}  {peer:<22} {theirs:>9.2} ({:.2}x)", theirs / ours)
        }
    }
}

pub(super) fn run() {
    let (backend, redis) = (Server::backend(), Redis::start());
    let tidegate =
        |flags: &str| Server::tidegate(&[("policy.yaml", &policy(WINDOW))], &backend, flags);
    let (ours, nginx, limitador) =
        (tidegate(""), Server::nginx(&backend), Server::limitador("memory"));
    if limitador.is_none() {
        println!("LIMITADOR_BIN is not set, so there is no Limitador to compare with.");
    }
    let (bare, on_redis) = (tidegate("--grpc-bare"), tidegate(&format!("--redis {}", redis.url())));
    let limitador_on_redis = Server::limitador(&format!("redis {}", redis.url()));

    println!("Servers: µs of CPU time for each decision, with 64 calls in flight over {KEYS} keys");
    for (work, server, frontend, name, peer, their_frontend) in [
        ("gRPC", &ours, Frontend::Grpc, "Limitador", limitador.as_ref(), Frontend::Grpc),
        (
            "gRPC, --grpc-bare",
            &bare,
            Frontend::Grpc,
            "Limitador",
            limitador.as_ref(),
            Frontend::Grpc,
        ),
        (
            "gRPC on Redis",
            &on_redis,
            Frontend::Grpc,
            "Limitador",
            limitador_on_redis.as_ref(),
            Frontend::Grpc,
        ),
        (
            "/v1/check",
            &ours,
            Frontend::Check,
            "Limitador",
            limitador.as_ref(),
            Frontend::LimitadorCheck,
        ),
        (
            "/v1/check, arrays of 100",
            &ours,
            Frontend::Array(100),
            "our single calls",
            Some(&ours),
            Frontend::Check,
        ),
        ("/v1/auth", &ours, Frontend::Auth, "nginx limit_req", Some(&nginx), Frontend::Auth),
        ("The proxy", &ours, Frontend::Proxy, "nginx limit_req", Some(&nginx), Frontend::Proxy),
    ] {
        let [ours, theirs] =
            medians([&mut cost(Some(server), frontend), &mut cost(peer, their_frontend)]);
        row(work, ours, name, theirs);
    }

    for (name, frontends) in
        [("gRPC", [Frontend::Grpc; 2]), ("/v1/check", [Frontend::Check, Frontend::LimitadorCheck])]
    {
        compare_latency(name, [Some(&ours), limitador.as_ref()], frontends);
    }

    println!("\nBytes of the server's memory for each of a million keys");
    let [ours, theirs] =
        [Some(tidegate("")), Server::limitador("memory --cache 2000000")].map(|server| {
            let Some(server) = server else { return [f64::NAN; 2] };
            let fill = |keys: u64, calls| {
                closed_loop(
                    &server.program,
                    &server.target(Frontend::Grpc),
                    Keys::new(keys, 0).in_turn(),
                    calls,
                );
                std::thread::sleep(Duration::from_secs(2));
                [memory, peak_memory]
                    .map(|read| read(server.program.id()).expect("Linux's /proc") as f64)
            };
            let [before, _] = fill(1, DECISIONS);
            fill(1_000_000, 1_000_000).map(|after| (after - before) / 1e6)
        });
    row("Two seconds after the last", ours[0], "Limitador", theirs[0]);
    row("At the highest, while they came", ours[1], "Limitador", theirs[1]);
}

fn compare_latency(name: &str, servers: [Option<&Server>; 2], frontends: [Frontend; 2]) {
    let last = usize::from(servers[1].is_some());
    let Some(slower) = servers[last] else { return };
    let rate = closed_loop(
        &slower.program,
        &slower.target(frontends[last]),
        Keys::new(KEYS, 1),
        2 * DECISIONS,
    )
    .calls_a_second
        / 2.0;
    println!(
        "\n{name}, open loop at {rate:.0} calls a second, half of {} peak: latency in µs",
        ["our", "Limitador's"][last]
    );
    let measure = |nth: usize| {
        let run = |server: &Server| {
            open_loop(
                &server.target(frontends[nth]),
                Keys::new(KEYS, 1),
                rate,
                Duration::from_secs(2),
            )
        };
        servers[nth].map_or([f64::NAN; 3], run)
    };
    let rounds: [_; 5] = std::array::from_fn(|_| [measure(0), measure(1)]);
    for (at, share) in ["p50", "p99", "p99.9"].into_iter().enumerate() {
        let [ours, theirs] = [0, 1].map(|nth| median(rounds.map(|round| round[nth][at])));
        row(share, ours, "Limitador", theirs);
    }
}
