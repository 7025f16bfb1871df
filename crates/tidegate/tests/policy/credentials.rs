//! An API key is found however it is sent, and one that is rejected leaves its client no less limited.

use std::time::Duration;

use tidegate::{Engine, Request, http::HttpRequest, operate::Effect};

use crate::{engine, head};

const KEYS: &str = "
jwt: {jwks: 'https://issuer.example/keys'}
attributes:
  user: {from: [header.x-api-key, query.key], table: {k-ann: ann, k-bob: bob}}
  plan: {from: user, table: {ann: free, bob: pro}}
  zone: {from: ip, table: {10.0.0.0/8: inside}}
";

/// The status, and the limits that applied.
fn ask(engine: &Engine, peer: &str, target: &str, headers: &[(&str, &str)]) -> (u16, String) {
    let head = head(&format!("GET {target}"), headers);
    let decision =
        engine.check_http(&HttpRequest::from_client(&head, peer.parse().unwrap())).unwrap();
    (decision.status(), decision.limits().map(|(name, _)| name).collect::<Vec<_>>().join(" "))
}

#[test]
fn a_bearer_key_is_found_in_any_spelling_of_the_scheme() {
    for user in [
        "{from: bearer, table: {k-ann: ann}}",
        "{from: header.authorization, table: {k-ann: ann}}",
        "{from: header.authorization, table: {bearer k-ann: ann}}",
        "{from: [header.x-api-key, header.authorization], table: {k-ann: ann}}",
        "{from: bearer}",
    ] {
        let (engine, _) = engine(&format!(
            "attributes: {{user: {user}}}\nlimits: [{{name: l, key: user, on_missing: skip, rate: 1/h}}]"
        ));
        let status = |line| ask(&engine, "192.0.2.1", "/", &[("authorization", line)]).0;
        assert_eq!(status("Bearer k-ann"), 200);
        for line in ["Bearer k-ann", "bearer k-ann", "BEARER \t k-ann", "junk,Bearer k-ann"] {
            assert_eq!(status(line), 429, "{user}: {line}");
        }
    }
}

#[test]
fn a_rejected_credential_is_counted_by_its_address() {
    for (limit, header) in [
        ("key: user", "x-api-key"),
        ("key: [user, method]", "x-api-key"),
        ("key: user, match: {user: '*'}", "x-api-key"),
        ("key: user, match: {plan: free}", "x-api-key"),
        ("key: plan", "x-api-key"),
        ("key: jwt.sub", "authorization"),
        ("key: jwt.sub, match: {jwt.role: member}", "authorization"),
        ("key: bearer", "authorization"),
    ] {
        let (engine, _) = engine(&format!("{KEYS}limits: [{{name: l, {limit}, rate: 1/h}}]"));
        let status = |peer, credential| ask(&engine, peer, "/", &[(header, credential)]).0;
        let statuses =
            [status("192.0.2.1", "one"), status("192.0.2.1", "two"), status("192.0.2.2", "two")];
        assert_eq!(statuses, [200, 429, 200], "{limit}");
        assert_eq!(ask(&engine, "192.0.2.1", "/", &[]), (200, String::new()), "no credential");
        assert_eq!(ask(&engine, "192.0.2.1", "/", &[("x-api-key", "k-ann")]).0, 200);

        let request = Request::new()
            .with(format!("header.{header}"), "one")
            .with("ip", "192.0.2.1")
            .with("method", "GET");
        let reason = &engine.explain(&request).unwrap().limits[0].reason;
        assert!(reason.contains("ip=192.0.2.1 with a rejected credential"), "{reason}");
    }
}

#[test]
fn only_a_limit_that_really_counts_the_client_stands_in() {
    for (other, applied) in [
        ("key: ip, rate: 9/h", "other"),
        ("key: ip, except: {user: '*'}, rate: 9/h", "other"),
        ("key: ip, match: {path: /elsewhere}, rate: 9/h", "l"),
        ("key: ip, shadow: true, rate: 9/h", "l"),
        ("key: ip, count: errors, rate: 9/h", "l other"),
        ("key: ip, concurrency: 9", "l other"),
        ("key: header.x-api-key, rate: 9/h", "l other"),
        ("rate: 9/h", "l other"),
        ("key: zone, rate: 9/h", "l"),
        ("key: user, on_missing: skip, rate: 9/h", "l"),
        ("key: user, match: {user: bob}, rate: 9/h", "l"),
        ("key: user, match: {plan: suspended}, rate: 0/h", "l"),
    ] {
        let limits = format!("[{{name: l, key: user, rate: 1/h}}, {{name: other, {other}}}]");
        let (engine, _) = engine(&format!("{KEYS}limits: {limits}"));
        assert_eq!(ask(&engine, "192.0.2.1", "/", &[("x-api-key", "junk")]).1, applied, "{other}");
    }
}

#[test]
fn a_false_key_does_not_hide_a_real_one() {
    let (engine, _) = engine(&format!("{KEYS}limits: [{{name: l, key: user, rate: 1/h}}]"));
    assert_eq!(ask(&engine, "192.0.2.1", "/?key=k-ann", &[]).0, 200);
    assert_eq!(ask(&engine, "192.0.2.1", "/?key=k-ann", &[("x-api-key", "junk")]).0, 429);
    assert_eq!(
        ask(&engine, "192.0.2.1", "/", &[("x-api-key", "junk"), ("x-api-key", "k-ann")]).0,
        429
    );
}

#[test]
fn with_no_address_rejected_credentials_share_a_counter() {
    let (engine, _) = engine(&format!("{KEYS}limits: [{{name: l, key: user, rate: 1/h}}]"));
    let status =
        |key| engine.check(&Request::new().with("header.x-api-key", key)).unwrap().status();
    assert_eq!(["one", "two", "k-ann"].map(status), [200, 429, 200]);
}

#[test]
fn an_operator_reaches_that_counter_by_the_address() {
    let (engine, _) = engine(&format!("{KEYS}limits: [{{name: l, key: user, rate: 9/h}}]"));
    let keys = engine.admin().keys_of(&Request::new().with("ip", "192.0.2.1")).unwrap();
    pollster::block_on(engine.admin().set_control(&keys[0], Effect::Ban, Duration::from_secs(60)))
        .unwrap();
    let status = |peer, key| ask(&engine, peer, "/", &[("x-api-key", key)]).0;
    assert_eq!(
        [status("192.0.2.1", "junk"), status("192.0.2.2", "junk"), status("192.0.2.1", "k-ann")],
        [429, 200, 200]
    );
}

#[test]
fn a_key_as_it_is_shown_cut_short_is_not_taken_for_another_key() {
    let (engine, _) = engine("limits: [{name: l, key: cookie.id, rate: 2/h}]");
    let keys_of = |value: &str| engine.admin().keys_of(&Request::new().with("cookie.id", value));
    let key = keys_of("secret").unwrap().remove(0);
    let error = keys_of(key.shown().strip_prefix("cookie.id=").unwrap()).unwrap_err();
    assert!(error.to_string().contains("--key-id"), "{error}");
}

crate::stores::on_every_store!(
    a_bearer_key_is_found_in_any_spelling_of_the_scheme,
    a_rejected_credential_is_counted_by_its_address,
    only_a_limit_that_really_counts_the_client_stands_in,
    a_false_key_does_not_hide_a_real_one,
    with_no_address_rejected_credentials_share_a_counter,
    an_operator_reaches_that_counter_by_the_address,
    a_key_as_it_is_shown_cut_short_is_not_taken_for_another_key,
);
