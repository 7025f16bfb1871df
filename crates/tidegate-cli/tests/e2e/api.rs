//! The JSON API, forward-auth, and who may use them.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::{Folder, Server, Wire, status};

const POLICY: &str = "
deny: {user: mallory}
limits:
  - {name: per-user, key: user, rate: 2/h, fallback: {status: 200, body: ignored}}
  - {name: per-ip, key: ip, rate: 2/h}
  - {name: total, rate: 100/year, cost: header.x-cost, algorithm: token_bucket}";

#[tokio::test]
async fn a_decision_comes_as_status_headers_and_json() {
    let server = Server::serving(POLICY, "").await;
    let alice = json!({"attributes": {"user": "alice"}, "cost": 2});
    let allowed = server.post("/v1/check", &alice).send().await.unwrap();
    assert_eq!(allowed.headers()["ratelimit"], r#""per-user";r=0;t=1800"#);
    assert!(!allowed.headers().contains_key("retry-after"));
    assert_eq!(
        allowed.json::<serde_json::Value>().await.unwrap(),
        json!({
            "allowed": true, "status": 200, "limit": "per-user", "remaining": 0,
            "retry_after_ms": null, "reset_ms": 3_600_000, "delay_ms": 0,
            "limits": [
                {"name": "per-user", "allowed": true, "capacity": 2, "remaining": 0, "retry_after_ms": null, "reset_ms": 3_600_000},
                {"name": "total", "allowed": true, "capacity": 100, "remaining": 98, "retry_after_ms": null, "reset_ms": 630_720_000},
            ],
        })
    );

    let (status, refused) = server.check(&alice).await;
    assert_eq!((status, &refused["allowed"]), (429, &json!(false)));
    assert!((3_500_000..=3_600_000).contains(&refused["retry_after_ms"].as_u64().unwrap()));
    assert_eq!(server.check(json!({"attributes": {"user": "mallory"}})).await.0, 403);
}

#[tokio::test]
async fn a_peek_is_the_next_decision_and_leaves_no_trace() {
    let policy =
        "limits: [{name: l, key: user, rate: 4/year, reserve: {match: {user: vip}, share: 50%}}]";
    let server = Server::serving(policy, "").await;
    let ask = |peek: bool| json!({"attributes": {"user": "ann"}, "peek": peek, "settle": peek});
    for (status, remaining) in [(200, 1), (200, 0), (429, 0)] {
        let explained = server.admin("explain", ask(false)).await.1;
        assert_eq!(
            [&explained["allowed"], &explained["limits"][0]["refuses"]],
            [status == 200, status != 200]
        );
        let (peeked_status, peeked) = server.check(ask(true)).await;
        assert_eq!(
            (peeked_status, &peeked["remaining"], peeked.get("ticket")),
            (status, &json!(remaining), None)
        );
        let both = server.check(json!([ask(true), ask(false)])).await.1;
        assert_eq!([&both[0]["status"], &both[1]["status"]], [status; 2]);
    }
    let metrics = server.metrics().await;
    assert!(metrics.contains(r#"tidegate_requests_total{status="200"} 2"#), "{metrics}");
    assert!(metrics.contains(r#"{limit="l",result="refused"} 1"#), "{metrics}");
}

#[tokio::test]
async fn an_array_is_decided_in_order_and_numbers_count_as_their_text() {
    let server = Server::serving(POLICY, "").await;
    let users = [
        "123456789012345678901",
        "\"123456789012345678901\"",
        "\"12345678901234567890\\u0031\"",
        "123456789012345678902",
        "true",
        "\"true\"",
    ];
    let (status, decisions) = server
        .check(format!(
            "[{}]",
            users.map(|user| format!(r#"{{"attributes": {{"user": {user}}}}}"#)).join(",")
        ))
        .await;
    let seen: Vec<_> = decisions
        .as_array()
        .unwrap()
        .iter()
        .map(|one| (one["status"].as_u64().unwrap(), one["remaining"].as_u64().unwrap()))
        .collect();
    assert_eq!(
        (status, seen),
        (200, vec![(200, 1), (200, 0), (429, 0), (200, 1), (200, 1), (200, 0)])
    );
}

#[tokio::test]
async fn a_malformed_request_names_its_cause_and_charges_nothing() {
    let server = Server::serving(POLICY, "").await;
    let many: serde_json::Map<_, _> = (0..257).map(|nth| (nth.to_string(), json!(1))).collect();
    for (body, cause) in [
        ("", "not JSON"),
        ("{} {}", "not JSON"),
        ("7", "expected a request"),
        (r#"{"user": "alice"}"#, "unknown field `user`"),
        (r#"{"attributes": []}"#, "`attributes` to be an object"),
        (r#"{"attributes": {"user": ["a"]}}"#, "`user` must be text"),
        (r#"{"attributes": {"ip": "nowhere"}}"#, "`ip` is not an IP address"),
        (r#"{"attributes": {"header.X-Cost": "lots"}}"#, "`header.x-cost` is used as a cost"),
        (r#"{"cost": -1}"#, "`cost` must be a whole number"),
        (r#"{"cost": 1.5}"#, "`cost` must be a whole number"),
        (r#"[{}, {"cost": "1"}]"#, "`cost` must be a whole number"),
        (r#"[{}, {"attributes": {"ip": 1}}]"#, "At index 1"),
        (&json!({"attributes": many}).to_string(), "at most 256 attributes"),
        (&json!(vec![json!({}); 10_001]).to_string(), "at most 10000 requests"),
    ] {
        let (status, error) = server.check(body).await;
        assert!(
            status == 400 && error["message"].as_str().unwrap().contains(cause),
            "{body}: {error}"
        );
    }
    let mut huge =
        Wire::send(&server.api, "POST /v1/check HTTP/1.1\nHost: a\nContent-Length: 2000000\n\n")
            .await;
    assert!(huge.read_until("}").await.starts_with("HTTP/1.1 413"));
    assert_eq!(status(server.get("/v1/check")).await, 405);
    assert_eq!(status(server.get("/v1/authors")).await, 404);
    assert_eq!(
        status(server.post("/v1/check", "{}").header("origin", "https://elsewhere.example")).await,
        403
    );
    assert_eq!(server.check("{}").await.1["remaining"], 99);
}

#[tokio::test]
async fn forward_auth_decides_the_request_that_the_gateway_describes() {
    let server = Server::serving("limits: [{name: l, match: {method: POST, host: api.example, path: /login}, key: [ip, query.as], rate: 1/h}]", "").await;
    let ask = |route, hops| {
        let request = server
            .get(route)
            .header("x-forwarded-method", "POST")
            .header("x-forwarded-host", "API.example:443");
        request.header("x-forwarded-uri", "/Login/?as=ann").header("x-forwarded-for", hops).send()
    };
    let allowed = ask("/v1/auth", "192.0.2.1").await.unwrap();
    assert_eq!((allowed.status().as_u16(), allowed.content_length()), (200, Some(0)));
    assert_eq!(allowed.headers()["x-ratelimit-remaining"], "0");
    assert!(!allowed.headers().contains_key("x-forwarded-uri"));

    assert_eq!(ask("/v1/auth/any/suffix", "198.51.100.9, 192.0.2.1").await.unwrap().status(), 429);
    let for_nginx = ask("/v1/auth-nginx", "192.0.2.1").await.unwrap();
    assert_eq!((for_nginx.status().as_u16(), for_nginx.content_length()), (403, Some(0)));
    assert!(for_nginx.headers().contains_key("retry-after"));
    assert_eq!(ask("/v1/auth-nginx", "192.0.2.2").await.unwrap().status(), 200);

    for route in ["/v1/auth", "/v1/auth-nginx"] {
        let response = server.get(route).send().await.unwrap();
        assert_eq!(response.status(), 400);
        assert!(response.text().await.unwrap().contains("X-Forwarded-Uri"));
    }
}

#[tokio::test]
async fn forward_auth_waits_out_a_delay_and_the_json_api_returns_it() {
    let server =
        Server::serving("limits: [{name: l, algorithm: leaky_bucket, key: path, rate: 5/s}]", "")
            .await;
    let start = Instant::now();
    for _ in 0..3 {
        assert_eq!(status(server.get("/v1/auth").header("x-forwarded-uri", "/a")).await, 200);
    }
    assert!(start.elapsed() >= Duration::from_millis(390));
    let (_, decisions) = server.check(json!(vec![json!({"attributes": {"path": "/b"}}); 3])).await;
    assert_eq!(decisions[2]["delay_ms"], 400);
}

#[tokio::test]
async fn off_loopback_the_port_must_be_guarded_or_declared_trusted() {
    let folder = Folder::with(&[("policy.yaml", POLICY), ("empty", "\n")]);
    for (flags, words) in [("", "--trust-network"), ("--token-file empty", "not empty")] {
        let (code, output) = folder
            .run(&format!("TIDEGATE_TRUST_NETWORK=0 serve policy.yaml --listen 0.0.0.0:0 {flags}"))
            .await;
        assert!(code == 2 && output.contains(words), "{output}");
    }
    let open = Server::serving(POLICY, "--listen 0.0.0.0:0 --trust-network").await;
    assert_eq!(open.check("{}").await.0, 200);
}

#[tokio::test]
async fn a_token_guards_decisions_and_not_health() {
    let folder = Folder::with(&[("policy.yaml", POLICY), ("token", "s3cret\r\n")]);
    let server =
        Server::start(folder, "serve policy.yaml --listen 0.0.0.0:0 --token-file token").await;
    let check = || server.post("/v1/check", "{}");
    let auth =
        || server.get("/v1/auth").header("x-forwarded-uri", "/").bearer_auth("the-clients-own");
    for refused in
        [check(), check().bearer_auth("s3cre"), check().header("x-tidegate-token", ""), auth()]
    {
        assert_eq!(status(refused).await, 401);
    }
    for allowed in
        [auth().header("x-tidegate-token", "s3cret"), server.get("/healthz"), server.get("/readyz")]
    {
        assert_eq!(status(allowed).await, 200);
    }
    let decision: serde_json::Value =
        check().bearer_auth("s3cret").send().await.unwrap().json().await.unwrap();
    assert_eq!(decision["remaining"], 98);
}
