//! One suite of requests gets the same decisions through every frontend.

use std::convert::Infallible;

use envoy_types::pb::envoy::{
    extensions::common::ratelimit::v3::{RateLimitDescriptor, rate_limit_descriptor::Entry},
    service::ratelimit::v3::{
        RateLimitRequest, rate_limit_response::Code,
        rate_limit_service_client::RateLimitServiceClient,
    },
};
use http::HeaderMap;
use serde_json::{Map, json};
use tidegate::{Engine, Request, http::RateLimitLayer};
use tower::{Layer, ServiceExt, service_fn};

use crate::support::{Backend, Server, Wire};

/// The periods are long, so that nothing refills while the suite runs.
const POLICY: &str = r#"
trusted_proxies: [127.0.0.1]
attributes:
  user: {from: [header.x-api-key, query.key], table: {k-ann: ann, k-bob: bob}}
  tier: {from: user, table: {ann: paid}, default: free}
deny: [{ip: 203.0.113.0/24}, {path: /admin/*}]
allow: {path: /health}
limits:
  - {name: anonymous, except: {user: "*"}, key: ip, rate: 25/365day}
  - {name: users, key: user, rate: 20/year, burst: 20, overrides: [{match: {tier: paid}, rate: 60/year}]}
  - {name: writes, match: {method: POST, path: "/projects/{id}/*"}, key: path.id, rate: 4/year, algorithm: sliding_log}
  - {name: beta, match: {host: "*.beta.test"}, rate: 30/year, algorithm: sliding_window, cost: 2}
  - {name: session, match: {path: /cart}, key: cookie.s, on_missing: deny, rate: 3/365day}
  - {name: trial, rate: 1/year, shadow: true}
"#;

/// Its `ip`, `method`, `host`, `path`, and then headers by their attribute names.
type Described = Vec<(&'static str, &'static str)>;

/// Whether it was allowed, and `RateLimit` without its time.
type Seen = (bool, Option<String>);

fn suite() -> Vec<Described> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut pick = |name, values: &[&'static str]| (name, *random.choice(values).unwrap());
    let paths = [
        "/",
        "/health",
        "/Health/../a",
        "/admin",
        "/cart/",
        "/projects/7/x",
        "//PROJECTS/%37",
        "/projects/8/x?key=k-bob",
    ];
    let mut one = |_| {
        let mut request = vec![
            pick(
                "ip",
                &[
                    "192.0.2.1",
                    "192.0.2.2",
                    "192.0.2.3",
                    "2001:db8::1",
                    "2001:db8::2",
                    "203.0.113.9",
                ],
            ),
            pick("method", &["GET", "POST"]),
            pick("host", &["a.test", "a.test", "A.Beta.test:8443"]),
            pick("path", &paths),
            pick("header.x-api-key", &["", "", "k-ann", "k-bob", "k-invented"]),
            pick("header.cookie", &["", "s=1", "t=1; s=2"]),
        ];
        request.retain(|(_, value)| !value.is_empty());
        request
    };
    (0..400).map(&mut one).collect()
}

fn headers(request: &Described) -> impl Iterator<Item = (&'static str, &'static str)> {
    request[4..]
        .iter()
        .map(|(name, value)| (&name["header.".len()..], *value))
        .chain([("x-forwarded-for", request[0].1)])
}

fn standing(header: &str) -> String {
    header.split(";t=").next().unwrap().to_owned()
}

fn seen(status: http::StatusCode, headers: &HeaderMap) -> Seen {
    (status == 200, headers.get("ratelimit").map(|value| standing(value.to_str().unwrap())))
}

#[tokio::test]
async fn every_frontend_decides_alike() {
    let backend = Backend::start().await;
    let (engine, layer) = (
        Engine::new(POLICY.parse().unwrap()).unwrap(),
        RateLimitLayer::from_policy(POLICY.parse().unwrap()).unwrap(),
    );
    let layer = layer.for_peer([127, 0, 0, 1].into());
    let start = || Server::proxying(POLICY, &backend.url, "--threads 1");
    let (api, auth, grpc, proxy) = tokio::join!(start(), start(), start(), start());
    let mut envoy = RateLimitServiceClient::connect(grpc.grpc.clone()).await.unwrap();

    let mut kinds = std::collections::HashSet::new();
    for request in suite() {
        let [_, method, host, path] = [0, 1, 2, 3].map(|nth| request[nth].1);
        let decision = engine.check(&Request::from_iter(request.iter().copied())).unwrap();
        let deciding = decision.limit().zip(decision.remaining());
        let expected = (
            decision.is_allowed(),
            deciding.map(|(name, remaining)| format!("\"{name}\";r={remaining}")),
        );
        kinds.insert((decision.status(), decision.limit().map(str::to_owned)));

        let head = http::Request::builder()
            .method(method)
            .uri(path.replace("//", "/"))
            .header("host", host);
        let head = headers(&request).fold(head, |head, (name, value)| head.header(name, value));
        let service = service_fn(async |_| Ok::<_, Infallible>(http::Response::new(String::new())));
        let Ok(layered) = layer.layer(service).oneshot(head.body(()).unwrap()).await;

        let attributes: Map<_, _> =
            request.iter().map(|(name, value)| (name.to_string(), json!(value))).collect();
        let checked =
            api.post("/v1/check", json!({"attributes": attributes})).send().await.unwrap();

        let forwarded =
            [("x-forwarded-method", method), ("x-forwarded-host", host), ("x-forwarded-uri", path)];
        let asked = headers(&request)
            .chain(forwarded)
            .fold(auth.get("/v1/auth"), |call, (name, value)| call.header(name, value));
        let asked = asked.send().await.unwrap();

        let entries = request
            .iter()
            .map(|(key, value)| Entry { key: key.to_string(), value: value.to_string() });
        let descriptors =
            vec![RateLimitDescriptor { entries: entries.collect(), ..Default::default() }];
        let called = envoy.should_rate_limit(RateLimitRequest {
            domain: "api".into(),
            descriptors,
            hits_addend: 0,
        });
        let called = called.await.unwrap().into_inner();
        let told = called.response_headers_to_add.iter().find(|header| header.key == "ratelimit");

        // By hand, as a client would tidy the path.
        let lines: String =
            headers(&request).map(|(name, value)| format!("{name}: {value}\n")).collect();
        let mut wire =
            Wire::send(&proxy.proxy, &format!("{method} {path} HTTP/1.1\nhost: {host}\n{lines}\n"))
                .await;
        let proxied = wire.read_until("\r\n\r\n").await;

        for (frontend, seen) in [
            ("layer", seen(layered.status(), layered.headers())),
            ("JSON API", seen(checked.status(), checked.headers())),
            ("forward-auth", seen(asked.status(), asked.headers())),
            (
                "gRPC",
                (called.overall_code() == Code::Ok, told.map(|header| standing(&header.value))),
            ),
            (
                "proxy",
                (
                    &proxied[9..12] == "200",
                    proxied.split_once("\nratelimit: ").map(|(_, rest)| standing(rest)),
                ),
            ),
        ] {
            assert_eq!(seen, expected, "{frontend}: {request:?}");
        }
        let statuses = [
            layered.status().as_str(),
            checked.status().as_str(),
            asked.status().as_str(),
            &proxied[9..12],
        ]
        .map(str::to_owned);
        assert_eq!(statuses, [(); 4].map(|()| decision.status().to_string()), "{request:?}");
    }
    assert_eq!(kinds.len(), 13, "each limit allows and refuses, and there are 403s: {kinds:?}");
}
