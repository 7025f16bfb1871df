//! A decision as HTTP.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response, request::Parts};
use tidegate::{Engine, Request, http::HttpRequest};

use crate::{START, engine, head};

fn lines(headers: &HeaderMap) -> Vec<String> {
    headers.iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect()
}

fn from_client(head: &Parts) -> HttpRequest<'_> {
    HttpRequest::from_client(head, [192, 0, 2, 1].into())
}

fn refusal(engine: &Engine, request: HttpRequest<'_>) -> Response<Bytes> {
    let mut decisions = std::iter::repeat_with(|| engine.check_http(&request).unwrap());
    request.refusal(&decisions.find(|decision| !decision.is_allowed()).unwrap())
}

#[test]
fn a_refusal_says_when_to_come_back() {
    let (engine, clock) = engine(
        "limits: [{name: search, rate: 2/min, burst: 3}, {name: 总, rate: 0.5/s, burst: 9}]",
    );
    clock.advance(Duration::from_millis(100));
    let response = refusal(&engine, from_client(&head("GET /", &[])));
    assert_eq!(response.status(), 429);
    assert_eq!(
        lines(response.headers()),
        [
            "content-type: application/json",
            "retry-after: 30",
            "x-ratelimit-limit: 3",
            "x-ratelimit-remaining: 0",
            &format!("x-ratelimit-reset: {}", START + 91),
            r#"ratelimit-policy: "search";q=2;w=60, "%E6%80%BB";q=1;w=2"#,
            r#"ratelimit: "search";r=0;t=30"#,
            "cache-control: no-store",
        ]
    );
    assert_eq!(
        response.body(),
        r#"{"error":"Too Many Requests","message":"Rate limit exceeded. Retry after 30 seconds."}"#
    );
}

#[test]
fn what_will_never_pass_has_no_retry_time() {
    let (engine, _) = engine("deny: {path: /no}\nlimits: [{name: closed, rate: 0/s}]");
    for (target, status) in [("GET /no", 403), ("GET /", 429)] {
        let response = refusal(&engine, from_client(&head(target, &[])));
        assert_eq!(
            (response.status().as_u16(), response.headers().get("retry-after")),
            (status, None)
        );
    }
}

#[test]
fn a_backends_own_limits_are_not_loosened() {
    let (engine, _) = engine("limits: [{name: ours, rate: 10/s}]");
    for (theirs, shown) in [("2", "2"), ("500", "8")] {
        let mut headers =
            head("GET /", &[("x-ratelimit-remaining", theirs), ("ratelimit", "\"theirs\";r=2")])
                .headers;
        engine.check(&Request::new()).unwrap().write_headers(&mut headers);
        assert_eq!(headers["x-ratelimit-remaining"], shown);
        assert_eq!(headers.get_all("ratelimit").iter().count(), 2);
    }
}

#[test]
fn a_gateway_gets_a_fallback_unless_it_would_read_as_allowed() {
    let (engine, _) = engine(
        r#"limits:
          - {name: a, match: {path: /a}, rate: 1/s, fallback: {status: 200, body: '{"cached": true}'}}
          - {name: b, match: {path: /b}, rate: 1/s, fallback: {status: 302, headers: {Location: /wait}}}"#,
    );
    let degraded = refusal(&engine, from_client(&head("GET /a", &[])));
    assert_eq!(
        (degraded.status().as_u16(), &**degraded.body()),
        (200, &br#"{"cached": true}"#[..])
    );
    assert_eq!(degraded.headers()["content-type"], "application/json");

    let at_gateway = |uri| {
        refusal(
            &engine,
            HttpRequest::from_gateway(
                &head("GET /v1/auth", &[("x-forwarded-uri", uri)]),
                [10, 0, 0, 1].into(),
            ),
        )
    };
    assert_eq!(at_gateway("/a").status(), 429);
    let redirect = at_gateway("/b");
    assert_eq!((redirect.status().as_u16(), redirect.body().len()), (302, 0));
    assert_eq!(redirect.headers()["location"], "/wait");
}

#[test]
fn only_listed_sites_can_read_the_refusal_of_a_signed_in_visitor() {
    let (engine, _) = engine(
        "cors_origins: ['https://App.example/', 'https://*.shop.example']
limits:
  - {name: closed, match: {path: /closed}, rate: 0/s}
  - {name: degraded, match: {path: /degraded}, rate: 0/s, fallback: {status: 200, body: '[]'}}",
    );
    for line in ["GET /closed", "GET /degraded"] {
        for (origin, is_listed) in [
            ("https://app.example", true),
            ("https://eu.shop.example", true),
            ("https://app.example.evil.test", false),
            ("https://evilshop.example", false),
            ("http://app.example", false),
            ("null", false),
        ] {
            let response = refusal(&engine, from_client(&head(line, &[("origin", origin)])));
            let headers = response.headers();
            assert_eq!(
                headers["access-control-allow-origin"],
                if is_listed { origin } else { "*" }
            );
            assert_eq!(headers.contains_key("access-control-allow-credentials"), is_listed);
            assert!(
                headers["access-control-expose-headers"].to_str().unwrap().contains("Retry-After")
            );
        }
    }
    for everyone in ["*", "https://*", "https://*example.com"] {
        let policy = format!("cors_origins: '{everyone}'\nlimits: []").parse::<tidegate::Policy>();
        assert!(policy.unwrap_err().to_string().contains("not an origin"));
    }
}

crate::stores::on_every_store!(
    a_refusal_says_when_to_come_back,
    what_will_never_pass_has_no_retry_time,
    a_backends_own_limits_are_not_loosened,
    a_gateway_gets_a_fallback_unless_it_would_read_as_allowed,
    only_listed_sites_can_read_the_refusal_of_a_signed_in_visitor,
);
