//! The fuzz targets. `FUZZ_TARGET` names one, and `scripts/fuzz` runs them.

#![no_main]

use std::{
    process::ExitCode,
    sync::LazyLock,
    time::{Duration, UNIX_EPOCH},
};

use serde_json::json;
use sha2::{Digest, Sha256};
use tidegate::{
    Algorithm, Engine, Limiter, ManualClock, Policy, Rate, Request, operate::SavedState,
    parse_address, policy::normal_path,
};

type Target = fn(&[u8]);

const TARGETS: [(&str, Target); 9] = [
    ("rates", rates),
    ("patterns", patterns),
    ("paths", paths),
    ("addresses", addresses),
    ("policies", policies),
    ("logs", logs),
    ("nginx", nginx),
    ("state", state),
    ("gateways", gateways),
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    static TARGET: LazyLock<Target> = LazyLock::new(|| {
        let wanted = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET");
        TARGETS.iter().find(|(name, _)| *name == wanted).expect("a known target").1
    });
    TARGET(input);
});

fn clock() -> ManualClock {
    ManualClock::new(UNIX_EPOCH + Duration::from_secs(1_798_761_600))
}

/// What is printed reads back as the same rate, and a refused client's retry passes.
fn rates(input: &[u8]) {
    let Ok(rate) = String::from_utf8_lossy(input).parse::<Rate>() else { return };
    assert_eq!(
        rate.to_string().parse::<Rate>().expect("its own spelling").per_whole_seconds(),
        rate.per_whole_seconds()
    );
    for algorithm in Algorithm::ALL {
        let clock = clock();
        let Ok(limiter) = Limiter::builder(rate).algorithm(algorithm).clock(&clock).build() else {
            continue;
        };
        let all = limiter.check_cost((), 0).capacity();
        if limiter.check_cost((), all).is_allowed()
            && let Some(wait) = limiter.check_cost((), all).retry_after()
        {
            clock.advance(wait);
            assert!(limiter.check_cost((), all).is_allowed());
        }
    }
}

/// A pattern, and on the next line a path. The index must find what trying each matcher does.
fn patterns(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let Some((pattern, path)) = text.split_once('\n') else { return };
    let is_denied = |others: usize| {
        let deny: Vec<_> = (0..others)
            .map(|nth| json!({"unused": nth}))
            .chain([json!({"path": pattern}), json!({"text": pattern})])
            .collect();
        let engine = Engine::new(json!({"deny": deny}).to_string().parse().ok()?).ok()?;
        let denies = |name| {
            engine
                .check(&Request::new().with(name, path))
                .is_ok_and(|decision| !decision.is_allowed())
        };
        Some(["path", "text"].map(denies))
    };
    assert_eq!(is_denied(0), is_denied(5));
}

fn paths(input: &[u8]) {
    static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
        let policy = "limits: [{name: l, match: {path: '/{id}/*'}, key: [path.id, exact_path, query.q, cookie.c, host], rate: 9/s}]";
        Engine::new(policy.parse().expect("a policy")).expect("an engine")
    });
    let text = String::from_utf8_lossy(input);
    let normal = normal_path(&text);
    assert!(
        normal.starts_with('/')
            && !normal.contains("//")
            && normal.split('/').all(|segment| segment != "..")
    );
    let request: Request<'_> =
        ["path", "header.cookie", "host"].into_iter().map(|name| (name, &*text)).collect();
    ENGINE.check(&request).expect("any text is a path").describe(&request);
}

fn addresses(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Some(address) = parse_address(&text) {
        assert_eq!(parse_address(&address.to_string()), Some(address));
    }
    let range = text.lines().next().unwrap_or_default();
    let Ok(policy) = json!({"trusted_proxies": range, "deny": {"ip": range}}).to_string().parse()
    else {
        return;
    };
    let request = Request::new().with("header.x-forwarded-for", &*text).peer([10, 0, 0, 1].into());
    let _ = Engine::new(policy)
        .expect("an engine")
        .check(&request)
        .expect("a client's header is never an error");
}

fn policies(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    // These would have it read whatever file the input names.
    if text.contains("table") || text.contains("jwks") || text.contains('\\') {
        return;
    }
    let Ok(policy) = text.parse::<Policy>() else { return };
    drop((policy.to_string(), policy.client_page("")));
    let engine = Engine::builder(policy).clock(&clock()).build().expect("an engine");
    let request: Request<'_> =
        [("ip", "192.0.2.1"), ("user", "ann"), ("path", "/login"), ("method", "POST")]
            .into_iter()
            .collect();
    drop(engine.explain(&request));
    let _queued: Vec<_> = (0..3).map(|_| engine.submit(&request)).collect();
}

/// In the working directory, which the script makes a temporary one.
fn command(arguments: &[&str], input: &[u8]) -> ExitCode {
    // Some file systems flush a file that is overwritten.
    let _ = std::fs::remove_file("input");
    std::fs::write("input", input).expect("a file");
    tidegate_cli::run(["tidegate"].iter().chain(arguments), &mut std::io::sink())
}

/// A first line with a `$` in it is the format of the rest.
fn logs(input: &[u8]) {
    let policy = "limits: [{name: l, key: [ip, path], rate: 1/s}, {name: m, key: header.user-agent, concurrency: 1, queue: 1}]";
    if !std::path::Path::new("policy").exists() {
        std::fs::write("policy", policy).expect("a file");
    }
    let (first, rest) = input.split_at(input.iter().position(|byte| *byte == b'\n').unwrap_or(0));
    match first.contains(&b'$') {
        true => command(
            &[
                "replay",
                "policy",
                "input",
                &format!("--log-format={}", String::from_utf8_lossy(first)),
            ],
            rest,
        ),
        false => command(&["replay", "policy", "input", "--html"], input),
    };
}

fn nginx(input: &[u8]) {
    // This would have it read whatever file the input names.
    if !input.windows(7).any(|word| word == b"include") {
        command(&["import", "nginx", "input"], input);
    }
}

/// The digest at the end is put right, or nothing past it would be reached.
fn state(input: &[u8]) {
    let covered = &input[..input.len().saturating_sub(32)];
    let Ok(saved) = SavedState::new([covered, &Sha256::digest(covered)].concat()) else { return };
    let policy = include_str!("../seeds/state-policy.yaml").parse().expect("a policy");
    let engine = Engine::builder(policy).clock(&clock()).restore(saved).build().expect("an engine");
    for attribute in ["a", "b", "c", "d", "e", "f"] {
        let _ = engine.check(&Request::new().with(attribute, "x")).expect("a decision");
    }
    let mut again = Vec::new();
    engine.save_state(&mut again).expect("memory");
    assert!(!matches!(SavedState::new(again), Err(tidegate::operate::StateError::Damaged)));
}

/// A report's datagram, and HAProxy's frames.
fn gateways(input: &[u8]) {
    let (is_report, checks) = tidegate_cli::read_as_gateway_input(input);
    assert!(checks <= input.len() && (!is_report || input.contains(&b'=')));
}
