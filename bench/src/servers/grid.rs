//! Cross-sections through everything that the server can be asked to do, to show up a slow path.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use jsonwebtoken::{EncodingKey, Header, jwk::Jwk};
use serde_json::json;
use tidegate::Algorithm;
use tidegate_testkit::Redis;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs::default_provider};

use super::{
    callers::{Frontend, Target},
    load::closed_loop,
    setup::{Server, WINDOW, policy},
};
use crate::measure::{Keys, median, numbers_for, print_row};

const KEYS: u64 = 10_000;
const CALLS: u64 = 15_000;
const DOORS: [(&str, Frontend); 5] = [
    ("check", Frontend::Check),
    ("array", Frontend::Array(100)),
    ("auth", Frontend::Auth),
    ("proxy", Frontend::Proxy),
    ("gRPC", Frontend::Grpc),
];

/// After every key has been seen once.
fn cost(server: &Server, target: &Target, keys: &Keys) -> f64 {
    let per_call = target.decisions_per_call();
    let warming = Target { allows: None, ..target.clone() };
    closed_loop(&server.program, &warming, keys.clone().in_turn(), keys.count().div_ceil(per_call));
    let calls = if per_call > 1 { 4 * CALLS / per_call } else { CALLS };
    median(
        [1, 2, 3].map(|seed| {
            closed_loop(&server.program, target, keys.clone().seeded(seed), calls).micros
        }),
    )
}

pub(super) fn run() {
    let (backend, redis) = (Server::backend(), Redis::start());
    println!("Every frontend, algorithm and store: µs of the server's CPU time for each decision");
    println!("{:<32}{:>40}{:>40}", "", "allowed", "refused");
    println!("{:<32}{}", "", DOORS.map(|(name, _)| format!("{name:>8}")).concat().repeat(2));
    for store in ["memory", "Redis", "lease"] {
        let can_lease = |algorithm: &Algorithm| {
            matches!(algorithm, Algorithm::TokenBucket | Algorithm::FixedWindow)
        };
        let algorithms =
            Algorithm::ALL.into_iter().filter(|algorithm| store != "lease" || can_lease(algorithm));
        let row = |algorithm: Algorithm| {
            let cells = [true, false].map(|allows| {
                let sync = if store == "lease" { ", sync: lease" } else { "" };
                let policy = policy(&(numbers_for(algorithm, allows) + sync));
                let flags = format!(
                    "--redis {} --redis-timeout 5s --redis-prefix {store}-{allows}",
                    redis.url()
                );
                let server = Server::tidegate(
                    &[("policy.yaml", &policy)],
                    &backend,
                    if store == "memory" { "" } else { &flags },
                );
                DOORS.map(|(_, frontend)| {
                    cost(
                        &server,
                        &Target { allows: Some(allows), ..server.target(frontend) },
                        &Keys::new(KEYS, 0),
                    )
                })
            });
            (format!("{store}, {}", algorithm.name()), cells.concat())
        };
        let rows: Vec<_> = algorithms.map(row).collect();
        rows.iter().for_each(|(name, cells)| {
            print_row(name, cells, rows.iter().map(|(_, cells)| &cells[..]))
        });
    }
}

pub(super) fn vary() {
    println!("/v1/auth in memory, with one thing changed: µs");
    let rows = variations(&Server::backend());
    rows.iter().for_each(|(name, cost)| print_row(name, &[*cost], [&[rows[0].1][..]]));
}

fn variations(backend: &Server) -> Vec<(&'static str, f64)> {
    let (usual, keys) = (policy(WINDOW), Keys::new(KEYS, 0));
    let start =
        |policy: &str, flags: &str| Server::tidegate(&[("policy.yaml", policy)], backend, flags);
    let auth = |server: Server, keys: &Keys| cost(&server, &server.target(Frontend::Auth), keys);
    let with_routes = |count| {
        let route = |nth| {
            format!(
                "- {{name: r{nth}, match: {{path: /api/route-{nth}/*}}, key: user, {WINDOW}}}\n"
            )
        };
        usual.clone() + &(0..count - 1).map(route).collect::<String>()
    };

    let certificate =
        rcgen::generate_simple_self_signed(["localhost".to_owned()]).expect("a certificate");
    let over_tls = || {
        let files = [
            ("policy.yaml", &*usual),
            ("tls.crt", &certificate.cert.pem()),
            ("tls.key", &certificate.signing_key.serialize_pem()),
        ];
        let (server, mut roots) = (
            Server::tidegate(&files, backend, "--tls-cert tls.crt --tls-key tls.key"),
            RootCertStore::empty(),
        );
        roots.add(certificate.cert.der().clone()).expect("a root");
        let tls = Some(Arc::new(
            ClientConfig::builder_with_provider(default_provider().into())
                .with_safe_default_protocol_versions()
                .expect("TLS")
                .with_root_certificates(roots)
                .with_no_client_auth(),
        ));
        cost(&server, &Target { tls, ..server.target(Frontend::Auth) }, &keys)
    };
    let with_tokens = |users: u64| {
        let pair =
            EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &SystemRandom::new())
                .expect("a key");
        let (key, header) =
            (EncodingKey::from_ec_der(pair.as_ref()), Header::new(jsonwebtoken::Algorithm::ES256));
        let jwks =
            json!({"keys": [Jwk::from_encoding_key(&key, header.alg).expect("a key")]}).to_string();
        let policy =
            format!("jwt: {{jwks: jwks.json}}\n{}", usual.replace("header.x-user", "jwt.sub"));
        let server =
            Server::tidegate(&[("policy.yaml", &policy), ("jwks.json", &jwks)], backend, "");
        let token = |user| {
            jsonwebtoken::encode(
                &header,
                &json!({"sub": format!("u{user}"), "exp": 4e9 as u64}),
                &key,
            )
            .expect("a token")
        };
        cost(
            &server,
            &Target { tokens: (0..users).map(token).collect(), ..server.target(Frontend::Auth) },
            &Keys::new(users, 0),
        )
    };
    let while_reloading = |limits| {
        let (policy, is_done) = (with_routes(limits), AtomicBool::new(false));
        let server = start(&policy, "");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for nth in (0..).take_while(|_| !is_done.load(Relaxed)) {
                    std::fs::write(
                        server.folder.path().join("policy.yaml"),
                        format!("{policy}# {nth}"),
                    )
                    .expect("a file");
                    std::thread::sleep(Duration::from_millis(250));
                }
            });
            let micros = closed_loop(
                &server.program,
                &server.target(Frontend::Auth),
                keys.clone(),
                20 * CALLS,
            )
            .micros;
            is_done.store(true, Relaxed);
            micros
        })
    };
    vec![
        ("Nothing", auth(start(&usual, ""), &keys)),
        ("One key", auth(start(&usual, ""), &Keys::new(1, 0))),
        ("A million keys", auth(start(&usual, ""), &Keys::new(1_000_000, 0))),
        ("200-byte keys", auth(start(&usual, ""), &keys.clone().padded_to(200))),
        ("10 limits, 2 apply", auth(start(&with_routes(10), ""), &keys)),
        ("1,000 limits, 2 apply", auth(start(&with_routes(1_000), ""), &keys)),
        ("Two threads", auth(start(&usual, "--threads 2"), &keys)),
        ("TLS", over_tls()),
        ("ES256 tokens, 10,000 users", with_tokens(KEYS)),
        ("ES256 tokens, 200,000 users", with_tokens(200_000)),
        ("4 reloads a second, 10 limits", while_reloading(10)),
        ("The same, 1,000 limits", while_reloading(1_000)),
    ]
}
